"""Policies that decide when a freed block's events are looked at.

A policy is a class with `push` and `pop_finished`. The same class serves virtual GPUs and real CUDA.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol


class Event(Protocol):
    def query(self) -> bool: ...

    def synchronize(self) -> None: ...


@dataclass(slots=True, eq=False)
class Pending:
    """A freed `block` that may not be reused until `event`, recorded on `stream`, has finished."""

    stream: Hashable
    event: Event
    block: Any


class EventQueue(Protocol):
    def push(self, pending: Pending) -> None:
        """Called at a free, once for each stream that was recorded on the block."""

    def pop_finished(self) -> Iterable[Pending]:
        """Called at the start of every allocation. Removes and returns entries whose events have finished."""


Policy = Callable[[], EventQueue]


class SingleQueue:
    """PyTorch until 1.10: one queue for the whole device."""

    def __init__(self) -> None:
        self.queue: deque[Pending] = deque()

    def push(self, pending: Pending) -> None:
        self.queue.append(pending)

    def pop_finished(self) -> Iterator[Pending]:
        while self.queue and self.queue[0].event.query():
            yield self.queue.popleft()


class QueuePerStream:
    """PyTorch since 1.11: one queue for each stream."""

    def __init__(self) -> None:
        self.queues: defaultdict[Hashable, SingleQueue] = defaultdict(SingleQueue)

    def push(self, pending: Pending) -> None:
        self.queues[pending.stream].push(pending)

    def pop_finished(self) -> Iterator[Pending]:
        for queue in self.queues.values():
            yield from queue.pop_finished()
