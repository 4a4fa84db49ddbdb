"""What an operator's schema says about its arguments."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload

__all__ = ["OpOverload", "Parameter", "Schema", "composite_kernel", "schema_of"]


class Parameter(NamedTuple):
    name: str
    holds_tensors: bool
    aliased: bool  # shares its memory with another argument or result
    written: bool


class Schema(NamedTuple):
    namespace: str
    name: str
    arguments: list[Parameter]
    results: list[Parameter]


def _parameter(argument: torch._C.Argument) -> Parameter:
    alias = argument.alias_info
    return Parameter(
        argument.name, "Tensor" in str(argument.type), alias is not None, bool(alias and alias.is_write)
    )


def schema_of(func: OpOverload) -> Schema:
    schema = func._schema
    namespace, name = schema.name.split("::")
    return Schema(namespace, name, [*map(_parameter, schema.arguments)], [*map(_parameter, schema.returns)])


@cache
def composite_kernel(func: OpOverload) -> Callable[..., Any] | None:
    """The implementation of `func` in terms of other operators, if that is what really runs."""
    keys = torch._C.DispatchKey
    if func.namespace == "_c10d_functional" and func.has_kernel_for_dispatch_key(
        keys.CompositeExplicitAutograd
    ):
        return partial(func._op_dk, keys.CompositeExplicitAutograd)
    # Such operators reach a dispatch mode whole only under inference mode.
    if torch._C._dispatch_has_kernel(func.name()) and func.has_kernel_for_dispatch_key(
        keys.CompositeImplicitAutograd
    ):
        own = (
            keys.CPU,
            keys.CUDA,
            keys.CompositeExplicitAutograd,
            keys.CompositeExplicitAutogradNonFunctional,
        )
        if not any(func.has_kernel_for_dispatch_key(key) for key in own):
            return partial(func._op_dk, keys.CompositeImplicitAutograd)
    return None
