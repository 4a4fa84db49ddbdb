"""Memory snapshots, one or one for each rank."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from streamschool.evidence.explanation import Grid
from streamschool.evidence.memory.causes import account_of
from streamschool.evidence.memory.report import MOST_ROWS, MemoryExplanation, report
from streamschool.text import format_bytes
from streamschool.trace.files import FileError
from streamschool.trace.history import GRAIN, Action
from streamschool.trace.lifetimes import IncompleteError, Lifetimes, devices_of
from streamschool.trace.snapshot import label_of

_FAILURES = ("no", "caught", "yes")
_FREES = ("free_requested", "free_completed")


class _Standing(NamedTuple):
    """The greater is the worse off."""

    failure: int  # an index of `_FAILURES`
    has_cause: bool
    active: int
    row: tuple[str, ...]


class Snapshots:
    """Explains the device that is worst off, and keeps only a row for each of the others."""

    def __init__(self) -> None:
        self.standings: list[_Standing] = []
        self.worst: tuple[_Standing, MemoryExplanation] | None = None

    def add(self, name: str, content: dict[str, Any]) -> None:
        found = [_explain(name, content, *device) for device in devices_of(content)]
        if not found:
            raise FileError("is a memory snapshot of a process that had no GPU memory")
        for explanation in found:
            self.standings.append(standing := _standing(explanation))
            if not self.worst or standing[:3] > self.worst[0][:3]:
                self.worst = standing, explanation

    def explanation(self) -> MemoryExplanation:
        assert self.worst
        worst = self.worst[1]
        if (count := len(self.standings)) > 1:
            ranked = sorted(self.standings, key=lambda standing: standing[:3], reverse=True)
            heads = "File", "Device", "Out of memory", "Cause", "Allocated", "Pending", "Reserved"
            worst.parts[:0] = [
                f"This is about {worst.device} in {worst.file}, the worst off of {count:,}:",
                Grid([heads, *(standing.row for standing in ranked[:MOST_ROWS])], (4, 5, 6)),
            ]
        return worst


def _standing(one: MemoryExplanation) -> _Standing:
    failed = 0 if not one.request else 1 if one.request.later else 2
    row = one.file, one.device, _FAILURES[failed], one.cause or "none", *map(format_bytes, one.totals[2:])
    return _Standing(failed, bool(one.cause), one.totals.allocated + one.totals.pending, row)


def _explain(
    name: str, content: dict[str, Any], index: int, entries: list[Action], segments: list[Any]
) -> MemoryExplanation:
    for history, notes in _readings(entries):
        try:
            device = Lifetimes(index, history, segments, GRAIN)
        except IncompleteError:
            continue
        explanation = report(name, label_of(content, name), device, account_of(device))
        explanation.notes[:0] = notes
        return explanation
    raise AssertionError("an empty history is complete")


def _readings(entries: list[Action]) -> Iterator[tuple[list[Action], list[str]]]:
    """The history as it is, and then what can be made of one that `skip_actions` has thinned out."""
    if len(entries) == 1 and entries[0]["action"] != "oom":  # `enabled="state"` keeps the latest entry
        entries = []
    yield entries, []
    if len(logged := {entry["action"] for entry in entries}.intersection(_FREES)) == 1:
        whole: list[Action] = []
        for entry in entries:
            whole += [entry | {"action": free} for free in _FREES] if entry["action"] in logged else [entry]
        yield whole, ["Half of each free was left out by `skip_actions`, so pending blocks can't be seen."]
    yield [], ["The history lacks allocations or frees, and was not used. Record without `skip_actions`."]
