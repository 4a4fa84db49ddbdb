"""Plumbing for the lesson on the allocator stall: a peer that is certain to be late, and a log of memory."""

import time
from dataclasses import dataclass, field
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from streamschool.ranks import publish
from streamschool.trace.model import Memory
from streamschool.virtual import plug_in
from streamschool.virtual.allocator import CachingAllocator
from streamschool.virtual.event_queues import Pending, Policy
from streamschool.virtual.machine import current_machine, is_active

LAST_STRETCH = 0.3  # seconds that the peer stays away after it has been called
QUICK_PACE = 0.002
LONGEST_QUEUE_KEPT = 7

_streams: dict[str, torch.cuda.Stream] = {}


def stream(name: str) -> torch.cuda.Stream:
    """This rank's stream of that name. Pictures of the event queue use the names."""
    if name not in _streams:
        _streams[name] = torch.cuda.Stream()
    return _streams[name]


@cache
def _hosts() -> Any:
    """A group whose barrier involves no GPU."""
    return dist.new_group(backend="gloo")


def _our_allocator() -> CachingAllocator | None:
    if plug_in.installed:
        return plug_in.installed.allocator
    return current_machine().memory.allocator(torch.cuda.current_device()) if is_active() else None


class Entry(NamedTuple):
    """An entry of the event queue, as it was at one moment."""

    stream: str
    nbytes: int
    finished: bool


@dataclass
class Run:
    """What one rank saw."""

    memory: list[Memory] = field(default_factory=list)
    queues: dict[str, list[Entry]] = field(default_factory=dict)  # by moment, while the queue is short
    counters: dict[str, int] = field(default_factory=dict)  # how far each rose during the run
    result: Any = None

    @property
    def growth(self) -> int:
        """Bytes taken from CUDA."""
        return max(sample.reserved for sample in self.memory) - self.memory[0].reserved

    def peak(self, name: str) -> int:
        return max(getattr(sample, name) for sample in self.memory)


class _RealPeer:
    """Rank 1 waits for a call from rank 0, so a slow machine piles up the same bytes as a fast one."""

    now, sleep = staticmethod(time.perf_counter), staticmethod(time.sleep)

    def __init__(self) -> None:
        self.called = False
        dist.barrier(_hosts())

    def be_late(self, seconds: float) -> None:
        self.call()
        time.sleep(LAST_STRETCH)

    def call(self) -> None:
        if not self.called:
            self.called = True
            dist.barrier(_hosts())


class _VirtualPeer:
    """Rank 1 is late by the virtual clock, which runs at the same speed on every machine."""

    def now(self) -> float:
        return current_machine().host.time

    def sleep(self, seconds: float) -> None:
        current_machine().spend(seconds)
        time.sleep(seconds if seconds > QUICK_PACE else 0)  # a slow pace is for watching

    def be_late(self, seconds: float) -> None:
        current_machine().spend(seconds + LAST_STRETCH)

    def call(self) -> None:
        pass


class Stage:
    """Starts both ranks from an empty cache, and holds rank 1 back for `steps` steps of rank 0.

    Each step is a call of `sample` and lasts `pace` seconds. Under a `cap`, the peer is called just before
    the allocation that will not fit.
    """

    def __init__(
        self, rank: int, steps: int = 0, policy: Policy | None = None, cap: int = 0, pace: float = QUICK_PACE
    ) -> None:
        self.rank, self.cap, self.pace = rank, cap, pace
        self.allocator = _our_allocator()
        if policy:
            if not self.allocator:
                raise RuntimeError(
                    "torch's own allocator takes no policy: start the ranks with setup=plug_in"
                )
            self.allocator.use(policy)
        dist.all_reduce(torch.zeros(1, device="cuda"))  # the first collective blocks the host to connect
        self._empty_cache()
        self.peer = _VirtualPeer() if is_active() else _RealPeer()
        self.run, self.began, self.counts = Run(), self.peer.now(), self._counts()
        self.sample()
        if rank == 1:
            self.peer.be_late(steps * pace)

    def call_peer(self) -> None:
        self.peer.call()

    def sample(self, moment: str = "") -> None:
        """Logs the counters, and the event queue at a named moment. Rank 0's reach the notebook live."""
        stats = self._stats()
        allocated, active, reserved = (
            stats[f"{name}_bytes"]["all"]["current"] for name in ("allocated", "active", "reserved")
        )
        memory = self.run.memory
        memory.append(Memory(self.peer.now() - self.began, "cuda", allocated, active - allocated, reserved))
        if self.rank != 0:
            return
        publish(memory[-1])
        if moment and self.allocator and len(self.allocator.waiting) <= LONGEST_QUEUE_KEPT:
            self.run.queues[moment] = [_entry(pending) for pending in self.allocator.waiting]
        if self.cap and len(memory) > 1 and 2 * reserved - memory[-2].reserved > self.cap:
            self.call_peer()
        self.peer.sleep(self.pace)

    def finish(self, result: Any = None) -> Run:
        self.run.result = result
        self.run.counters = {name: count - self.counts[name] for name, count in self._counts().items()}
        self._empty_cache()
        return self.run

    def _stats(self) -> dict[str, Any]:
        return self.allocator.stats.nested() if self.allocator else torch.cuda.memory_stats_as_nested_dict()

    def _counts(self) -> dict[str, int]:
        return {name: count for name, count in self._stats().items() if name.startswith("num_")}

    def _empty_cache(self) -> None:
        torch.cuda.synchronize()
        (self.allocator or torch.cuda).empty_cache()


def _entry(pending: Pending) -> Entry:
    names = {stream.cuda_stream: name for name, stream in _streams.items()}
    handle: Any = getattr(pending.stream, "cuda_stream", pending.stream)
    return Entry(names.get(handle, "another"), pending.block.size, pending.event.query())


@dataclass
class _Switch:
    """An event that is finished when it is told so, and counts how often it is asked."""

    finished: bool
    queries: int = 0

    def query(self) -> bool:
        self.queries += 1
        return self.finished

    def synchronize(self) -> None:
        raise AssertionError("Your policy blocks the host on an event. It may only `query`.")


def vet(policy: Policy) -> None:
    """Asserts that a policy is safe, prompt and cheap, before any memory depends on it."""
    queue = policy()
    streams = [7, *[0, 7, 9] * 50]  # handles, as on real CUDA; 7 is the stuck one
    events = [_Switch(finished=handle != 7) for handle in streams]
    entries = [Pending(handle, event, block=None) for handle, event in zip(streams, events, strict=True)]
    for entry in entries:
        queue.push(entry)

    def popped() -> list[Pending]:
        found = queue.pop_finished()
        assert found is not None, "pop_finished returned None. Yield the finished entries, or return a list."
        found = list(islice(found, 2 * len(entries)))
        assert all(isinstance(entry, Pending) for entry in found), "Give back the entries that were pushed."
        assert len(set(found)) == len(found), "An entry came back twice. Remove it when you return it."
        return found

    first = popped()
    assert all(entry.stream != 7 for entry in first), (
        "An entry came back before its event had finished: its block would be reused while a stream needs it."
    )
    held = sum(event.finished for event in events) - len(first)
    assert not held, f"{held} finished entries stayed in the queue, while one other stream was stuck."
    assert not any(event.queries for event in events[2::3]), (
        "That is safe, but it queries events behind an unfinished one on the same stream. "
        "Those can't have finished, and every allocation would pay for the whole backlog."
    )
    assert not popped(), "An entry came back twice. Remove it when you return it."
    for event in events:
        event.finished = True
    assert {*first, *popped()} == set(entries), (
        "The stuck stream has finished, but its entries never came back."
    )
