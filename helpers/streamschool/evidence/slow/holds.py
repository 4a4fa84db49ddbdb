"""The stretches in which the host launches nothing, and why."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from streamschool.evidence.slow.places import place
from streamschool.evidence.slow.spans import Spans
from streamschool.trace.steps import PLAINER, Op, Role, Step, Sync, Wait

# A pause is ten times the usual time between two launches, within these bounds in seconds.
PAUSE = 0.3e-3, 1e-3
UNNAMED = "host work"
_SAME_CALL = 50e-6  # a blocking copy is two waits in a row


class Cause(StrEnum):
    HOST_WAIT = "host-wait"
    PAGEABLE_COPY = "pageable-copy"
    LAUNCHES = "launches"
    HOST_WORK = "host-work"
    COMMUNICATION = "communication"
    LATE_RANK = "late-rank"


_WAITS = dict.fromkeys([Sync.SYNCHRONIZE, Sync.OPERATOR, Sync.CUDA_FREE, Sync.NATIVE], Cause.HOST_WAIT)
_WAITS |= dict.fromkeys([Sync.WORK, Sync.FUTURE_WAIT, Sync.COLLECTIVE], Cause.COMMUNICATION)


class Hold(NamedTuple):
    start: float
    end: float
    cause: Cause
    place: str


def span(step: Step) -> tuple[float, float]:
    return step.start or 0.0, step.end or 0.0


def name_of(step: Step) -> str:
    name = step.via if isinstance(step, Wait) else step.name if isinstance(step, Op) else ""
    return PLAINER.get(name, name)


def _launches(steps: Sequence[Step]) -> list[Op]:
    ops = [step for step in steps if type(step) is Op and step.lane.device != "cpu"]
    return [op for op in ops if op.host.role is Role.HOST]


def _waits(steps: Sequence[Step]) -> list[Wait]:
    return [
        step for step in steps if type(step) is Wait and step.lane.role is Role.HOST and step.kind in _WAITS
    ]


def pauses(steps: Sequence[Step]) -> list[tuple[float, float, Step]]:
    """Where the host neither launches nor waits for unusually long, each with the step that ends it."""
    calls: list[Step] = sorted([*_launches(steps), *_waits(steps)], key=lambda step: step.issued)
    starts = np.array([call.issued for call in calls])
    ends = np.maximum.accumulate([span(call)[1] if type(call) is Wait else call.issued for call in calls])
    # A profile may begin in a pause, with kernels that were launched before it.
    since = np.r_[min((step.issued for step in steps), default=0.0), ends][:-1]
    lengths = starts - since
    if not (lengths > 0).any():
        return []
    long = np.flatnonzero(lengths >= np.clip(10 * np.median(lengths[lengths > 0]), *PAUSE))
    return [(float(since[at]), float(starts[at]), calls[at]) for at in long]


def holds(steps: Sequence[Step]) -> list[Hold]:
    """In order, and without overlaps."""
    found: list[Hold] = []
    for hold in sorted([*_waiting(steps), *_working(steps)]):
        start = max(hold.start, found[-1].end) if found else hold.start
        if start < hold.end:
            found.append(hold._replace(start=start))
    return found


def _waiting(steps: Sequence[Step]) -> list[Hold]:
    ops = _launches(steps)
    issued, pageable = sorted(op.issued for op in ops), sorted(op.issued for op in ops if op.pageable)
    found: list[Hold] = []
    for wait in sorted(_waits(steps), key=span):
        (start, end), where = span(wait), place(wait, name_of(wait))
        if found and (last := found[-1]).place == where and start - last.end < _SAME_CALL:  # noqa: SIM102
            if bisect_right(issued, last.end) >= bisect_left(issued, start):
                start = found.pop().start
        copies = bisect_left(pageable, start - _SAME_CALL) < bisect_right(pageable, end)
        found.append(Hold(start, end, Cause.PAGEABLE_COPY if copies else _WAITS[wait.kind], where))
    return found


def _working(steps: Sequence[Step]) -> list[Hold]:
    """A pause takes the name of the host's own operator in it, or of a collective that the host runs."""
    on_host = sorted((step for step in steps if type(step) is Op and step.lane.device == "cpu"), key=span)
    work = [op for op in on_host if op.kind != "collective"]
    collectives = [op for op in on_host if op.kind == "collective"]
    communicating, found = Spans.of(map(span, collectives)), []
    for start, end, following in pauses(steps):
        is_shared = communicating.between(start, end) > (end - start) / 2
        ops, middle = collectives if is_shared else work, (start + end) / 2
        op = ops[at - 1] if (at := bisect_right(ops, (middle, middle), key=span)) else None
        is_inside = op and span(op)[1] > (start if is_shared else middle)
        where = place(op, op.name.removeprefix(UNNAMED)) if op and is_inside else ""
        where = where or f"before {place(following, name_of(following))}"
        found.append(Hold(start, end, Cause.COMMUNICATION if is_shared else Cause.HOST_WORK, where))
    return found
