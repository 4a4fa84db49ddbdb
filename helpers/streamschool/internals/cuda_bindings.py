"""Patches that put a runtime in the place of the C++ bindings of `torch.cuda` and `torch.accelerator`.

Replacing these, and not the public functions above them, also serves names that were imported earlier. Most
do not exist in a CPU-only build.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch

Patch = tuple[Any, str, Any]

LAZY_PACKAGES = ("torch._dynamo", "torch._inductor")  # their import looks at the bindings

# For each function of the runtime, the bindings that it stands for.
_BINDINGS = {
    "device_count": ["_cuda_getDeviceCount"],
    "current_device": ["_cuda_getDevice", "_accelerator_getDeviceIndex"],
    "exchange_device": [
        "_cuda_setDevice",
        "_accelerator_setDeviceIndex",
        "_accelerator_exchangeDevice",
        "_accelerator_maybeExchangeDevice",
    ],
    "can_access_peer": ["_cuda_canDeviceAccessPeer"],
    "current_stream_ids": ["_cuda_getCurrentStream"],
    "default_stream_ids": ["_cuda_getDefaultStream"],
    "set_stream_by_ids": ["_cuda_setStream"],
    "current_stream": ["_accelerator_getStream"],
    "set_stream": ["_accelerator_setStream"],
    "synchronize": ["_cuda_synchronize", "_accelerator_synchronizeDevice"],
    "sleep": ["_cuda_sleep"],
    "accelerator": ["_accelerator_getAccelerator", "_get_accelerator"],
    "set_sync_debug_mode": ["_cuda_set_sync_debug_mode"],
    "get_sync_debug_mode": ["_cuda_get_sync_debug_mode"],
}
_MEMORY_BINDINGS = {
    "empty_cache": ["_cuda_emptyCache", "_accelerator_emptyCache"],
    "memory_stats_as_nested_dict": ["_cuda_memoryStats", "_accelerator_getDeviceStats"],
    "reset_peak_memory_stats": ["_cuda_resetPeakMemoryStats", "_accelerator_resetPeakStats"],
    "reset_accumulated_memory_stats": [
        "_cuda_resetAccumulatedMemoryStats",
        "_accelerator_resetAccumulatedStats",
    ],
    "set_per_process_memory_fraction": ["_cuda_setMemoryFraction"],
    "get_per_process_memory_fraction": ["_cuda_getMemoryFraction"],
    "get_allocator_backend": ["_cuda_getAllocatorBackend"],
    "mem_get_info": ["_accelerator_getMemoryInfo"],
}
_NO_OPS = [
    "_cuda_ipc_collect",
    "_cuda_clearCublasWorkspaces",
    "_host_emptyCache",
    "_accelerator_emptyHostCache",
]


class _Nvtx:
    def __getattr__(self, name: str) -> Callable[..., int]:
        return lambda *args: 0


def runtime_patches(runtime: Any, memory: Mapping[str, Callable[..., Any]]) -> Iterator[Patch]:
    for name, bindings in _BINDINGS.items():
        yield from ((torch._C, binding, getattr(runtime, name)) for binding in bindings)
    for name, function in memory.items():
        bindings = _MEMORY_BINDINGS.get(name, [])
        yield from ((torch._C, binding, function) for binding in bindings)
        if not any(binding.startswith("_cuda") for binding in bindings):
            yield from (
                (owner, name, function) for owner in (torch.cuda, torch.cuda.memory) if hasattr(owner, name)
            )
    yield from ((torch._C, binding, lambda: None) for binding in _NO_OPS)
    yield torch._C, "_cuda_getArchFlags", lambda: None
    yield torch._C, "_accelerator_isAllocatorInitialized", lambda: True
    yield torch.cuda, "_initialized", True
    yield torch.cuda, "_is_in_bad_fork", lambda: False
    yield torch.cuda, "_exchange_device", runtime.exchange_device
    yield torch.cuda, "_maybe_exchange_device", runtime.exchange_device
    yield torch.cuda, "_get_device_properties", runtime.properties
    yield torch.cuda.graphs, "_cuda_isCurrentStreamCapturing", lambda: False
    yield torch.cuda.nvtx, "_nvtx", _Nvtx()


def device_count_patch(count: int) -> Patch:
    return torch.cuda, "_cached_device_count", count


def private_refusals(refuse: Callable[[str], Callable[..., Any]]) -> Iterator[Patch]:
    """Entry points without a public name to replace."""
    yield torch.cuda, "_compile_kernel", refuse("custom kernels (torch.cuda._compile_kernel)")
    yield torch._C, "_cuda_jiterator_compile_and_launch_kernel", refuse("custom kernels (jiterator)")
    for binding in ("_scatter", "_gather", "_broadcast", "_broadcast_coalesced"):
        yield torch._C, binding, refuse("nn.DataParallel and torch.cuda.comm")
    if frames := sys.modules.get("torch._dynamo.eval_frame"):  # functions that were compiled before
        choose, compiled = frames._callback_from_stance, refuse("torch.compile")
        yield frames, "_callback_from_stance", lambda callback: compiled() if callback else choose(callback)


@contextmanager
def no_script_fusion() -> Iterator[None]:
    """A fused TorchScript kernel would read memory without the dispatcher."""
    previous = torch._C._jit_can_fuse_on_cpu()
    torch._C._jit_override_can_fuse_on_cpu(False)
    try:
        yield
    finally:
        torch._C._jit_override_can_fuse_on_cpu(previous)
