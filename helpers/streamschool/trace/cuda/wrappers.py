"""Watch the calls that neither the dispatcher nor the CUDA callbacks report."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any
from unittest.mock import patch

import torch
from torch.distributed import Work

from streamschool.internals import tracing
from streamschool.trace.cuda.observer import Observer
from streamschool.trace.cuda.signals import Call
from streamschool.trace.log import HOST

Original = Callable[..., Any]

# A future's `wait` holds its mutex while the CUDA callbacks need the GIL, and `value` holds the GIL while it
# needs that mutex. Two threads would deadlock, so they take turns.
_inside_a_future = threading.RLock()


@contextmanager
def wrapped(observer: Observer) -> Iterator[None]:
    """Each wrapper below is called with the observer, the original and the original's arguments."""
    future = tracing.NativeFuture
    wrappers: list[tuple[Any, str, Callable[..., Any]]] = [
        (*tracing.SLEEP, _sleep),
        (torch.cuda.Event, "query", _query_event),
        (torch.cuda.Stream, "query", _query_stream),
        (torch.Tensor, "tolist", partial(_read, name="tolist")),
        (torch.Tensor, "__repr__", partial(_read, name="print")),
        (torch.Tensor, "__reduce_ex__", partial(_read, name="save")),
        (torch.Tensor, "numpy", _numpy),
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
        (*tracing.COLLECT_ALL, _collect_all),
        (threading.Thread, "start", _start_thread),
        (torch.cuda.CUDAGraph, "replay", partial(_unseen, what="the kernels of a CUDA graph")),
    ]
    if triton := sys.modules.get("triton.runtime.jit"):
        wrappers.append(
            (triton.JITFunction, "run", partial(_unseen, what="what Triton kernels read and write"))
        )
    with ExitStack() as stack:
        for owner, name, wrapper in wrappers:
            stack.enter_context(patch.object(owner, name, _bind(wrapper, observer, getattr(owner, name))))
        stack.enter_context(patch.object(torch.UntypedStorage, "__del__", _free_now, create=True))
        yield


def _free_now(storage: torch.UntypedStorage) -> None:
    """Free a dying storage's memory from its finaliser, for which Python sets a pending exception aside.

    Torch's callback for a free swallows any exception that is on its way up, and that is when temporaries
    die. The observer asks for the storage of each tensor that it meets, so that all have a finaliser.
    """
    if storage.device.type == "cuda" and storage.resizable():
        storage.resize_(0)


def _bind(wrapper: Callable[..., Any], observer: Observer, original: Original) -> Original:
    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(observer, original, *args, **kwargs) if observer.active else original(*args, **kwargs)

    return method


@contextmanager
def _within(observer: Observer, via: str | None) -> Iterator[None]:
    thread = observer.thread()
    outer, thread.via = thread.via, via
    try:
        yield
    finally:
        thread.via = outer


def _unseen(observer: Observer, original: Original, *args: Any, what: str, **kwargs: Any) -> Any:
    observer.log.unseen(what)
    return original(*args, **kwargs)


# Streams and events


def _sleep(observer: Observer, original: Original, cycles: int) -> None:
    issued = time.time()
    original(cycles)
    observer.note("sleep", "sleep", [], issued, [], tracing.current_device())


def _query_event(observer: Observer, original: Original, event: torch.cuda.Event) -> bool:
    if finished := original(event):
        observer.signal("event_sync", event.cuda_event, None, "query")
    return finished


def _query_stream(observer: Observer, original: Original, stream: torch.cuda.Stream) -> bool:
    if finished := original(stream):
        observer.signal(
            "stream_sync", None, observer.stream(stream.device_index, stream.cuda_stream), "query"
        )
    return finished


def _record_stream(observer: Observer, original: Original, tensor: torch.Tensor, s: torch.Stream) -> None:
    original(tensor, s)
    if tracing.modes_are_bypassed():  # as the first FSDP does
        observer.record_stream(tensor, s)


# Reads that skip the dispatcher


def _read(
    observer: Observer, original: Original, tensor: torch.Tensor, *args: Any, name: str, **kwargs: Any
) -> Any:
    is_plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    if not is_plain or observer.thread().via == "print" or not (tensor.is_cpu or name == "print"):
        return original(tensor, *args, **kwargs)  # copies from a GPU are operators, except while printing
    issued = time.time()
    with _within(observer, name):
        result = original(tensor, *args, **kwargs)
    observer.note(name, "copy" if tensor.is_cuda else "compute", [(tensor, False)], issued, [])
    if tensor.is_cuda and tensor.numel():
        observer.signal("stream_sync", None, observer.current_stream(tensor.get_device()), name)
    return result


def _numpy(observer: Observer, original: Original, tensor: torch.Tensor, **kwargs: Any) -> Any:
    if tensor.is_cpu and tensor.is_pinned():
        observer.log.unseen("later reads and writes of pinned memory through a NumPy array")
    return _read(observer, original, tensor, name="numpy", **kwargs)


# Works and futures. Each has tokens, which name the points that its completion follows.


def _join(observer: Observer, handle: Any, via: str) -> None:
    for token in observer.tokens.get(handle, ()):
        observer.signal("join", token, None, via)


def _host_tokens(observer: Observer, work: Work) -> tuple[Call, ...]:
    """Waiting for a work blocks the host until a Gloo thread is done with it, but never for NCCL."""
    return tuple(call for call in observer.tokens.get(work, ()) if call.runs_on != "stream")


def _wait_for_work(observer: Observer, original: Original, work: Work, *args: Any, **kwargs: Any) -> bool:
    with _within(observer, "work.wait"):
        result = original(work, *args, **kwargs)
    has_timeout = any((*args, *kwargs.values()))
    if has_timeout or _host_tokens(observer, work):
        _join(observer, work, "work.wait")
    return result


def _poll(observer: Observer, original: Original, handle: Any) -> bool:
    if finished := original(handle):
        _join(observer, handle, "query")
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
    with _inside_a_future, _within(observer, "future.wait"):
        result = original(future)
    _join(observer, future, "future.wait")
    return result


def _set_result(observer: Observer, original: Original, future: Any, result: Any) -> None:
    observer.signal("post", _tokens_of(observer, future)[0], None, "future.set_result")
    with _within(observer, "future.set_result"):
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
    waited_for_in_cpp = tracing.in_backward()
    observer.signal("post", attached, None, "future.then")

    def followed(completed: Any) -> Any:
        if not observer.active:
            return callback(completed)
        with observer.following() as thread, _within(observer, None):
            for token in before:
                observer.signal("join", token, None, "future.callback")
            outer, thread.host_ops = thread.host_ops, thread.host is HOST or not waited_for_in_cpp
            try:
                return callback(completed)
            finally:
                thread.host_ops = outer
                observer.signal("post", finished, None, "future.callback")

    with _within(observer, "future.callback"):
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
