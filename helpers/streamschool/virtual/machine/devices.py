"""A host with virtual GPUs: its streams, its clock, and the calls that queue work and wait for it."""

import _thread
import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from typing import Any

import torch

from streamschool.internals import settings
from streamschool.internals.operators import Touch
from streamschool.trace.frames import current_site
from streamschool.trace.steps import Collective, Kind, Mark, Role, Sync, Wait
from streamschool.virtual.errors import NotModelledError
from streamschool.virtual.machine import costs
from streamschool.virtual.machine.capture import UNSUPPORTED, Capture, Point
from streamschool.virtual.machine.schedule import Schedule, Task, Timeline
from streamschool.virtual.machine.tracer import Tracer

POOL_SIZE = 32
PRIORITIES = (0, -3)  # least and greatest


class _Lock(_thread.RLock):  # type: ignore[misc]
    """Keeps its own methods while a recording watches the program's locks."""

    __enter__, __exit__ = _thread.RLock.__enter__, _thread.RLock.__exit__  # type: ignore[assignment]


class Context(threading.local):
    """What is current in one thread. Python's own threads all share the main host timeline."""

    def __init__(self, host: Timeline) -> None:
        self.host = host
        self.device = 0
        self.streams: dict[int, Timeline] = {}  # by device, but for default streams; never changed in place
        self.follow_backward: Callable[..., None] | None = None


