"""Replaces torch's CUDA allocator with Python functions."""

import ctypes
from collections.abc import Callable
from ctypes import CFUNCTYPE, c_int, c_size_t, c_void_p
from typing import Any

import torch

_callbacks: list[object] = []  # torch holds only their addresses


def _address(signature: type, function: Callable) -> Any:
    _callbacks.append(callback := signature(function))
    return ctypes.cast(callback, c_void_p).value


def replace_cuda_allocator(
    malloc: Callable[[int, int, int], int],  # nbytes, device, stream
    free: Callable[[int, int, int, int], None],  # address, nbytes, device, stream
    record_stream: Callable[[int, int], None],  # address, stream
) -> None:
    """Streams arrive as raw handles. This works only before CUDA is initialised."""
    allocator: Any = torch._C._cuda_customAllocator(
        _address(CFUNCTYPE(c_size_t, c_size_t, c_int, c_size_t), malloc),
        _address(CFUNCTYPE(None, c_size_t, c_size_t, c_int, c_size_t), free),
    )
    allocator.set_record_stream_fn(_address(CFUNCTYPE(None, c_size_t, c_size_t), record_stream))
    torch._C._cuda_changeCurrentAllocator(allocator)
