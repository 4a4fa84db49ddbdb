"""The happens-before order of a trace, as one vector clock for each step that runs on a lane."""

import numpy as np
from numpy.typing import NDArray

from streamschool.trace.model import Mark, Op, Step, Trace, Wait


class Order:
    """Which operators, marks and waits come first in every legal schedule."""

    def __init__(self, trace: Trace) -> None:
        self.position = {step: position for position, step in enumerate(trace.steps)}
        self._slot = {lane: slot for slot, lane in enumerate(trace.lanes)}
        # For each lane, the position of its last step that is certain to precede this one.
        self._clock: dict[Step, NDArray[np.int32]] = {}
        reached = dict.fromkeys(self._slot, np.full(len(self._slot), -1, np.int32))
        for position, step in enumerate(trace.steps):
            if isinstance(step, (Op, Mark, Wait)):
                clock = np.maximum(reached[step.lane], reached[step.host])
                # Whether the allocator finds its own event finished is luck, and a program can't rely on it.
                if isinstance(step, Wait) and step.via != "allocator" and step.mark in self._clock:
                    np.maximum(clock, self._clock[step.mark], out=clock)
                clock[self._slot[step.lane]] = position
                reached[step.lane] = self._clock[step] = clock

    def before(self, first: Step, second: Step) -> bool:
        """Whether `first` has finished when `second` starts, or they are the same step."""
        return bool(self._clock[second].item(self._slot[first.lane]) >= self.position[first])

    def concurrent(self, one: Step, other: Step) -> bool:
        """Whether the two may run at the same time."""
        return not self.before(one, other) and not self.before(other, one)
