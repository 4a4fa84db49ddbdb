"""The streams and events that user code holds."""

import itertools
from typing import Any

import torch
from torch import Event as _BaseEvent
from torch import Stream as _BaseStream

from streamschool.trace.steps import Sync
from streamschool.virtual.errors import NotModelledError
from streamschool.virtual.machine import costs
from streamschool.virtual.machine.devices import PRIORITIES
from streamschool.virtual.machine.machine import Machine, current_machine
from streamschool.virtual.machine.schedule import Task, Timeline
from streamschool.virtual.memory.buffers import CUDA_DEVICES

CUDA_TYPE = 1  # c10::DeviceType::CUDA
_event_ids = itertools.count(0xE000)


def device_index(device: Any) -> int:
    """The virtual GPU that a `device` argument of `torch.cuda` means."""
    if isinstance(device, torch.cuda.device):
        device = device.idx
    if isinstance(device, (str, torch.device)):
        if (device := torch.device(device)).type != "cuda":
            raise ValueError(f"Expected a cuda device, but got: {device}")
        device = device.index
    return current_machine().check_device(device)


def timeline_of(stream: Any) -> Timeline:
    if not isinstance(stream, (_BaseStream, torch.cuda.Stream)):
        raise TypeError(f"expected a stream, not {type(stream).__name__}")
    if not isinstance(stream, Stream) or stream.machine is not current_machine():
        raise NotModelledError("a stream that was made outside this virtual_gpus block")
    return stream.timeline


class Stream(_BaseStream):
    """What `torch.cuda.Stream(...)` returns."""

    machine: Machine
    timeline: Timeline
    _entered: list[Any]

    def __new__(cls, device: Any = None, priority: int = 0, **ids: int) -> "Stream":
        machine = current_machine()
        if not ids:
            return cls.of(machine.pool_stream(device_index(device), priority))
        if "stream_id" not in ids:
            raise NotModelledError(f"streams made from {', '.join(ids)}")
        return cls.of(machine.stream_by_id(ids["device_index"], ids["stream_id"]))

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    @classmethod
    def of(cls, timeline: Timeline) -> "Stream":
        ids: Any = {"stream_id": timeline.id, "device_index": timeline.device, "device_type": CUDA_TYPE}
        stream = _BaseStream.__new__(cls, **ids)
        stream.machine, stream.timeline, stream._entered = current_machine(), timeline, []
        return stream

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.cuda.Stream  # for isinstance

    @property
    def priority(self) -> int:
        return self.timeline.priority

    @property
    def cuda_stream(self) -> int:
        return self.timeline.cuda_stream

    native_handle = cuda_stream  # type: ignore[assignment]

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return PRIORITIES

    def wait_event(self, event: Any) -> None:
        _checked(event).wait(self)

    def wait_stream(self, stream: Any) -> None:
        machine = current_machine()
        machine.order(timeline_of(stream), timeline_of(self), Sync.WAIT_STREAM)
        machine.spend(costs.CALL)

    def record_event(self, event: Any = None) -> Any:
        event = Event() if event is None else _checked(event)
        event.record(self)
        return event

    def query(self) -> bool:
        return current_machine().poll_stream(timeline_of(self))

    def synchronize(self) -> None:
        current_machine().synchronize(timeline_of(self))

    def is_capturing(self) -> bool:
        return timeline_of(self) in current_machine().captures

    def __enter__(self) -> "Stream":
        self._entered.append(current_machine().using(self.device_index, [timeline_of(self)]))
        self._entered[-1].__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        self._entered.pop().__exit__(*error)

    def __eq__(self, other: object) -> bool:
        return getattr(other, "timeline", None) is self.timeline

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.device_index, self.stream_id))

    def __repr__(self) -> str:
        return f"<torch.cuda.Stream device={self.device} cuda_stream={self.cuda_stream:#x}>"


