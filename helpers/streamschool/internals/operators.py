"""What an operator's schema says about its arguments."""

from typing import NamedTuple

import torch
from torch._ops import OpOverload

__all__ = ["OpOverload", "Parameter", "Schema", "schema_of"]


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
