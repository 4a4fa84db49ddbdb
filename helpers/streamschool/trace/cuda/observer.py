"""Note every operator, event, synchronisation and allocation of a run on real CUDA.

This runs in the program's way, so it only takes notes. `translate` makes sense of them afterwards.
"""

import itertools
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from streamschool.internals import tracing
from streamschool.internals.operators import OpOverload, composite_kernel
from streamschool.trace.cuda.collectives import run_collective
from streamschool.trace.cuda.signals import Call, Signal, What
from streamschool.trace.log import HOST, Log
from streamschool.trace.model import Access, Lane, Op
from streamschool.trace.operators import Kind, Touch, access, describe, empty_is_filled
from streamschool.trace.source import user_source

Accesses = tuple[Access, ...]

_HOST_RANGE = 1 << 40
_VIA_OF_FUNCTION = {
    "Stream.wait_stream": "wait_stream",
    "Stream.wait_event": "wait_event",
    "Stream.record_event": "event.record",
    "Stream.synchronize": "synchronize",
    "Event.record": "event.record",
    "Event.wait": "wait_event",
    "Event.synchronize": "synchronize",
    "synchronize": "synchronize",
    "_engine_run_backward": "backward",
}
_VIA_OF_CALLBACK = {"record": "event.record", "wait": "wait"}
_STREAM_OF_BACKEND = {"nccl": "NCCL stream", "gloo": "Gloo stream"}


@dataclass(slots=True)
class Thread:
    host: Lane
    followed: bool = False  # whether its operators are seen
    via: str | None = None  # the call that it is in, where frames would not tell
    inside: list[Signal] | None = None  # where its signals go while it is in an operator
    host_ops: bool = True  # whether what it computes on the CPU is noted
    newest_work: Any = None  # held for a moment, so that the collective's caller gets this very object