class NeutralStream(Stream):
    """What `torch.Stream(...)` and `torch.accelerator` return. It knows only events of its own kind."""

    def wait_event(self, event: Any) -> None:
        if _checked(event).is_neutral:
            event.wait(self)
        elif tracer := self.machine.tracer:
            tracer.log.ignored_wait()

    def record_event(self, event: Any = None) -> Any:
        if event is not None and not _checked(event).is_neutral:
            raise RuntimeError("expected event to be a torch.Event object")
        return super().record_event(event or Event.neutral())


class Event(_BaseEvent):
    """What `torch.cuda.Event(...)` returns. Each `record` replaces its mark; earlier waits keep theirs."""

    def __new__(cls, *args: Any, **kwargs: Any) -> "Event":
        return _BaseEvent.__new__(cls, "cpu")  # type: ignore[call-arg]

    def __init__(
        self,
        enable_timing: bool = False,
        blocking: bool = False,
        interprocess: bool = False,
        external: bool = False,
    ) -> None:
        if interprocess:
            raise NotModelledError("interprocess events")
        self.enable_timing, self.external = enable_timing, external
        self.machine: Machine = current_machine()
        self.mark: Task | None = None
        self.cuda_event, self.is_neutral = 0, False

    @classmethod
    def neutral(cls, device: Any = None, **flags: bool) -> "Event":
        """What `torch.Event(...)` returns."""
        event = cls(**flags)
        event.is_neutral = True
        return event

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.cuda.Event  # for isinstance

    @property
    def device(self) -> torch.device | None:  # type: ignore[override]
        return CUDA_DEVICES[self.mark.timeline.device or 0] if self.mark else None

    @property
    def event_id(self) -> int:  # type: ignore[override]
        return self.cuda_event

    def record(self, stream: Any = None) -> None:
        machine, timeline = _checked(self).machine, _or_current(stream)
        if self.mark and self.mark.timeline.device != timeline.device:
            raise RuntimeError(
                f"Event device {self.device} does not match recording stream's device cuda:{timeline.device}."
            )
        if self.external and timeline in machine.captures:
            machine.captures[timeline].call(timeline, self._record_on)
        else:
            self._record_on(timeline)
        self.cuda_event = self.cuda_event or next(_event_ids)
        machine.spend(costs.CALL)

    def wait(self, stream: Any = None) -> None:
        machine, timeline = _checked(self).machine, _or_current(stream)
        if self.external and timeline in machine.captures:
            machine.captures[timeline].call(timeline, self._wait_on)
        elif self.mark:
            self._wait_on(timeline)
            machine.spend(costs.CALL)

    def _record_on(self, timeline: Timeline) -> None:
        self.mark = self.machine.mark(timeline, Sync.EVENT_RECORD)

    def _wait_on(self, timeline: Timeline) -> None:
        if self.mark:
            self.machine.wait(timeline, self.mark, Sync.WAIT_EVENT)

    def query(self) -> bool:
        return self.mark is None or self.machine.poll(self.mark)

    def synchronize(self) -> None:
        if self.mark:
            self.machine.check_wait_for(self.mark)
            self.machine.wait(self.machine.host, self.mark, Sync.SYNCHRONIZE)

    def elapsed_time(self, end_event: Any) -> float:
        start, end = self.mark, _checked(end_event, self.machine).mark
        if not (self.enable_timing and end_event.enable_timing):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if start is None or end is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if not (self.query() and end_event.query()) or start.end is None or end.end is None:
            raise RuntimeError("Both events must be completed before calculating elapsed time.")
        return (end.end - start.end) * 1e3

    def ipc_handle(self) -> bytes:
        raise NotModelledError("interprocess events")

    def __repr__(self) -> str:
        return f"<torch.cuda.Event {f'{self.cuda_event:#x}' if self.cuda_event else 'uninitialized'}>"


def _or_current(stream: Any) -> Timeline:
    return current_machine().current_stream() if stream is None else timeline_of(stream)


def _checked(event: Any, machine: Machine | None = None) -> Event:
    if not isinstance(event, (_BaseEvent, torch.cuda.Event)):
        raise TypeError(f"expected an event, not {type(event).__name__}")
    if type(event) is not Event or event.machine is not (machine or current_machine()):
        raise NotModelledError("an event that was made outside this virtual_gpus block")
    return event
