"""The trace that a recorder is writing, with its lanes."""

import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from streamschool.trace.frames import attribute_name, current_site, variable_name
from streamschool.trace.model import Provenance, Trace
from streamschool.trace.steps import HOST, Collective, Lane, Role, Step

_Test = Callable[[object], bool]
StepT = TypeVar("StepT", bound=Step)


class _Thread(threading.local):
    lane: Lane | None = None


class Log:
    """A recorder appends steps with `add`, and memory samples straight to `trace.memory`."""

    def __init__(self, provenance: Provenance, hardware: str) -> None:
        self.trace = Trace(provenance, hardware)
        self._lanes: dict[Hashable, Lane] = {}
        self._names = {HOST.name}
        self._calls: Counter[Hashable] = Counter()
        self._thread, self._numbers = _Thread(), itertools.count(1)
        self.has_threads = False
        self._thread.lane = HOST
        self.complete: Callable[[], None] = lambda: None  # makes the trace whole, if the run will never end

    def add(self, step: StepT) -> StepT:
        self.trace.steps.append(step)
        return step

    def lane(self, key: Hashable, device: str, name: str, role: Role, matches: _Test | None = None) -> Lane:
        """The lane of the stream or thread `key`, made on first use.

        It takes the name of the variable or library's attribute whose value `matches`, else `name`. A repeat
        is numbered.
        """
        if key not in self._lanes:
            variable = matches and variable_name(matches)
            name = variable or (matches and attribute_name(matches)) or name
            numbered = (f"{name} {number}" for number in itertools.count(2))
            name = next(free for free in itertools.chain([name], numbered) if free not in self._names)
            self._names.add(name)
            self._lanes[key] = Lane(name, device, role, is_variable=name == variable)
        return self._lanes[key]

    def host_lane(self) -> Lane:
        """The lane of the calling Python thread."""
        if (lane := self._thread.lane) is None:
            self.has_threads = True
            lane = self._thread.lane = self.lane(object(), "cpu", f"thread {next(self._numbers)}", Role.HOST)
        return lane

    @contextmanager
    def as_another_thread(self, lanes: list[Lane]) -> Iterator[None]:
        """On the lane that `lanes` holds, which is made the first time."""
        own, self._thread.lane = self._thread.lane, next(iter(lanes), None)
        lanes[:] = [self.host_lane()]
        try:
            yield
        finally:
            self._thread.lane = own

    def default_lane(self, device: str) -> Lane:
        """The lane of the device's default stream."""
        name = "default stream" if device == "cuda:0" else f"default stream of {device}"
        return self.lane(("default", device), device, name, Role.DEFAULT)

    def collective(self, group: str, to: int | None, of: int | None, asynchronous: bool) -> Collective:
        """Number the group's next collective, or its next message `to` or `of` a peer."""
        self._calls[group, to, of] += 1
        return Collective(group, self._calls[group, to, of], of if to is None else to, asynchronous)

    def unseen(self, what: str) -> None:
        """Note, once, a gap: something that was not observed, and could hide a finding."""
        if what not in self.trace.unseen:
            self.trace.unseen.append(what)

    def remark(self, text: str) -> None:
        if text not in self.trace.remarks:
            self.trace.remarks.append(text)

    def ignored_wait(self) -> None:
        """Torch reads the wrong half of such an event, finds it unrecorded, and raises nothing."""
        site = current_site()
        source = site.innermost or site.source
        where = f" at {source.file}:{source.line}" if source else ""
        self.remark(
            f"The `wait_event`{where} does nothing: a `torch.Stream`, as from `torch.accelerator`, ignores a "
            "`torch.cuda.Event`. Call `event.wait(stream)` instead."
        )
