"""CPU tensors whose device has an index, such as `cpu:64`.

torch's factories drop that index, but everything else treats it as another device: `.to()` copies,
autograd moves gradients, and `zeros(x.options())` in C++ asks for it again. Virtual GPUs hide behind it.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

WRITE_FILE = torch.UntypedStorage._write_file.__name__
READ_FILE = torch.UntypedStorage._set_from_file.__name__


class _Seed(torch.Tensor):
    @classmethod
    def __torch_dispatch__(cls, *args: Any, **kwargs: Any) -> Any:
        return NotImplemented


@cache
def _template(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    with (
        torch.inference_mode(False),
        torch._C._DisableTorchDispatch(),
        torch._C._AutoDispatchBelowADInplaceOrView(),
    ):
        return torch.Tensor._make_wrapper_subclass(_Seed, (0,), dtype=dtype, device=device).as_strided(
            (0,), (1,)
        )


def storage_at(pointer: int, device: torch.device, nbytes: int) -> torch.UntypedStorage:
    """A storage over memory that it does not own."""
    return torch._C._construct_storage_from_data_pointer(pointer, device, nbytes)


def tensor_on(
    storage: torch.UntypedStorage,
    device: torch.device,
    dtype: torch.dtype,
    shape: Sequence[int],
    strides: Sequence[int],
) -> torch.Tensor:
    """A new tensor over `storage`, which is on `device`. Call it inside `plain_torch`."""
    return _template(device, dtype).detach().set_(storage, 0, shape, strides)


def with_flags_of(tensor: torch.Tensor, alias: torch.Tensor) -> torch.Tensor:
    """`alias`, lazily conjugated or negated as `tensor` is."""
    alias = alias.detach()
    torch._C._set_conj(alias, tensor.is_conj())
    torch._C._set_neg(alias, tensor.is_neg())
    return alias
