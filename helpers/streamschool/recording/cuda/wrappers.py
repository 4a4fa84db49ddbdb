"""Watch the calls that neither the dispatcher nor the CUDA callbacks report."""

import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch.distributed import Work

from streamschool.internals import gpu_trace
from streamschool.internals.autograd_engine import in_backward
from streamschool.internals.compiler import COMPILE_GAP, eager_patches
from streamschool.internals.futures import COLLECT_ALL, NativeFuture
from streamschool.internals.host_access import export, program_that_calls, raw_readers, watched
from streamschool.internals.modes import modes_are_bypassed
from streamschool.internals.patches import Added, Patch, wrapping
from streamschool.recording.cuda.extensions import can_call_native_code
from streamschool.recording.cuda.notes import OperatorNote, What
from streamschool.recording.cuda.observer import Observer
from streamschool.trace.frames import current_site
from streamschool.trace.steps import Role, Sync

Original = Callable[..., Any]
_HANDED_OVER = "what another library does with the GPU memory that was handed to it"

# A future's `wait` holds its mutex while the CUDA callbacks need the GIL, and `value` holds the GIL while it
# needs that mutex. Two threads would deadlock, so they take turns.
_inside_a_future = threading.RLock()


def wrappers(observer: Observer) -> list[Patch]:
    """Each wrapper below is called with the observer, the original and the original's arguments."""
    future = NativeFuture
    table: list[tuple[Any, str, Callable[..., Any]]] = [
        (*gpu_trace.SLEEP, _sleep),
        (torch.cuda.Event, "query", _query_event),
        (torch.cuda.Stream, "query", _query_stream),
        (torch.Event, "query", _query_event),
        (torch.Stream, "query", _query_stream),
        (torch.Stream, "wait_event", _wait_for_event),
        *((torch.Tensor, f"__{name}__", _convert) for name in ("float", "int", "index", "complex")),
        (torch.Tensor, "tolist", partial(_read, name="tolist")),
        (torch.Tensor, "__repr__", partial(_read, name="print")),
        (torch.Tensor, "__reduce_ex__", partial(_read, name="save")),
        (torch.Tensor, "numpy", _numpy),
        (torch.Tensor, "data_ptr", _export),
        (torch.Tensor, "__dlpack__", _to_dlpack),
        (ThreadPoolExecutor, "submit", _submit),
        (torch.Tensor, "record_stream", _record_stream),
        (Work, "wait", _wait_for_work),
        (Work, "is_completed", _poll),
        (Work, "get_future", _get_future),
        (future, "wait", partial(_wait_for_future, is_done=future.done)),
        (future, "value", partial(_value, is_done=future.done, complete=future.set_result)),
        (future, "done", _poll),
        (future, "set_result", _set_result),
        (future, "then", _attach),
        (future, "add_done_callback", _attach),
        (*COLLECT_ALL, _collect_all),
        (threading.Thread, "start", _start_thread),
    ]
    for graph in filter(None, [torch.cuda.CUDAGraph, getattr(torch.accelerator, "Graph", None)]):
        table += [(graph, "capture_begin", _begin_capture), (graph, "capture_end", _end_capture)]
        table += [(graph, name, _begin_body) for name in dir(graph) if name.startswith("begin_capture_to_")]
        table.append((graph, "replay", _replay))
    if triton := sys.modules.get("triton.runtime.jit"):
        table.append((triton.JITFunction, "run", partial(_unseen, what="what Triton kernels read and write")))

    def call(wrapper: Callable[..., Any], original: Original, /, *args: Any, **kwargs: Any) -> Any:
        return wrapper(observer, original, *args, **kwargs) if observer.active else original(*args, **kwargs)

    patches = [wrapping(owner, name, partial(call, wrapper)) for owner, name, wrapper in table]
    interface: Any = torch.Tensor.__cuda_array_interface__

    def array_interface(tensor: torch.Tensor) -> Any:
        found = interface.fget(tensor)
        observer.log.unseen(_HANDED_OVER)
        return found

    patches.append((torch.Tensor, "__cuda_array_interface__", property(array_interface)))
    patches += eager_patches(partial(observer.log.unseen, COMPILE_GAP))
    return [*patches, *raw_readers(), (torch.UntypedStorage, "__del__", Added(_free_now))]


def _free_now(storage: torch.UntypedStorage) -> None:
    """Free a dying storage's memory from its finaliser, for which Python sets a pending exception aside.

    Torch's callback for a free swallows any exception that is on its way up, and that is when temporaries
    die. The observer asks for the storage of each tensor that it meets, so that all have a finaliser.
    """
    if storage.device.type == "cuda" and storage.resizable():
        storage.resize_(0)


