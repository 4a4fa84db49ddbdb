"""A private Gloo connection between the hosts of a process group.

It launches nothing on a GPU, waits for no stream, and can't be confused with the job's own messages.
"""

import pickle
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from streamschool.internals.gather import timeout_of


class Transfer(NamedTuple):
    """One all-gather of raw bytes. `source` may be this rank's own row."""

    source: torch.Tensor  # uint8, (n,)
    rows: torch.Tensor  # uint8, (world_size, n): row r receives the source of rank r


class HostChannel:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.world_size = group.rank(), group.size()
        self.backends = dict(entry.split(":") for entry in dist.get_backend_config(group).split(","))
        if not {"gloo", "nccl"} & set(self.backends.values()):
            raise ValueError(f"the process group must use Gloo or NCCL, not {dist.get_backend(group)}")
        self.shares_card: bool | None = None  # whether two ranks use one GPU; None until a call needs to know
        store = group.get_group_store()
        # A store can outlive its group, so don't read the addresses of an earlier channel.
        generation = (store.add("streamschool/opened", 1) - 1) // self.world_size
        self._gloo = dist.ProcessGroupGloo(
            dist.PrefixStore(f"streamschool/{generation}", store),
            self.rank,
            self.world_size,
            timeout_of(group),
        )

    @cached_property
    def _peers(self) -> list[int]:
        """Starting from the next rank, so that not everyone turns to rank 0 first."""
        return [(self.rank + step) % self.world_size for step in range(1, self.world_size)]

    def gather(self, transfers: Sequence[Transfer]) -> None:
        """Send CPU memory straight into each peer's rows. Gloo's own all-gather goes through a temporary."""
        gloo = self._gloo
        works = [
            gloo.recv([rows[peer]], peer, tag)
            for tag, (_, rows) in enumerate(transfers)
            for peer in self._peers
        ]
        works += [
            gloo.send([source], peer, tag)
            for tag, (source, _) in enumerate(transfers)
            for peer in self._peers
        ]
        for source, rows in transfers:
            rows[self.rank].copy_(source)
        for work in works:
            work.wait()

    def gather_bytes(self, message: bytes) -> list[bytes]:
        """Every rank's message. They must have the same length."""
        size = len(message)
        received = bytearray(message * self.world_size)
        rows = torch.frombuffer(received, dtype=torch.uint8).view(self.world_size, size)
        self.gather([Transfer(rows[self.rank], rows)])
        return [bytes(received[start : start + size]) for start in range(0, len(received), size)]

    def gather_objects(self, value: Any) -> list[Any]:
        message = pickle.dumps(value)
        longest = max(int.from_bytes(size) for size in self.gather_bytes(len(message).to_bytes(8)))
        return [pickle.loads(padded) for padded in self.gather_bytes(message.ljust(longest))]

    def barrier(self) -> None:
        self.gather_bytes(b".")


_channels: WeakKeyDictionary[dist.ProcessGroup, HostChannel] = WeakKeyDictionary()


def channel_of(group: dist.ProcessGroup) -> HostChannel:
    """The first call for a group is collective, among its members only."""
    if group not in _channels:
        _channels[group] = HostChannel(group)
    return _channels[group]


def member_group(group: dist.ProcessGroup | None) -> dist.ProcessGroup:
    """The given group, or the default one."""
    if dist.get_rank(group) < 0:
        raise ValueError(f"rank {dist.get_rank()} is not a member of the given group")
    return group or dist.group.WORLD
