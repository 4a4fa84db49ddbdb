"""The check on an event-queue policy that a reader wrote."""

from dataclasses import dataclass
from itertools import islice

from streamschool.virtual.event_queues import Pending, Policy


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