def _unseen(observer: Observer, original: Original, *args: Any, what: str, **kwargs: Any) -> Any:
    observer.log.unseen(what)
    return original(*args, **kwargs)


# Streams and events


def _sleep(observer: Observer, original: Original, cycles: int) -> None:
    issued = time.time()
    original(cycles)
    observer.note("sleep", "sleep", [], issued, [], gpu_trace.current_device())


def _query_event(observer: Observer, original: Original, event: Any) -> bool:
    if finished := original(event):
        handle = event.cuda_event if isinstance(event, torch.cuda.Event) else event.event_id
        observer.signal("event_sync", handle, None, Sync.QUERY)
    return finished


def _query_stream(observer: Observer, original: Original, stream: torch.cuda.Stream) -> bool:
    if (finished := original(stream)) and stream.device.type == "cuda":
        observer.signal("stream_sync", None, observer.lane_of(stream), Sync.QUERY)
    return finished


def _wait_for_event(observer: Observer, original: Original, stream: torch.Stream, event: Any) -> None:
    if isinstance(event, torch.cuda.Event):
        observer.log.ignored_wait()
    with observer.within(Sync.WAIT_EVENT):
        original(stream, event)


def _record_stream(observer: Observer, original: Original, tensor: torch.Tensor, s: torch.Stream) -> None:
    original(tensor, s)
    if modes_are_bypassed():  # as the first FSDP does
        observer.record_stream(tensor, s)


# CUDA graphs


def _graph_call(observer: Observer, original: Original, *args: Any, **kwargs: Any) -> Any:
    thread = observer.thread()
    outer, thread.graph_call = thread.graph_call, current_site()
    try:
        return original(*args, **kwargs)
    finally:
        thread.graph_call = outer


def _signal_graph(observer: Observer, what: What, graph: Any) -> None:
    token, device = observer.graphs.get(graph) or (None, gpu_trace.current_device())
    observer.signal(what, token, observer.current_stream(device), Sync.OPERATOR, "replay")


def _begin_capture(observer: Observer, original: Original, graph: Any, *args: Any, **kwargs: Any) -> None:
    _graph_call(observer, original, graph, *args, **kwargs)
    observer.graphs[graph] = object(), gpu_trace.current_device()
    _signal_graph(observer, "capture_begin", graph)


def _begin_body(observer: Observer, original: Original, graph: Any, *args: Any, **kwargs: Any) -> Any:
    """Of a conditional node, which torch captures from another stream."""
    result = original(graph, *args, **kwargs)
    _signal_graph(observer, "capture_begin", graph)
    return result


def _end_capture(observer: Observer, original: Original, graph: Any) -> None:
    try:
        _graph_call(observer, original, graph)
    finally:
        _signal_graph(observer, "capture_end", graph)


def _replay(observer: Observer, original: Original, graph: Any) -> None:
    _signal_graph(observer, "replay", graph)
    _graph_call(observer, original, graph)


# Reads that skip the dispatcher


def _read(
    observer: Observer, original: Original, tensor: torch.Tensor, *args: Any, name: str, **kwargs: Any
) -> Any:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if not is_plain or observer.thread().within is Sync.OPERATOR or not (tensor.is_cpu or name == "print"):
        return original(tensor, *args, **kwargs)  # copies from a GPU are operators, except while printing
    issued = time.time()
    with observer.within(Sync.OPERATOR):
        result = original(tensor, *args, **kwargs)
    observer.note(name, "copy" if tensor.is_cuda else "compute", [(tensor, False)], issued, [])
    if tensor.is_cuda and tensor.numel():
        lane = observer.current_stream(tensor.get_device())
        observer.signal("stream_sync", None, lane, Sync.OPERATOR, name)
    return result


def _convert(observer: Observer, original: Original, tensor: torch.Tensor) -> Any:
    if (
        modes_are_bypassed() and observer.thread().followed and observer.thread().site is None
    ):  # by `torch.tensor`
        observer.note("item", "compute", [(tensor, False)], time.time(), [])
    return original(tensor)


def _numpy(observer: Observer, original: Original, tensor: torch.Tensor, **kwargs: Any) -> Any:
    array = _read(observer, original, tensor, name="numpy", **kwargs)
    return watched(tensor, array) if _is_pinned(tensor) and isinstance(array.base, torch.Tensor) else array


def _to_dlpack(observer: Observer, original: Original, tensor: torch.Tensor, **kwargs: Any) -> Any:
    if tensor.is_cuda:
        observer.log.unseen(_HANDED_OVER)
    return _export(observer, original, tensor, **kwargs)


