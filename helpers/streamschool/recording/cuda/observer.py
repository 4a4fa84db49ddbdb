"""Note every operator, event, synchronisation and allocation of a run on real CUDA.

This runs in the program's way, so it only takes notes. `translate` makes sense of them afterwards.
"""

import itertools
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary

import torch

from streamschool.internals import gpu_trace
from streamschool.internals import process_groups as c10d
from streamschool.internals.autograd_engine import RUN_BACKWARD, in_backward
from streamschool.internals.compiler import COMPILE_GAP
from streamschool.internals.gpu_trace import on_attempt_to_start_cuda
from streamschool.internals.host_access import LEFT_OVER, LEFT_OVER_GAP, alias_gap, share_if_it_may_be_shared
from streamschool.internals.modes import OperatorMode
from streamschool.internals.operators import (
    PICKERS,
    OpOverload,
    Touch,
    access,
    describe,
    empty_is_filled,
)
from streamschool.internals.process_groups import CollectiveCall
from streamschool.recording.cuda.indices import Indices
from streamschool.recording.cuda.notes import Notes, OperatorNote, Signal, What
from streamschool.trace.frames import current_site
from streamschool.trace.log import Log
from streamschool.trace.steps import (
    BLOCKING,
    HOST,
    OF_FUTURES,
    Access,
    Kind,
    Lane,
    Op,
    Picks,
    Role,
    Site,
    Sync,
)

Accesses = tuple[Access, ...]

_HOST_RANGE = 1 << 40
_STRIDED = torch.strided
_data_ptr = torch.Tensor.data_ptr  # without our wrapper
_SYNC_OF_FUNCTION = {
    "Stream.wait_stream": Sync.WAIT_STREAM,
    **dict.fromkeys(["Stream.wait_event", "Event.wait"], Sync.WAIT_EVENT),
    **dict.fromkeys(["Stream.record_event", "Event.record"], Sync.EVENT_RECORD),
    **dict.fromkeys(["Stream.synchronize", "Event.synchronize", "synchronize"], Sync.SYNCHRONIZE),
    RUN_BACKWARD[1]: Sync.AUTOGRAD,
}
_SYNC_OF_CALLBACK = defaultdict(lambda: Sync.SYNCHRONIZE, record=Sync.EVENT_RECORD, wait=Sync.NATIVE)
_BACKENDS = {"nccl": "NCCL", "gloo": "Gloo"}


@dataclass(slots=True)
class Thread:
    host: Lane
    followed: bool = False  # whether its operators are seen
    within: Sync | None = None  # the call that it is in, where frames would not tell
    backend: str = ""  # of its latest collective
    last_signal: Sync | None = None
    inside: list[Signal] | None = None  # where its signals go while it is in an operator
    site: Site | None = None  # of the operator that it is in
    host_ops: bool = True  # whether what it computes on the CPU is noted
    graph_call: Site | None = None  # of the graph's method that it is in
    newest_work: Any = None  # held for a moment, so that the collective's caller gets this very object


