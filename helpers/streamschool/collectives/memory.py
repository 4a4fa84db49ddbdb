"""The bytes of CPU tensors, for sockets and for copies that are too small to be worth a torch call.

Not `tensor.numpy()`, which forbids resizing the storage ever after: sharded jobs free memory that way.
"""

import ctypes
import sys

import torch

# Indexed by address, so slice it only within a tensor that is checked and alive.
HOST_MEMORY = memoryview((ctypes.c_ubyte * sys.maxsize).from_address(0)).cast("B")


def memory_of(contiguous: torch.Tensor) -> memoryview:
    start = contiguous.data_ptr()
    return HOST_MEMORY[start : start + contiguous.nbytes]
