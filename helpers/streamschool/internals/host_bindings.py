"""Patches for the parts of `torch.cuda` that the host carries out: `comm`, `cudart` and the profiler."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.cuda.nccl
import torch.nn.parallel._functions

from streamschool.internals.cuda_bindings import cuda_only
from streamschool.internals.patches import Patch, wrapping

ENTER_LABEL, EXIT_LABEL = "profiler::_record_function_enter_new", "profiler::_record_function_exit"


def comm_patches(functions: Mapping[str, Callable[..., Any]]) -> Iterator[Patch]:
    """The functions are named for the bindings below `torch.cuda.comm`."""
    yield from (cuda_only(torch._C, f"_{name}", function) for name, function in functions.items())
    yield torch.cuda.nccl, "is_available", lambda tensors: False  # so that sums are made of copies
    yield torch.nn.parallel._functions, "_streams", None  # which it keeps for good


def cudart_patch(cudart: object) -> Patch:
    return torch.cuda, "_cudart", cudart


def profiler_patches(
    on_use: Callable[[], None],
    on_start: Callable[[bool, bool], Callable[[str], None]],
    on_stop: Callable[[], None],
) -> Iterator[Patch]:
    """torch's profiler sees the host alone. It still synchronises the GPU when it stops.

    `on_start` is told whether the GPU and stacks are wanted, and returns what will export the trace.
    """

    def init(real: Callable[..., None], profile: Any, /, *args: Any, **kwargs: Any) -> None:
        real(profile, *args, **kwargs | {"use_cpu": True})
        if profile.enabled:
            profile.kineto_activities = {torch.profiler.ProfilerActivity.CPU}
            profile.profiler_kind = torch.autograd.ProfilerState.KINETO
            profile.wants_stack, profile.with_stack = profile.with_stack, False  # they would be our own
            on_use()

    def start(real: Callable[..., None], profile: Any) -> None:
        real(profile)
        export = on_start(profile.use_device == "cuda", getattr(profile, "wants_stack", False))
        profile.export_chrome_trace = lambda path, *options, **more: export(path)

    def stop(real: Callable[..., Any], profile: Any, *error: object) -> Any:
        try:
            return real(profile, *error)
        finally:
            if profile.enabled:
                on_stop()

    for name, wrapper in ("__init__", init), ("_start_trace", start), ("__exit__", stop):
        yield wrapping(torch.autograd.profiler.profile, name, wrapper)  # type: ignore[arg-type]
    activity = torch.profiler.ProfilerActivity
    yield torch.autograd, "_supported_activities", lambda: {activity.CPU, activity.CUDA}  # the default ones
