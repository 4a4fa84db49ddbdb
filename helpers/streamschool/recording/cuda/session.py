"""Begin and end a recording on real CUDA."""

import gc
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import torch

from streamschool.evidence.profile import ProfilerEvent, activities
from streamschool.internals import gpu_trace
from streamschool.internals.modes import plain_torch
from streamschool.internals.patches import patched
from streamschool.internals.profiler import profiled
from streamschool.recording.cuda.blocks import SAME_CALL_US, entries_by_address
from streamschool.recording.cuda.extensions import cuda_extensions
from streamschool.recording.cuda.observer import Observer
from streamschool.recording.cuda.times import add_times
from streamschool.recording.cuda.translate import translate
from streamschool.recording.cuda.wrappers import wrappers
from streamschool.trace.gc_pause import gc_paused
from streamschool.trace.history import GRAIN, Action, replay, with_delays
from streamschool.trace.log import Log
from streamschool.trace.steps import Memory

_running: list[Observer] = []


def _stop_in_child() -> None:  # such as a DataLoader's worker
    for observer in _running:
        observer.stop()


os.register_at_fork(after_in_child=_stop_in_child)


@contextmanager
def tracing_cuda(log: Log, *, times: bool) -> Iterator[Observer]:
    """Fill `log` with what the block does. Work that was queued before it is finished first."""
    if _running:
        raise RuntimeError("record and check cannot be nested on real CUDA; analyse the outer trace instead")
    torch.cuda.init()
    if times:
        gc.collect()  # now, or it could stop the host for 100 ms in the middle of the timeline
    is_native = torch.cuda.get_allocator_backend() == "native"
    if not is_native:
        log.unseen("allocations and frees, because the allocator is not PyTorch's own")
    devices = range(torch.cuda.device_count() if is_native else 0)
    for device in filter(torch.cuda.memory_reserved, devices):  # the others should not be given a context
        torch.cuda.synchronize(device)
    observer = Observer(log)
    history: list[list[Action]] = []
    read_history: Callable[[], list[list[Action]]] = list
    before: list[Memory] = []
    events: list[ProfilerEvent] = []

    @gc_paused()
    def write_steps() -> None:
        observer.stop()
        for name in cuda_extensions():
            log.unseen(f"any kernels and waits of the extension {name}, which can bypass PyTorch's operators")
        with suppress(RuntimeError), plain_torch():  # after a kernel's fault, every CUDA call raises
            observer.indices.land()
        timed = list(map(with_delays, history))
        launches = translate(observer.notes.unpacked(), entries_by_address(timed, observer.stream), log)
        history.clear()
        observer.notes.clear()
        if times:
            add_times(log.trace.steps, launches, activities(events, observer.origin))
            for first, actions in zip(before, timed, strict=False):
                samples = replay(first, actions, observer.origin * 1e6, SAME_CALL_US, GRAIN)
                log.trace.memory += [first, *samples] if actions else []

    def keep_history() -> None:
        ending.enter_context(gc_paused())  # until the history has been dropped again
        history.extend(read_history())

    def complete() -> None:
        keep_history()
        write_steps()

    log.complete, ending = complete, ExitStack()
    _running.append(observer)
    try:
        with ExitStack() as stack:
            if times:
                events = stack.enter_context(profiled(cpu=False, cuda=True))
            if is_native:
                read_history = stack.enter_context(gpu_trace.allocator_history())
                stack.callback(keep_history)
            stats = map(torch.cuda.memory_stats_as_nested_dict, devices if times else ())
            before = [Memory.of(0.0, f"cuda:{device}", counts) for device, counts in enumerate(stats)]
            stack.enter_context(gpu_trace.gpu_callbacks(observer.callbacks()))
            stack.enter_context(patched(wrappers(observer)))
            stack.enter_context(observer.following())
            observer.origin = time.time()
            yield observer
    finally:
        _running.pop()
        with ending:
            write_steps()
