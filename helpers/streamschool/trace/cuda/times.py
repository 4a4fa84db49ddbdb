"""Give each step its start and end, from the kernels that the profiler saw."""

from bisect import bisect_right
from collections import defaultdict

from streamschool.internals.tracing import Kernel
from streamschool.trace.cuda.writer import Launch
from streamschool.trace.model import Lane, Mark, Op, Step, Wait


def add_times(steps: list[Step], launches: list[Launch], kernels: list[Kernel], origin: float) -> None:
    on_streams = sorted(
        (launch for launch in launches if not launch.op.lane.is_host), key=lambda launch: launch.begin
    )
    begins = [launch.begin for launch in on_streams]
    for kernel in kernels:
        index = bisect_right(begins, kernel.launched - origin) - 1
        if index >= 0:
            op = on_streams[index].op
            start, end = kernel.start - origin, kernel.end - origin
            op.start, op.end = min(op.start or start, start), max(op.end or end, end)
    for op, begin, end in launches:
        if op.lane.is_host:
            op.start, op.end = begin, end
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
