"""Read the allocator's own history.

It gives each block's size and owner. It also shows which frees were deferred, which is the only sign of a
`recordStream` call made in C++.
"""

import math
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from streamschool.trace.model import Lane, Memory

Action = dict[str, Any]

# A free that is not deferred completes in the same call. A deferred one needs a round trip to the GPU.
_SAME_CALL_US = 3
_RELEASES = ("segment_free", "segment_unmap")


class Entry(NamedTuple):
    """What the history says about one allocation or free."""

    is_free: bool
    owner: Lane
    nbytes: int
    deferred: bool  # or, rarely, merely slow
    lingered: bool  # deferred for certain: the allocator did something else before it completed
    after_release: bool  # memory went back to CUDA since the entry before, and that waits for the device


Entries = dict[int, deque[Entry]]


def entries_by_address(history: Sequence[list[Action]], stream: Callable[[int, int], Lane]) -> Entries:
    """The history's allocations and frees, oldest first, for each address."""
    entries: Entries = defaultdict(deque)
    for device, actions in enumerate(history):
        released = False
        for action, following in zip(actions, [*actions[1:], None], strict=False):
            name = action["action"]
            if name in _RELEASES:
                released = True
            elif name in ("alloc", "free_requested"):
                is_free, delay = name != "alloc", _delay(action, following)
                deferred, lingered = is_free and delay > _SAME_CALL_US, is_free and delay == math.inf
                entry = Entry(
                    is_free, stream(device, action["stream"]), action["size"], deferred, lingered, released
                )
                entries[action["addr"]].append(entry)
                released = False
    return entries


def _delay(request: Action, following: Action | None) -> float:
    """Microseconds until a free was complete, if that is the next thing that the allocator did."""
    if following is None or (following["action"], following.get("addr")) != (
        "free_completed",
        request.get("addr"),
    ):
        return math.inf
    return following["time_us"] - request["time_us"]


def memory_samples(first: Memory, actions: list[Action], origin: float) -> list[Memory]:
    """One device's bytes after each of the allocator's actions, starting from `first`."""
    samples = [first]
    _, device, allocated, pending, reserved = first
    for action, following in zip(actions, [*actions[1:], None], strict=False):
        name, size = action["action"], -(-action["size"] // 512) * 512
        if name == "alloc":
            allocated += size
        elif name == "free_requested":
            allocated, pending = allocated - size, pending + size
        elif name == "free_completed":
            pending = max(pending - size, 0)
        elif name.startswith("segment_"):
            reserved += -size if name in _RELEASES else size
        if name != "free_requested" or _delay(action, following) > _SAME_CALL_US:
            time = max(action["time_us"] / 1e6 - origin, samples[-1].time)
            samples.append(Memory(time, device, allocated, pending, reserved))
    return samples
