"""Intercept torch's calls, and step outside the interception."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
import torch.utils._device
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

_KEY = torch._C.DispatchKey
_INTERCEPTING = (
    "Autocast",
    "AutogradFunctionality",
    "AutogradOther",
    "ADInplaceOrView",
    "Python",
    "FuncTorchDyn",
)
_INCLUDED = torch._C.DispatchKeySet(_KEY.BackendSelect)
_EXCLUDED = reduce(
    or_,
    (
        torch._C.DispatchKeySet(key)
        for name, key in _KEY.__members__.items()
        if name.startswith(_INTERCEPTING)
    ),
)

parse_to = torch._C._nn._parse_to


class DispatchMode(TorchDispatchMode):
    """A dispatch mode that does not import the compiler."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False


def has_own_dispatch(tensor_type: type[torch.Tensor]) -> bool:
    return tensor_type.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def is_composite(func: OpOverload) -> bool:
    """Whether `func` is only a recipe of other operators."""
    has_kernel = partial(torch._C._dispatch_has_kernel_for_dispatch_key, func.name())
    return (
        torch._C._dispatch_has_kernel(func.name())
        and has_kernel(_KEY.CompositeImplicitAutograd)
        and not has_kernel(_KEY.CPU)
    )


def call_composite(func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    return func._op_dk(_KEY.CompositeImplicitAutograd, *args, **kwargs)


def generator_id(generator: torch.Generator) -> int:
    return generator._cdata  # type: ignore[attr-defined]


def no_function_modes() -> AbstractContextManager[Any]:
    return torch._C.DisableTorchFunction()


class plain_torch:
    """Inside, operators go straight to their kernels: no modes, autograd or autocast."""

    __slots__ = ("_functions", "_keys")

    def __enter__(self) -> None:
        self._functions = torch._C.DisableTorchFunction()
        self._functions.__enter__()
        self._keys = torch._C._ForceDispatchKeyGuard(_INCLUDED, _EXCLUDED)
        self._keys.__enter__()

    def __exit__(self, *error: Any) -> None:
        self._keys.__exit__(*error)
        self._functions.__exit__(*error)


def default_device() -> torch.device | None:
    return torch.utils._device.CURRENT_DEVICE


def default_device_for(func: Any) -> torch.device | None:
    """The device that `set_default_device` or `with torch.device(...)` gives to this function's result."""
    device = torch.utils._device.CURRENT_DEVICE
    return device if device is not None and func in torch.utils._device._device_constructors() else None


def has_function_mode(mode_type: type) -> bool:
    return any(isinstance(mode, mode_type) for mode in torch.overrides._get_current_function_mode_stack())


def describe_tensor(tensor: torch.Tensor, values: torch.Tensor) -> str:
    """The `repr` of `tensor`, with the numbers of `values`."""
    indent = (
        len("tensor(")
        if type(tensor) in (torch.Tensor, torch.nn.Parameter)
        else len(type(tensor).__name__) + 1
    )
    with plain_torch():
        contents = torch._tensor_str._tensor_str(values, indent)
    return torch._tensor_str._str_intern(tensor, tensor_contents=contents)
