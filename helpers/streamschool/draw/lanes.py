"""Sorts a trace's steps into the rows of a timeline."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from streamschool.draw.layout import Layout, kind_of
from streamschool.trace.model import Alloc, Lane, Mark, Step, Trace, Wait

MOST_ROWS = 12
WORK = ("compute", "copy", "collective", "sleep")


class Lanes:
    """A laid-out trace, sorted into rows. It can be drawn many times."""

    def __init__(
        self, trace: Trace, layout: Layout, marked: Sequence[Step], lane_order: Sequence[Lane]
    ) -> None:
        self.steps, self.layout = trace.steps, layout
        self.index = {step: i for i, step in enumerate(trace.steps)}
        self.kind = np.array([kind_of(step) for step in trace.steps], "U10")
        self.is_work = np.isin(self.kind, WORK)
        self.names, self.row_of = _rows(trace, [step for step in marked if step in self.index], lane_order)
        self.row = np.array([self.row_of.get(step.lane, -1) for step in trace.steps], int)
        self.host_row = np.array([self.row_of.get(step.host, -1) for step in trace.steps], int)
        self.waits = self._waits_worth_an_arrow()

    def _waits_worth_an_arrow(self) -> np.ndarray:
        """Pairs of (mark, wait), without waits for a lane that has had nothing to do since the last one."""
        done: Counter[Lane] = Counter()  # the steps so far that are worth waiting for
        done_at: dict[Step, int] = {}
        heard: Counter[tuple[Lane, Lane]] = Counter()
        pairs = []
        for i, step in enumerate(self.steps):
            if isinstance(step, Mark):
                done[step.lane] += step.lane.is_host
                done_at[step] = done[step.lane]
            elif isinstance(step, Wait) and done_at.get(step.mark, 0) > heard[step.lane, step.mark.lane]:
                heard[step.lane, step.mark.lane] = done_at[step.mark]
                pairs.append((self.index[step.mark], i))
                done[step.lane] += 1
            elif self.is_work[i]:
                done[step.lane] += 1
        marks, waits = np.array(pairs, int).reshape(-1, 2).T
        between_rows = (self.row[marks] != self.row[waits]) & (self.row[marks] >= 0) & (self.row[waits] >= 0)
        return np.column_stack([marks, waits])[between_rows]


def lanes_in(traces: Sequence[Trace]) -> list[Lane]:
    """Hosts first, then each device's streams in order of appearance, the same for all the traces."""
    lanes = dict.fromkeys(lane for trace in traces for lane in trace.lanes)
    return sorted(lanes, key=lambda lane: (not lane.is_host, len(lane.device), lane.device))


def _rows(trace: Trace, marked: Sequence[Step], order: Sequence[Lane]) -> tuple[list[str], dict[Lane, int]]:
    """The rows' names, and each lane's row. The least busy of too many lanes share the last row."""
    load = Counter(step.lane for step in trace.steps if not isinstance(step, Mark | Alloc))
    essential = {step.lane for step in marked} | {step.host for step in trace.steps}
    lanes = [lane for lane in order if load[lane] or lane in essential]
    rest = []
    if len(lanes) > MOST_ROWS:
        rest = sorted(lanes, key=lambda lane: (lane not in essential, -load[lane]))[MOST_ROWS - 1 :]
        lanes = [lane for lane in lanes if lane not in set(rest)]
    several_gpus = len({lane.device for lane in lanes if not lane.is_host}) > 1
    names = [
        f"{lane.device} {lane.name}"
        if several_gpus and not lane.is_host and lane.device not in lane.name
        else lane.name
        for lane in lanes
    ]
    row_of = {lane: row for row, lane in enumerate(lanes)} | dict.fromkeys(rest, len(lanes))
    return names + [f"{len(rest)} more"] * bool(rest), row_of
