"""Give each step its start and end, from the kernels that the profiler saw."""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Hashable
from operator import attrgetter

from streamschool.internals.tracing import Kernel
from streamschool.trace.cuda.writer import Launch
from streamschool.trace.model import Lane, Mark, Op, Step, Wait

_SLACK = 20e-6  # how far the profiler's clock may be from ours


def add_times(steps: list[Step], launches: list[Launch], kernels: list[Kernel], origin: float) -> None:
    launches = sorted(launches, key=attrgetter("begin"))
    on_lane: dict[Lane, list[Launch]] = defaultdict(list)
    for launch in launches:
        on_lane[launch.op.lane].append(launch)
        if launch.op.lane.is_host:
            launch.op.start, launch.op.end = launch.begin, launch.end
    lanes = _lanes_of_streams([launch for launch in launches if not launch.op.lane.is_host], kernels, origin)
    for kernel in kernels:
        candidates = on_lane[lanes[kernel.stream]] if kernel.stream in lanes else []
        launched = kernel.launched - origin
        if index := bisect_right(candidates, launched, key=attrgetter("begin")):
            op, _, returned = candidates[index - 1]
            if launched <= returned + _SLACK or op.kind == "collective":  # a batch launches when it closes
                start, end = kernel.start - origin, kernel.end - origin
                op.start, op.end = min(op.start or start, start), max(op.end or end, end)
    _fill_in(steps)


def _lanes_of_streams(launches: list[Launch], kernels: list[Kernel], origin: float) -> dict[Hashable, Lane]:
    """The profiler numbers streams in its own way.

    Each kernel votes for the lanes that were launching at the time, or else for the last that was.
    """
    votes: dict[Hashable, dict[Lane, tuple[int, float]]] = defaultdict(dict)
    upcoming, latest = deque(launches), None
    under_way: list[Launch] = []
    for kernel in sorted(kernels, key=attrgetter("launched")):
        launched = kernel.launched - origin
        while upcoming and upcoming[0].begin <= launched:
            latest = upcoming.popleft()
            under_way.append(latest)
        under_way = [launch for launch in under_way if launched <= launch.end]
        voters = under_way or ([latest] if latest else [])
        for lane, length in {op.lane: end - begin for op, begin, end in voters}.items():
            count, tightness = votes[kernel.stream].get(lane, (0, 0.0))
            votes[kernel.stream][lane] = (count + 1, tightness - length)
    return {stream: max(lanes, key=lanes.__getitem__) for stream, lanes in votes.items()}


def _fill_in(steps: list[Step]) -> None:
    """Marks, waits, and operators that launched nothing take their times from the steps before them."""
    reached: dict[Lane, float] = defaultdict(float)
    for step in steps:
        if not isinstance(step, (Op, Mark, Wait)):
            step.start = step.end = step.issued
            continue
        if step.start is None or step.end is None:
            step.start = step.end = max(step.issued, reached[step.lane])
        if isinstance(step, Wait):
            step.end = max(step.end, step.mark.end or 0.0)
        reached[step.lane] = max(reached[step.lane], step.end)