class Observer(OperatorMode):
    def __init__(self, log: Log) -> None:
        super().__init__()
        self.log = log
        self.notes = Notes()
        self.origin = time.time()  # the clock of the profiler and of the allocator's history
        self.tokens: WeakKeyDictionary[Any, tuple[Any, ...]] = WeakKeyDictionary()  # of works and futures
        self.graphs: WeakKeyDictionary[Any, tuple[object, int]] = WeakKeyDictionary()  # token and device
        self.indices = Indices()
        self._accesses: dict[tuple[Any, ...], tuple[Access, int, int]] = {}
        self._threads: dict[int, Thread] = {}
        self._streams: dict[tuple[int, int], Lane] = {}
        self._host_bases: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self._fresh_bases = itertools.count(_HOST_RANGE, _HOST_RANGE)

    # Threads and streams

    def thread(self) -> Thread:

        ident = threading.get_ident()
        if ident not in self._threads:
            names = [known.name for known in threading.enumerate() if known.ident == ident]
            is_pythons = names and not names[0].startswith("Dummy")
            lane = (
                self.log.host_lane()
                if is_pythons
                else self.log.lane(ident, "cpu", "Gloo worker", Role.WORKER)
            )
            self._threads[ident] = Thread(lane)
        thread = self._threads[ident]
        if self.log.has_threads and thread.host.role is Role.HOST:
            thread.host = self.log.host_lane()  # a pool's jobs change it
        return thread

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

    def stream(self, device: int, handle: int, name: str = "stream", role: Role = Role.SIDE) -> Lane:
        key = (-1 if handle else device, handle)
        if key not in self._streams:

            def matches(value: object) -> bool:
                return issubclass(type(value), torch.cuda.Stream) and value.cuda_stream == handle  # type: ignore[attr-defined]

            where = f"cuda:{device}"
            self._streams[key] = (
                self.log.lane(key, where, name, role, matches) if handle else self.log.default_lane(where)
            )
        return self._streams[key]

    def current_stream(self, device: int) -> Lane:
        handle = gpu_trace.current_stream(device)
        return self._streams.get((-1 if handle else device, handle)) or self.stream(device, handle)

    # Signals

    def signal(self, what: What, subject: Any, lane: Lane | None, kind: Sync, operator: str = "") -> None:
        thread, now = self.thread(), time.time() - self.origin
        thread.newest_work, thread.last_signal = None, kind
        note = Signal(what, subject, lane or thread.host, kind, thread.host, current_site(), now, operator)
        (self.notes if thread.inside is None else thread.inside).append(note)  # type: ignore[arg-type]

    @contextmanager
    def within(self, kind: Sync | None) -> Iterator[None]:
        thread = self.thread()
        outer, thread.within = thread.within, kind
        try:
            yield
        finally:
            thread.within = outer

    def callbacks(self) -> dict[str, Callable[..., None]]:
        of_cuda = {what: partial(self._on_cuda_call, what) for what in ("record", "wait", "event_sync")}
        of_cuda |= {what: partial(self._on_cuda_call, what, None) for what in ("stream_sync", "device_sync")}
        return of_cuda | {what: partial(self._on_memory, what) for what in ("alloc", "free")}

    def _on_cuda_call(self, what: What, event: int | None, stream: int = 0) -> None:
        thread = self.thread()
        if thread.within is Sync.OPERATOR:  # printing synchronises dozens of times; its wrapper notes one
            return
        self._note_outsider(thread)
        kind = thread.within or _sync_of(sys._getframe(1).f_back) or _SYNC_OF_CALLBACK[what]
        name, role = "stream", Role.SIDE
        if kind is Sync.COLLECTIVE:
            name, role = f"{thread.backend} stream", Role.BACKEND
        elif kind in OF_FUTURES or thread.host.role is Role.WORKER:
            name, role = "callback stream", Role.CALLBACK
        self.signal(what, event, self.stream(gpu_trace.current_device(), stream, name, role), kind)

    def _on_memory(self, what: What, address: int) -> None:
        thread, now = self.thread(), time.time() - self.origin
        if not thread.followed and what == "alloc":
            self._note_outsider(thread)
        host = thread.host if thread.followed and thread.host.role is Role.HOST else HOST
        self.notes += (
            Notes.MEMORY,
            what,
            address,
            host,
            thread.site or current_site(sys._getframe(1).f_back),
            now,
        )

    def _note_outsider(self, thread: Thread) -> None:
        if not thread.followed and thread.host.role is Role.HOST:
            self.log.unseen("the operators of a thread that was already running when the recording began")

    def post(self) -> object:
        self.signal("post", token := object(), None, Sync.THREAD)
        return token

    def join(self, token: object) -> None:
        self.signal("join", token, None, Sync.THREAD)

    def on_gpu_work(self, callback: Callable[[], None]) -> None:
        """In a forked child, where CUDA refuses to start."""
        on_attempt_to_start_cuda(callback)

    # Operators

    def cannot_follow(self, what: str) -> None:
        self.log.unseen(what)

    def ignore_compile_internals(self) -> bool:  # type: ignore[override]
        """Asked at a compiled function's first call, if the compiler was imported during the recording."""
        self.log.unseen(COMPILE_GAP)
        return False

    def run(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        operator, thread = describe(func), self.thread()
        thread.newest_work = None
        if operator.kind == "collective" and (call := CollectiveCall.of(func, args, kwargs)):
            return self._collective(call, args, kwargs)
        if not operator.touches_memory:
            return self._without_access(func, operator.name, args, kwargs)
        inside: list[Signal] = []
        thread.inside, thread.site, issued = inside, current_site(sys._getframe(1).f_back), time.time()
        try:
            picks = self.indices.copy(operator.name, args) if operator.name in PICKERS else None
            result = func(*args, **kwargs)
            thread.inside = None
            self.note(
                operator.name,
                operator.kind,
                operator.touched(args, kwargs, result),
                issued,
                inside,
                picks=picks,
            )
        except BaseException:
            self.notes += inside
            raise
        finally:
            thread.inside = thread.site = None
        return result

    def note(
        self,
        name: str,
        kind: Kind,
        touched: list[Touch],
        issued: float,
        inside: list[Signal],
        device: int = -1,
        picks: Picks | None = None,
    ) -> None:
        """Note an operator that has just returned. `device` is where it ran, if no tensor says so."""
        returned, thread = time.time() - self.origin, self.thread()
        if thread.graph_call:  # where torch fills the generator's state, which only its graphs read
            if (thread.site or current_site()).source != thread.graph_call.source:
                self.log.unseen("what the hooks of a CUDA graph do")
            return
        is_copy = kind == "copy" or name == "_foreach_copy_"
        on_stream, on_host, blocks, first = self.accesses(touched, "copy" if is_copy else kind)
        device, issued = max(device, first), issued - self.origin
        op = (Notes.OPERATOR, name, kind, thread.host, thread.site or current_site(), returned)
        if device >= 0:
            lane = self.current_stream(device)
            self.notes += (*op, lane, issued, on_stream, blocks, inside or None, picks)
            # A copy to pageable memory blocks unseen. Attention's results on the CPU are only its seeds.
            if is_copy and not inside and any(touch.writes for touch in on_host):
                self.signal("stream_sync", None, lane, Sync.OPERATOR, BLOCKING["copy_"])
            elif not inside and is_copy:
                self._note_aliases(touched)
            issued, picks = returned, None
        else:
            self.notes += inside
        if on_host and thread.host_ops:
            self.notes += (*op, thread.host, issued, on_host, (), None, picks)

    def _collective(self, call: CollectiveCall, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Note a collective, and tie its `Work` handle to it."""
        operator, thread, caller = describe(call.func), self.thread(), c10d.calling_module()
        touched = operator.touched(args, kwargs)
        tensor = touched[0][0] if touched else call.tensors[0]  # a barrier's only says which device
        if not isinstance(tensor, torch.Tensor):
            return call.func(*args, **kwargs)
        backend = c10d.backend_of(call.group, tensor.device).name()
        is_root = call.options.get("root_rank") == call.group.rank()
        if operator.name == ("broadcast" if is_root else "reduce" if backend != "gloo" else ""):
            touched = [(source, False) for source, _ in touched]
        on_stream, on_host, blocks, _ = self.accesses(touched, "collective")
        op = Op(
            lane=self.current_stream(tensor.get_device()) if tensor.is_cuda else thread.host,
            host=thread.host,
            site=current_site(),
            issued=time.time() - self.origin,
            name=operator.name,
            kind="collective",
            accesses=(*on_stream, *on_host),
            collective=call.number(self.log, call.asynchronous or (backend == "gloo" and tensor.is_cuda)),
        )
        from_python = caller == "torch.distributed.distributed_c10d" or not caller.startswith("torch.")
        note = OperatorNote(op, blocks, python_waits=from_python and not in_backward())
        if backend in c10d.NEW_NCCL:
            note.held = [held.untyped_storage().data_ptr() for held in call.inputs]
            if not from_python and not in_backward():
                self.log.unseen(f"waits made in C++ for collectives of {backend} that have already finished")
        elif c10d.family(backend) not in _BACKENDS:
            self.log.unseen(f"where the collectives of the {backend} backend run")
        elif on_stream and backend == "gloo":
            note.runs_on = "staging"
        elif on_host and call.asynchronous and note.python_waits:
            note.runs_on = "worker"
        elif on_host and call.asynchronous:
            self.log.unseen("waits made in C++ for collectives on CPU tensors, as in DDP on the CPU")

        self.notes.append(note)  # now, because a worker thread may get to it before it returns
        thread.inside, thread.backend = note.inside, _BACKENDS.get(c10d.family(backend), backend)
        try:
            with self.within(Sync.COLLECTIVE):
                result = call.func(*args, **kwargs)
        except BaseException:
            op.accesses, note.runs_on = (), "stream"
            raise
        finally:
            thread.inside, note.returned = None, time.time() - self.origin
        if (work := c10d.work_in(result)) is not None:
            thread.newest_work, self.tokens[work] = work, (note,)
        return result

    def accesses(self, touched: list[Touch], kind: Kind) -> tuple[Accesses, Accesses, tuple[int, ...], int]:
        """What a stream touches, what the host touches, the CUDA blocks, and the first CUDA device or -1."""
        on_stream: list[Access] = []
        on_host: list[Access] = []
        blocks, device = [], -1
        for tensor, writes in touched:
            if tensor.layout is not _STRIDED or tensor.is_nested:
                self.log.unseen("what operators on sparse or nested tensors read and write")
            elif tensor.is_cuda:
                address, offset = _data_ptr(tensor), tensor.storage_offset()
                key = (address, offset, tensor.itemsize, writes, *tensor.shape, *tensor.stride())
                known = self._accesses.get(key)  # a loop repeats them
                if known is None or writes:
                    base = tensor.untyped_storage().data_ptr()  # see `_free_now`
                    if known is None:
                        index = tensor.get_device()
                        known = self._accesses[key] = (
                            access(tensor, f"cuda:{index}", address, writes),
                            base,
                            index,
                        )
                on_stream.append(known[0])
                blocks.append(known[1])
                device = known[2] if device < 0 else device
            elif tensor.is_cpu:
                is_dma = kind == "copy" and any(other.is_cuda for other, _ in touched) and tensor.is_pinned()
                if is_dma and tensor.untyped_storage() not in self._host_bases:
                    share_if_it_may_be_shared(tensor)
                touch = access(tensor, "cpu", self._host_address(tensor), writes)
                (on_stream if is_dma else on_host).append(touch)
        return tuple(on_stream), tuple(on_host), tuple(blocks), device

    def _note_aliases(self, touched: list[Touch]) -> None:
        """Of a copy that does not block."""
        for tensor, _ in touched:
            if tensor.is_cpu and (gap := alias_gap(tensor)):
                self.log.unseen(gap)

    def _host_address(self, tensor: torch.Tensor) -> int:
        """Host memory is never reused too early, so each storage gets addresses that no other has had."""
        storage = tensor.untyped_storage()
        if LEFT_OVER in vars(storage):
            self.log.unseen(LEFT_OVER_GAP)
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
            address = tensor.untyped_storage().data_ptr()
            self.signal("record_stream", address, self.lane_of(stream), Sync.ALLOCATOR)

    def lane_of(self, stream: torch.Stream) -> Lane:
        ids = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        return self.stream(stream.device_index, torch.cuda.Stream(**ids).cuda_stream)


def _sync_of(frame: FrameType | None) -> Sync | None:
    """By the outermost of the innermost frames that are torch's own ways to synchronise."""
    kind = None
    while frame is not None and frame.f_code.co_qualname in _SYNC_OF_FUNCTION:
        kind, frame = _SYNC_OF_FUNCTION[frame.f_code.co_qualname], frame.f_back
    return kind
