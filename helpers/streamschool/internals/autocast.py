"""Put Python kernels in the place of CUDA's autocast kernels, which cast only real CUDA tensors."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._ops import OpOverload

_KEY = torch._C.DispatchKey.AutocastCUDA


def cuda_autocast_for_all_tensors() -> AbstractContextManager[Any]:
    """In this thread, `autocast("cuda")` now sends operators to its kernels whatever their tensors are."""
    return torch._C._IncludeDispatchKeyGuard(_KEY)


def without_cuda_autocast() -> AbstractContextManager[Any]:
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY))


@contextmanager
def cuda_autocast_kernels(kernel_for: Callable[[OpOverload], Callable[..., Any]]) -> Iterator[None]:
    names = torch._C._dispatch_get_registrations_for_dispatch_key(_KEY.name)
    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):
            for qualified in names:
                namespace, _, name = qualified.partition("::")
                packet, _, overload = name.partition(".")
                if namespace == "aten":
                    func = getattr(getattr(torch.ops.aten, packet), overload or "default")
                    library.impl(name, kernel_for(func), _KEY.name)
        yield