def _export(observer: Observer, original: Original, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    if tensor.is_cuda and (caller := program_that_calls()) and can_call_native_code(caller.f_globals):
        observer.log.unseen(_HANDED_OVER)
    if _is_pinned(tensor) and (gap := export(tensor)):
        observer.log.unseen(gap)
    return original(tensor, *args, **kwargs)


def _is_pinned(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.is_pinned()


# Works and futures. Each has tokens, which name the points that its completion follows.


def _join(observer: Observer, handle: Any, kind: Sync) -> None:
    for token in observer.tokens.get(handle, ()):
        observer.signal("join", token, None, kind)


def _host_tokens(observer: Observer, work: Work) -> tuple[OperatorNote, ...]:
    """Waiting for a work blocks the host until a Gloo thread is done with it, but never for NCCL."""
    return tuple(call for call in observer.tokens.get(work, ()) if call.runs_on != "stream")


def _wait_for_work(observer: Observer, original: Original, work: Work, *args: Any, **kwargs: Any) -> bool:
    thread = observer.thread()
    thread.last_signal = None
    with observer.within(Sync.WORK):
        result = original(work, *args, **kwargs)
    if thread.last_signal is None:  # the new NCCL group leaves the wait out if the work happens to be over
        for note in observer.tokens.get(work, ()):
            if note.held is not None:
                stream = observer.current_stream(int(note.op.lane.device.removeprefix("cuda:")))
                observer.signal("wait", note, stream, Sync.WORK)
    if any((*args, *kwargs.values())) or _host_tokens(observer, work):  # the first is a timeout
        _join(observer, work, Sync.WORK)
    return result


def _poll(observer: Observer, original: Original, handle: Any) -> bool:
    if finished := original(handle):
        _join(observer, handle, Sync.QUERY)
    return finished


def _get_future(observer: Observer, original: Original, work: Work) -> Any:
    future = original(work)
    observer.tokens[future] = _host_tokens(observer, work)
    return future


def _value(
    observer: Observer, original: Original, future: Any, *, is_done: Original, complete: Original
) -> Any:
    # `done` is true while the completing thread still has the mutex. A second completion, which can only
    # fail, is the one way to wait for that mutex without the GIL and without touching a stream.
    if is_done(future):
        with suppress(RuntimeError):
            complete(future, None)
    with _inside_a_future:
        return original(future)


def _wait_for_future(observer: Observer, original: Original, future: Any, *, is_done: Original) -> Any:
    while not is_done(future):  # without the lock, which whoever completes the future may need
        time.sleep(1e-4)
    with _inside_a_future, observer.within(Sync.FUTURE_WAIT):
        result = original(future)
    _join(observer, future, Sync.FUTURE_WAIT)
    return result


def _set_result(observer: Observer, original: Original, future: Any, result: Any) -> None:
    observer.signal("post", _tokens_of(observer, future)[0], None, Sync.FUTURE_SET)
    with observer.within(Sync.FUTURE_SET):
        original(future, result)


def _tokens_of(observer: Observer, future: Any) -> tuple[Any, ...]:
    return observer.tokens.setdefault(future, (object(),))


def _collect_all(observer: Observer, original: Original, futures: list[Any]) -> Any:
    combined = original(futures)
    observer.tokens[combined] = tuple(token for future in futures for token in _tokens_of(observer, future))
    return combined


def _attach(observer: Observer, original: Original, future: Any, callback: Callable[[Any], Any]) -> Any:
    attached, finished = object(), object()
    before = (attached, *_tokens_of(observer, future))
    waited_for_in_cpp = in_backward()
    observer.signal("post", attached, None, Sync.FUTURE_THEN)

    def followed(completed: Any) -> Any:
        if not observer.active:
            return callback(completed)
        with observer.following() as thread, observer.within(None):
            for token in before:
                observer.signal("join", token, None, Sync.FUTURE_CALLBACK)
            outer, thread.host_ops = thread.host_ops, thread.host.role is Role.HOST or not waited_for_in_cpp
            try:
                return callback(completed)
            finally:
                thread.host_ops = outer
                observer.signal("post", finished, None, Sync.FUTURE_CALLBACK)

    with observer.within(Sync.FUTURE_CALLBACK):
        child = original(future, followed)
    if child is not None:
        observer.tokens[child] = (finished,)
    return child


def _start_thread(observer: Observer, original: Original, thread: threading.Thread) -> None:
    run = thread.run

    def followed() -> None:
        del thread.run  # which would otherwise keep the thread's arguments alive
        observer.forget_thread()
        try:
            with observer.following():
                run()
        finally:
            observer.forget_thread()

    thread.run = followed  # type: ignore[method-assign]
    original(thread)


def _submit(
    observer: Observer, original: Original, pool: Any, job: Original, /, *args: Any, **kwargs: Any
) -> Any:
    return original(pool, observer.following()(job), *args, **kwargs)  # its threads may be older than the run
