"""The hooks through which a run on real CUDA can be watched."""

import ctypes
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.cuda._gpu_trace
import torch.distributed
from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

NativeFuture = torch._C.Future  # what collectives return, and the base of torch.futures.Future
SLEEP = (torch.cuda, "_sleep")
COLLECT_ALL = (torch._C, "_collect_all")


class Mode(TorchDispatchMode):
    """A dispatch mode that can follow other threads, and does not pay for importing the compiler."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __init_subclass__(cls) -> None:
        for function in (cls.__torch_dispatch__, torch._utils.CallbackRegistry.fire_callbacks):
            never = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
            set_code_exec_strategy(function.__code__, never)

    def ignore_compile_internals(self) -> bool:  # type: ignore[override]
        self.on_compiled_code()
        return False

    def on_compiled_code(self) -> None:
        """Called when code under `torch.compile` is about to run eagerly, because of this mode."""

    @contextmanager
    def on_this_thread(self) -> Iterator[None]:
        """Unlike `with mode`, this touches no state that threads share, and never stacks the mode twice."""
        if self in _get_current_dispatch_mode_stack():
            yield
            return
        torch._C._push_on_torch_dispatch_stack(self)
        try:
            yield
        finally:
            torch._C._pop_torch_dispatch_stack(None)


def current_device() -> int:
    return torch._C._cuda_getDevice()


def current_stream(device: int) -> int:
    """The handle that `Stream.cuda_stream` and the callbacks give; 0 for a default stream."""
    return torch._C._cuda_getCurrentRawStream(device)


def is_faking() -> bool:
    """Whether operators only compute shapes, as they do while DTensor plans one."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def modes_are_bypassed() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.Python)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def backend_name(boxed_group: torch.ScriptObject, device: torch.device) -> str:
    return torch.distributed.ProcessGroup.unbox(boxed_group)._get_backend(device).name()


@cache
def _tracing_switch() -> ctypes.c_bool:
    """The flag behind the callbacks. Torch can only turn it on, which slows the process for good."""
    library = ctypes.CDLL(str(next(Path(torch.__file__).with_name("lib").glob("*c10.*"))))
    switch = ctypes.c_bool.in_dll(library, "_ZN3c104impl8GPUTrace9haveStateE")
    activate, was_on = torch._C._activate_gpu_trace, switch.value
    activate()
    switch.value = was_on

    def activate_again() -> None:  # the original works once, and the sanitizer may yet ask
        switch.value = True

    torch._C._activate_gpu_trace = activate_again
    return switch


@contextmanager
def gpu_callbacks(callbacks: Mapping[str, Callable[..., None]]) -> Iterator[None]:
    """Call these, by the names below, whenever torch makes the CUDA call, from C++ and on any thread."""
    hooks = torch.cuda._gpu_trace
    registries: dict[str, Any] = {
        "record": hooks.EventRecordCallbacks,
        "wait": hooks.EventWaitCallbacks,
        "event_sync": hooks.EventSynchronizationCallbacks,
        "stream_sync": hooks.StreamSynchronizationCallbacks,
        "device_sync": hooks.DeviceSynchronizationCallbacks,
        "alloc": hooks.MemoryAllocationCallbacks,
        "free": hooks.MemoryDeallocationCallbacks,
    }
    switch = _tracing_switch()
    with ExitStack() as stack:
        for name, callback in callbacks.items():
            registries[name].add_callback(callback)
            stack.callback(registries[name].callback_list.remove, callback)
        stack.callback(setattr, switch, "value", switch.value)
        switch.value = True
        yield


@contextmanager
def allocator_history() -> Iterator[list[list[dict[str, Any]]]]:
    """When the block ends, the list holds each device's allocator actions, oldest first."""
    history: list[list[dict[str, Any]]] = []
    is_ours = not torch._C._cuda_isHistoryEnabled()
    if is_ours:
        torch.cuda.memory._record_memory_history(context=None, max_entries=sys.maxsize, clear_history=True)
    earlier = [] if is_ours else [len(actions) for actions in torch.cuda.memory._snapshot()["device_traces"]]
    try:
        yield history
    finally:
        history += torch.cuda.memory._snapshot()["device_traces"]
        for actions, count in zip(history, earlier, strict=False):
            del actions[:count]
        if is_ours:
            torch.cuda.memory._record_memory_history(None)


class Kernel(NamedTuple):
    """A kernel or copy. Times are in seconds since the epoch."""

    name: str
    stream: tuple[int, int]  # its device, and the profiler's own number for it
    launched: float
    start: float
    end: float


def quiet_profile(**options: Any) -> torch.autograd.profiler.profile:
    """The profiler behind torch.profiler, without the lines that torch 2.13 prints at each start and stop."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    return torch.autograd.profiler.profile(use_kineto=True, **options)


@contextmanager
def profiled_kernels() -> Iterator[list[Kernel]]:
    """When the block ends, the list holds what ran on the GPUs."""
    kernels: list[Kernel] = []
    profile = quiet_profile(use_cpu=False, use_device="cuda")
    try:
        with profile:
            yield kernels
    finally:
        events: list[Any] = profile.kineto_results.events() if profile.kineto_results else []
        on_gpu = [event for event in events if event.device_type() == torch.autograd.DeviceType.CUDA]
        on_host = [event for event in events if event.device_type() == torch.autograd.DeviceType.CPU]
        calls = {event.correlation_id(): event for event in on_host if event.name().startswith("cu")}
        for event in on_gpu:
            if launch := calls.get(event.correlation_id()):
                times = (ns / 1e9 for ns in (launch.start_ns(), event.start_ns(), event.end_ns()))
                kernels.append(
                    Kernel(event.name(), (event.device_index(), event.device_resource_id()), *times)
                )


def profiler_is_running() -> bool:
    return torch.autograd.profiler._is_profiler_enabled