class Observer(tracing.Mode):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self.log = log
        self.notes: list[Call | Signal] = []
        self.origin = time.time()  # the clock of the profiler and of the allocator's history
        self.active = True
        self.tokens: WeakKeyDictionary[Any, tuple[Any, ...]] = WeakKeyDictionary()  # of works and futures
        self._threads: dict[int, Thread] = {}
        self._streams: dict[tuple[int, int], Lane] = {}
        self._host_bases: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._fresh_bases = itertools.count(_HOST_RANGE, _HOST_RANGE)

    # Threads and streams

    def thread(self) -> Thread:
        """Python's threads share one lane: they can order each other in more ways than could be followed."""
        ident = threading.get_ident()
        if ident not in self._threads:
            is_pythons = any(
                known.ident == ident and not known.name.startswith("Dummy") for known in threading.enumerate()
            )
            self._threads[ident] = Thread(HOST if is_pythons else self.log.lane(ident, "cpu", "Gloo worker"))
        return self._threads[ident]

    def stop(self) -> None:
        self.active = False
        self._threads.clear()

    def forget_thread(self) -> None:
        """For a thread that begins or ends, because the system reuses their ids."""
        self._threads.pop(threading.get_ident(), None)

    @contextmanager
    def following(self) -> Iterator[Thread]:
        """See this thread's operators. Backward runs on it too, with the same streams as ever."""
        thread = self.thread()
        thread.followed = True
        with self.on_this_thread(), torch.autograd.set_multithreading_enabled(False):
            yield thread

    def stream(self, device: int, handle: int, name: str = "stream") -> Lane:
        key = (-1 if handle else device, handle)
        if key not in self._streams:

            def matches(value: object) -> bool:
                return issubclass(type(value), torch.cuda.Stream) and value.cuda_stream == handle  # type: ignore[attr-defined]

            where = f"cuda:{device}"
            self._streams[key] = (
                self.log.lane(key, where, name, matches) if handle else self.log.default_lane(where)
            )
        return self._streams[key]

    def current_stream(self, device: int) -> Lane:
        return self.stream(device, tracing.current_stream(device))

    # Signals

    def signal(self, what: What, subject: Any, lane: Lane | None, via: str) -> None:
        thread = self.thread()
        thread.newest_work = None
        note = Signal(
            what, subject, lane or thread.host, via, thread.host, user_source(), time.time() - self.origin
        )
        (self.notes if thread.inside is None else thread.inside).append(note)  # type: ignore[arg-type]

    def callbacks(self) -> dict[str, Callable[..., None]]:
        return {
            "record": partial(self._on_cuda_call, "record"),
            "wait": partial(self._on_cuda_call, "wait"),
            "event_sync": partial(self._on_cuda_call, "event_sync"),
            "stream_sync": partial(self._on_cuda_call, "stream_sync", None),
            "device_sync": partial(self._on_cuda_call, "device_sync", None),
            "alloc": partial(self._on_memory, "alloc"),
            "free": partial(self._on_memory, "free"),
        }

    def _on_cuda_call(self, what: What, event: int | None, stream: int = 0) -> None:
        thread = self.thread()
        if thread.via == "print":  # which synchronises dozens of times; its wrapper notes one
            return
        if thread.host is HOST and not thread.followed:
            self.log.unseen("the operators of a thread that was already running when the recording began")
        via = thread.via or _via(sys._getframe(1).f_back) or _VIA_OF_CALLBACK.get(what, "synchronize")
        in_callback = via.startswith("future") or thread.host is not HOST
        name = _STREAM_OF_BACKEND.get(via, "callback stream" if in_callback else "stream")
        self.signal(what, event, self.stream(tracing.current_device(), stream, name), via)

    def _on_memory(self, what: What, address: int) -> None:
        self.notes.append(Signal(what, address, HOST, "", HOST, user_source(), time.time() - self.origin))

    # Operators

    def on_compiled_code(self) -> None:
        self.log.unseen("the code that torch.compile generates: the function ran eagerly instead")

    def __torch_dispatch__(
        self, func: OpOverload, types: Sequence[type[torch.Tensor]], args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if not self.active or tracing.is_faking():
            return func(*args, **kwargs)
        if types and any(kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented  # a subclass such as DTensor first turns it into plain operators
        if not isinstance(func, OpOverload):
            self.log.unseen(f"the operators inside {func.name()}")
            return func(*args, **kwargs)
        if (composite := composite_kernel(func)) is not None:
            with self.on_this_thread():
                return composite(*args, **kwargs)
        operator, thread = describe(func), self.thread()
        thread.newest_work = None
        if operator.kind == "collective":
            return run_collective(self, func, args, kwargs)
        if not operator.touches_memory:
            return self._without_access(func, operator.name, args, kwargs)
        inside: list[Signal] = []
        thread.inside, issued = inside, time.time()
        try:
            result = func(*args, **kwargs)
        except BaseException:
            self.notes += inside
            raise
        finally:
            thread.inside = None
        self.note(operator.name, operator.kind, operator.touched(args, kwargs, result), issued, inside)
        return result

    def note(
        self,
        name: str,
        kind: Kind,
        touched: list[Touch],
        issued: float,
        inside: list[Signal],
        device: int = -1,
    ) -> None:
        """Note an operator that has just returned. `device` is where it ran, if no tensor says so."""
        returned, thread, source = time.time() - self.origin, self.thread(), user_source()
        on_stream, on_host, blocks, first = self.accesses(touched, kind)
        device, host, issued = max(device, first), thread.host, issued - self.origin
        if device >= 0:
            lane = self.current_stream(device)
            op = Op(
                lane=lane, host=host, source=source, issued=issued, name=name, kind=kind, accesses=on_stream
            )
            self.notes.append(Call(op, blocks, inside, returned))
            if on_host and not inside and any(touch.writes for touch in on_host):
                self.signal("stream_sync", None, lane, "blocking copy")  # as any to pageable memory is
            issued = returned
        else:
            self.notes += inside
        if on_host and thread.host_ops:
            op = Op(
                lane=host, host=host, source=source, issued=issued, name=name, kind=kind, accesses=on_host
            )
            self.notes.append(Call(op, [], [], returned))

    def accesses(self, touched: list[Touch], kind: Kind) -> tuple[Accesses, Accesses, list[int], int]:
        """What a stream touches, what the host touches, the CUDA blocks, and the first CUDA device or -1."""
        on_stream: list[Access] = []
        on_host: list[Access] = []
        blocks, device = [], -1
        for tensor, writes in touched:
            if tensor.layout is not torch.strided or tensor.is_nested:
                self.log.unseen("what operators on sparse or nested tensors read and write")
            elif tensor.is_cuda:
                index = tensor.get_device()
                touch = access(tensor, f"cuda:{index}", tensor.data_ptr(), writes)
                on_stream.append(touch)
                blocks.append(tensor.untyped_storage().data_ptr())
                device = index if device < 0 else device
            elif tensor.is_cpu:
                touch = access(tensor, "cpu", self._host_address(tensor), writes)
                is_dma = kind == "copy" and any(other.is_cuda for other, _ in touched) and tensor.is_pinned()
                (on_stream if is_dma else on_host).append(touch)
        return tuple(on_stream), tuple(on_host), blocks, device

    def _host_address(self, tensor: torch.Tensor) -> int:
        """Host memory is never reused too early, so each storage gets addresses that no other has had."""
        storage = tensor.untyped_storage()
        base = self._host_bases.get(storage) or self._host_bases.setdefault(storage, next(self._fresh_bases))
        return base + int(tensor.storage_offset()) * tensor.element_size()

    def _without_access(self, func: OpOverload, name: str, args: Any, kwargs: Any) -> Any:
        issued, result = time.time(), func(*args, **kwargs)
        if name == "record_stream":
            self.record_stream(*args)
        elif ("empty" in name or name == "lift_fresh") and result.layout is torch.strided:
            result.untyped_storage()  # see `_free_now`
            if "empty" in name and empty_is_filled():
                self.note(name, "compute", [(result, True)], issued, [])
        return result

    def record_stream(self, tensor: torch.Tensor, stream: torch.Stream) -> None:
        if tensor.is_cuda and tensor.layout is torch.strided:
            ids = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
            lane = self.stream(stream.device_index, torch.cuda.Stream(**ids).cuda_stream)
            self.signal("record_stream", tensor.untyped_storage().data_ptr(), lane, "record_stream")


def _via(frame: FrameType | None) -> str | None:
    """The outermost of the innermost frames that are torch's own ways to synchronise."""
    via = None
    while frame is not None and frame.f_code.co_qualname in _VIA_OF_FUNCTION:
        via, frame = _VIA_OF_FUNCTION[frame.f_code.co_qualname], frame.f_back
    return via
