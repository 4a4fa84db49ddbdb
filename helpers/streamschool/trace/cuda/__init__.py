"""The recorder for real CUDA."""

import os
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from streamschool.internals import tracing
from streamschool.trace.cuda.history import Action, entries_by_address, memory_samples
from streamschool.trace.cuda.observer import Observer
from streamschool.trace.cuda.times import add_times
from streamschool.trace.cuda.translate import translate
from streamschool.trace.cuda.wrappers import wrapped
from streamschool.trace.log import Log
from streamschool.trace.model import Memory

_running: list[Observer] = []


def _stop_in_child() -> None:  # such as a DataLoader's worker
    for observer in _running:
        observer.stop()


os.register_at_fork(after_in_child=_stop_in_child)


@contextmanager
def recording_cuda(log: Log, *, times: bool) -> Iterator[None]:
    """Fill `log` with what the block does. Work that was queued before it is finished first."""
    if _running:
        raise RuntimeError("record and check cannot be nested on real CUDA; analyse the outer trace instead")
    if times and tracing.profiler_is_running():
        raise RuntimeError("record takes device times from torch.profiler, which is already running")
    torch.cuda.init()
    is_native = torch.cuda.get_allocator_backend() == "native"
    if not is_native:
        log.unseen("allocations and frees, because the allocator is not PyTorch's own")
    devices = range(torch.cuda.device_count() if is_native else 0)
    for device in filter(torch.cuda.memory_reserved, devices):  # the others should not be given a context
        torch.cuda.synchronize(device)
    observer = Observer(log)
    history: list[list[Action]] = []
    before: list[Memory] = []
    kernels: list[tracing.Kernel] = []
    _running.append(observer)
    try:
        with ExitStack() as stack:
            if times:
                kernels = stack.enter_context(tracing.profiled_kernels())
            if is_native:
                history = stack.enter_context(tracing.allocator_history())
            before = [_memory_now(device) for device in devices] if times else []
            stack.enter_context(tracing.gpu_callbacks(observer.callbacks()))
            stack.enter_context(wrapped(observer))
            stack.enter_context(observer.following())
            observer.origin = time.time()
            yield
    finally:
        _running.pop().stop()
        launches = translate(observer.notes, entries_by_address(history, observer.stream), log)
        if times:
            add_times(log.trace.steps, launches, kernels, observer.origin)
            for first, actions in zip(before, history, strict=False):
                log.trace.memory += memory_samples(first, actions, observer.origin) if actions else []


def _memory_now(device: int) -> Memory:
    stats = torch.cuda.memory_stats(device)
    allocated, active, reserved = (
        stats[f"{name}_bytes.all.current"] for name in ("allocated", "active", "reserved")
    )
    return Memory(0.0, f"cuda:{device}", allocated, active - allocated, reserved)