class Devices:
    def __init__(self, count: int) -> None:
        self.count = count
        self.costs = costs.SLOW_GPU
        self.schedule = Schedule()
        self.context = Context(Timeline("host", None, Role.HOST))
        self.before_step: Callable[[], None] = lambda: None
        self.tracer: Tracer | None = None
        self.lock = _Lock()
        self.streams: dict[tuple[int, int], Timeline] = {}  # by device and id
        self.captures: dict[Timeline, Capture] = {}  # of the streams that are in one
        self.on_switch: Callable[[], None] | None = None  # called before a current stream changes
        self.sync_debug_mode = 0
        self.fault_reported = False
        self._held: dict[int, tuple[Task, int]] = {}  # by address: the latest copy, and the bytes
        self._held_bytes = 0
        self._branches: dict[tuple[Timeline, int], Timeline] = {}
        self._taken: defaultdict[tuple[int, int], int] = defaultdict(int)

    # Devices and streams

    def check_device(self, device: int | None) -> int:
        """The index of `device`, or of the current one if it is None or negative."""
        if device is None or device < 0:
            return self.context.device
        if device >= self.count:
            raise torch.AcceleratorError(
                f"CUDA error: invalid device ordinal (cuda:{device}, inside virtual_gpus({self.count}))"
            )
        return device

    def default_stream(self, device: int) -> Timeline:
        return self.streams.get((device, 0)) or self._add(Timeline("default stream", device, Role.DEFAULT))

    def pool_stream(self, device: int, priority: int = 0) -> Timeline:
        """The next of the 32 streams of that priority, round-robin."""
        priority = max(PRIORITIES[1], min(PRIORITIES[0], priority))
        index = self._taken[device, priority] % POOL_SIZE
        self._taken[device, priority] += 1
        stream_id = index << 5 | (1 - priority) << 1 | 1
        if (device, stream_id) not in self.streams:
            name = f"stream {sum(1 for _, known in self.streams if known) + 1}"
            self._add(Timeline(name, device, Role.SIDE, priority, stream_id))
        return self.streams[device, stream_id]

    @contextmanager
    def borrowed_stream(self, device: int, name: str, role: Role, priority: int = 0) -> Iterator[Timeline]:
        """The next pool stream. If a trace first meets it in the block, its lane has `name` and `role`."""
        stream = self.pool_stream(device, priority)
        usual, stream.name, stream.role = stream.name, name, role
        try:
            yield stream
        finally:
            stream.name, stream.role = usual, Role.SIDE

    def private_stream(self, device: int, name: str) -> Timeline:
        """A backend's stream, which is in no pool."""
        return self._add(Timeline(name, device, Role.BACKEND, id=(len(self.streams) + 1) << 10))

    def branch_of(self, stream: Timeline, number: int) -> Timeline:
        """Where the graphs that are replayed on `stream` run the work of their forked streams."""
        if (stream, number) not in self._branches:
            name = f"graph branch {len(self._branches) + 1}"
            self._branches[stream, number] = self.private_stream(stream.device or 0, name)
        return self._branches[stream, number]

    def stream_by_id(self, device: int, stream_id: int) -> Timeline:
        if stream_id and (device, stream_id) not in self.streams:
            raise NotModelledError("a stream that was made outside this virtual_gpus block")
        return self.streams[device, stream_id] if stream_id else self.default_stream(device)

    def _add(self, stream: Timeline) -> Timeline:
        assert stream.device is not None
        return self.streams.setdefault((stream.device, stream.id), stream)

    def current_stream(self, device: int | None = None) -> Timeline:
        context = self.context
        if context.follow_backward:
            context.follow_backward()
        device = context.device if device is None else device
        return context.streams.get(device) or self.default_stream(device)

    def set_streams(self, streams: dict[int, Timeline]) -> None:
        """Make each stream current on its device."""
        if self.context.follow_backward:
            self.context.follow_backward()
        chosen = self.context.streams | streams
        self.switch_streams({device: stream for device, stream in chosen.items() if stream.id})

    def switch_streams(self, streams: dict[int, Timeline]) -> None:
        if self.on_switch:
            self.on_switch()
        self.context.streams = streams

    @contextmanager
    def using(self, device: int, streams: Iterable[Timeline] = ()) -> Iterator[None]:
        """Make a device and some streams current for a block."""
        chosen = {stream.device: stream for stream in streams if stream.device is not None}
        previous = self.context.device, {index: self.current_stream(index) for index in chosen}
        self.set_streams(chosen)
        self.context.device = device
        try:
            yield
        finally:
            self.set_streams(previous[1])
            self.context.device = previous[0]

    # The host

    @property
    def host(self) -> Timeline:
        return self.context.host

    @contextmanager
    def thread(self, worker: Timeline) -> Iterator[None]:
        """Issue a block's steps from a simulated thread, once the tasks queued on it have ended."""
        if worker.tasks:
            self.schedule.complete(worker.tasks[-1])
        previous, self.context.host = self.host, worker
        try:
            with self.using(0, map(self.default_stream, range(self.count))):
                yield
        finally:
            self.context.host = previous

    def spend(self, seconds: float) -> None:
        """Move the host's clock forward, and the devices with it."""
        with self.lock:
            self.before_step()
            host = self.context.host
            host.time += seconds
            self.schedule.advance(host.time)

    def copy_on_host(self, nbytes: int) -> None:
        if seconds := nbytes / self.costs.host_copy_rate:
            self.spend(seconds)

    def stall(self, task: Task) -> None:
        """Hold the host until `task` ends. CUDA promises no order from such a wait, so it leaves no trace."""
        self.host.time = max(self.host.time, self.schedule.complete(task))

    def make_room(self, timeline: Timeline) -> None:
        while len(timeline.tasks) >= costs.QUEUE_DEPTH:
            self.stall(timeline.tasks[0])

    def keep_settings(self) -> None:
        """Torch's global settings are about to change, but not for what is queued."""
        with self.lock:
            self.schedule.catch_up()
            now = settings.current()
            for stream in self.streams.values():
                for task in takewhile(lambda task: not task.settings, reversed(stream.tasks)):
                    task.settings = now

    def hold_host_memory(self, copy: Task, storage: torch.UntypedStorage) -> None:
        """Python takes no time on this clock, so without a limit the host would queue a whole data set."""
        if copy.timeline in self.captures:
            return
        held = self._held
        while held and next(iter(held.values()))[0].end is not None:
            self._held_bytes -= held.pop(next(iter(held)))[1]
        self._held_bytes -= held.pop(storage.data_ptr(), (copy, 0))[1]
        while self._held_bytes > costs.QUEUED_HOST_BYTES:
            oldest, nbytes = held.pop(next(iter(held)))
            self._held_bytes -= nbytes
            self.stall(oldest)
        held[storage.data_ptr()] = copy, storage.nbytes()
        self._held_bytes += storage.nbytes()

    # Queueing and waiting

    def launch(
        self,
        timeline: Timeline,
        name: str,
        kind: Kind,
        duration: float | None,
        run: Callable[..., Any] | None = None,
        touched: Iterable[Touch] = (),
        collective: Collective | None = None,
    ) -> Task:
        """Queue `run`, which holds only `raw` tensors. With no duration, it is an external `Task`."""
        with self.lock:
            self.before_step()
            host = self.context.host
            if timeline in self.captures:
                self.spend(costs.CALL)
                return self.captures[timeline].launch(timeline, name, kind, duration, run, touched)
            if timeline is not host:
                host.time += self.costs.operator_time
            if len(timeline.tasks) >= costs.QUEUE_DEPTH:  # seldom, and a call is slow
                self.make_room(timeline)
            task = Task(timeline, name, current_site(), host.time, duration or 0, run, None, duration is None)
            if self.tracer:
                self.tracer.add_op(task, host, kind, touched, collective)
            self.schedule.submit(task)
            if timeline is host:
                self.schedule.complete(task)
            else:
                host.time += costs.CALL
            self.schedule.advance(host.time)
            return task

    def mark(self, timeline: Timeline, kind: Sync, operator: str = "") -> Task:
        """The point that follows everything queued on `timeline` so far."""
        with self.lock:
            self.before_step()
            if timeline in self.captures:
                return self.captures[timeline].mark(timeline)
            host = self.context.host
            mark = Task(timeline, operator or kind, current_site(), host.time)
            if self.tracer:
                self.tracer.add(Mark, mark, host, kind=kind, operator=operator)
            self.schedule.submit(mark)
            self.schedule.advance(host.time)
            return mark

    def wait(self, timeline: Timeline, mark: Task, kind: Sync, operator: str = "") -> None:
        """Make `timeline` wait for `mark`. If it is the current host timeline, the call blocks."""
        with self.lock:
            self.before_step()
            if capture := self.captures.get(timeline, mark.capture if type(mark) is Point else None):
                return capture.wait(timeline, mark)
            host = self.context.host
            wait = Task(timeline, operator or kind, current_site(), host.time, awaits=mark)
            if self.tracer and timeline is host:
                self.tracer.add_array_writes(host)
            if self.tracer and self.tracer.knows(mark):
                self.tracer.add(Wait, wait, host, kind=kind, operator=operator, mark=mark.step)
            self.schedule.submit(wait)
            if timeline is host:
                self._block(wait)
                if self.tracer:
                    self.tracer.arrays.forget_ended()
            self.schedule.advance(host.time)

    def _block(self, wait: Task) -> None:
        try:
            self.schedule.complete(wait)
        except BaseException:
            self.schedule.abandon(wait)
            raise
        self.raise_fault()

    def order(self, first: Timeline, then: Timeline, kind: Sync, operator: str = "") -> None:
        """Make `then` wait for everything queued on `first` so far."""
        self.wait(then, self.mark(first, kind, operator), kind, operator)

    def reached(self, mark: Task) -> bool:
        """Whether `mark` is in the host's past. It takes no time and leaves no trace."""
        with self.lock:
            return self.schedule.reached(mark, self.host.time)

    def poll(self, mark: Task) -> bool:
        """As `reached`, but it takes time, so that a loop ends, and a success orders the host."""
        self.check_wait_for(mark)
        if done := self._ask(mark.timeline, mark):
            self.wait(self.host, mark, Sync.QUERY)
        return done

    def poll_stream(self, stream: Timeline) -> bool:
        self._check_wait_on(stream)
        if done := self._ask(stream, stream.tasks[-1] if stream.tasks else None):
            self.order(stream, self.host, Sync.QUERY)
        return done

    def check_wait_for(self, mark: Task) -> None:
        """Raise if a capture forbids the host to wait for `mark`, or to ask about it."""
        if type(mark) is Point:
            mark.forbid_wait()
        for capture in list(self.captures.values()) if mark.timeline.device is not None else ():
            capture.forbid_unsafe_call()

    def _check_wait_on(self, stream: Timeline) -> None:
        if stream in self.captures:
            self.captures[stream].fail(UNSUPPORTED)
        for capture in list(self.captures.values()):
            capture.forbid_unsafe_call()

    def _ask(self, timeline: Timeline, task: Task | None) -> bool:
        self.spend(costs.CALL * costs.POLL_GROWTH**timeline.failed_polls)
        done = self.reached(task) if task else timeline.time <= self.host.time
        timeline.failed_polls = 0 if done else timeline.failed_polls + 1
        return done

    def synchronize(self, stream: Timeline, operator: str = "") -> None:
        """Block the host until `stream` is idle, because the program or an `operator` asks for that."""
        if self.sync_debug_mode == 2:
            raise RuntimeError("called a synchronizing CUDA operation")
        if self.sync_debug_mode:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)
        self._check_wait_on(stream)
        self.order(stream, self.host, Sync.OPERATOR if operator else Sync.SYNCHRONIZE, operator)
        if self.costs.operator_time:
            self.spend(self.costs.operator_time)

    def synchronize_device(self, device: int, kind: Sync) -> None:
        for stream, capture in list(self.captures.items()):
            if stream.device == device:
                capture.fail(UNSUPPORTED)
        for stream in list(self.streams.values()):
            if stream.device == device and (stream.tasks or (self.tracer and self.tracer.is_ahead(stream))):
                self.order(stream, self.host, kind)
            elif stream.device == device and stream.time > self.host.time:
                self.spend(stream.time - self.host.time)
        self.raise_fault()

    def settle(self, peers: bool) -> None:
        """Let queued work end, leaving no trace. Work that needs another process ends only with `peers`."""
        with self.lock:
            self.before_step()
            if peers:
                self.schedule.drain()
            else:
                self.schedule.advance(float("inf"))
            self.schedule.catch_up()
            self.host.time = max([self.host.time, *(stream.time for stream in self.streams.values())])

    def raise_fault(self) -> None:
        """As on CUDA, a kernel's error surfaces at a later wait, and at every wait after that."""
        with self.lock:
            self.schedule.catch_up()
        if self.schedule.fault:
            task, error = self.schedule.fault
            self.fault_reported = True
            message = f"CUDA error: device-side assert in {task}: {error}"
            raise torch.AcceleratorError(message) from error.with_traceback(None)
