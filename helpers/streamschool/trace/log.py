"""The trace that a recorder is writing, with its lanes."""

import itertools
from collections.abc import Callable, Hashable
from typing import TypeVar

from streamschool.trace.model import Lane, Step, Trace
from streamschool.trace.source import variable_name

StepT = TypeVar("StepT", bound=Step)

HOST = Lane("host", "cpu")


class Log:
    """A recorder appends steps with `add`, and memory samples straight to `trace.memory`."""

    def __init__(self, *, simulated: bool, hardware: str) -> None:
        self.trace = Trace(simulated=simulated, hardware=hardware)
        self._lanes: dict[Hashable, Lane] = {}
        self._names = {HOST.name}

    def add(self, step: StepT) -> StepT:
        self.trace.steps.append(step)
        return step

    def lane(
        self, key: Hashable, device: str, name: str, matches: Callable[[object], bool] | None = None
    ) -> Lane:
        """The lane of the stream or thread `key`, made on first use.

        It takes the name of the user's variable whose value `matches`, else `name`; a repeat is numbered.
        """
        if key not in self._lanes:
            name = (matches and variable_name(matches)) or name
            numbered = (f"{name} {number}" for number in itertools.count(2))
            name = next(free for free in itertools.chain([name], numbered) if free not in self._names)
            self._names.add(name)
            self._lanes[key] = Lane(name, device)
        return self._lanes[key]

    def default_lane(self, device: str) -> Lane:
        """The lane of the device's default stream."""
        name = "default stream" if device == "cuda:0" else f"default stream of {device}"
        return self.lane(("default", device), device, name)

    def unseen(self, what: str) -> None:
        """Note, once, something that the recorder could not observe."""
        if what not in self.trace.unseen:
            self.trace.unseen.append(what)
