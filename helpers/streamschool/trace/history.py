"""Replay the log that torch's allocator keeps of one device, in a running process or in a snapshot."""

import math
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from typing import Any, NamedTuple

from streamschool.trace.steps import Memory

Action = dict[str, Any]
GRAIN = 512  # the allocator rounds every size up to a multiple of it

# How one byte of an action changes the allocated, pending and reserved bytes.
EFFECTS = {
    "alloc": (1, 0, 0),
    "free_requested": (-1, 1, 0),
    "free_completed": (0, -1, 0),
    **dict.fromkeys(["segment_alloc", "segment_map"], (0, 0, 1)),
    **dict.fromkeys(["segment_free", "segment_unmap"], (0, 0, -1)),
}


class QueueEntry(NamedTuple):
    """An entry of an allocator's event queue, as it was at one moment."""

    stream: str
    nbytes: int
    finished: bool


def with_delays(history: Iterable[Action]) -> list[tuple[Action, float]]:
    """The actions that move bytes. A free that the very next one completes has the microseconds for which it
    may have been deferred, and any other action infinity."""
    actions = [action for action in history if action["action"] in EFFECTS]
    return [
        (action, _delay(action, after, then))
        for action, after, then in zip_longest(actions, actions[1:], actions[2:])
    ]


def _delay(action: Action, after: Action | None, then: Action | None) -> float:
    """One prompt free in a hundred takes as long as a deferred one, so time alone does not tell them apart.

    A deferred free is completed by a later allocation or release, whose own entry follows at once.
    """
    if not after or action["action"] != "free_requested":
        return math.inf
    if after["action"] != "free_completed" or after["addr"] != action["addr"]:
        return math.inf
    if not then or then["action"] == "free_requested":
        return 0
    delay, calls_cuda = after["time_us"] - action["time_us"], EFFECTS[then["action"]][2]
    return delay if calls_cuda or then["time_us"] - after["time_us"] < delay else 0


def replay(
    first: Memory, actions: Sequence[tuple[Action, float]], origin_us: float, prompt_us: float, grain: int = 1
) -> list[Memory]:
    """The bytes after each action, from `first` on. A free that took up to `prompt_us` was never pending."""
    samples, (time, device, allocated, pending, reserved) = [], first
    for action, delay in actions:
        size, effects = -(-int(action["size"]) // grain) * grain, EFFECTS[action["action"]]
        allocated += effects[0] * size
        pending += effects[1] * size
        reserved += effects[2] * size
        if delay > prompt_us:
            time = max(time, (action["time_us"] - origin_us) / 1e6)
            samples.append(Memory(time, device, allocated, max(pending, 0), reserved))
    return samples
