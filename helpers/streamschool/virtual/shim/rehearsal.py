"""Learn what an operator will return without waiting for its inputs: run it once on stand-ins."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from streamschool.virtual.errors import NotModelledError
from streamschool.virtual.memory.buffers import Layout, layout_of, span


@dataclass(frozen=True, slots=True)
class New:
    """A result that is a new tensor."""

    layout: Layout
    nbytes: int


@dataclass(frozen=True, slots=True)
class Given:
    """A result that is one of the call's virtual tensors."""

    position: int


@dataclass(frozen=True, slots=True)
class Outcome:
    result: Any  # with `New` and `Given` in the place of tensors
    resized: tuple[tuple[int, Layout], ...]  # the `out=` tensors that get another shape
    work: tuple[int, int, bool]  # the arguments of `Costs.kernel`


def replace(value: Any, function: Callable[[Any], Any]) -> Any:
    """Apply `function` to the leaves of nested lists and tuples."""
    if type(value) in (list, tuple):
        return type(value)([replace(item, function) for item in value])
    return function(value)


def outcome_of(name: str, result: Any, before: Sequence[Layout], given: Sequence[torch.Tensor]) -> Outcome:
    """Describe a call on the plain tensors `given`, whose layouts were `before`."""
    layouts = [*map(layout_of, given)]
    resized = tuple((at, layouts[at]) for at, layout in enumerate(before) if layout[1] != layouts[at][1])

    def describe(item: Any) -> Any:
        if not isinstance(item, torch.Tensor):
            return item
        for position, tensor in enumerate(given):
            if tensor is item:
                return Given(position)
        if item.layout != torch.strided or item.is_quantized or item.is_nested:
            raise NotModelledError(f"sparse, quantized or nested tensors (from {name})")
        layouts.append(layout_of(item))
        return New(layouts[-1], span(layouts[-1]))

    described = replace(result, describe)
    nbytes = sum(math.prod(shape) * dtype.itemsize for dtype, shape, _ in layouts)
    flops = _flops(name, [shape for _, shape, _ in layouts])
    return Outcome(described, resized, (nbytes, flops, flops > 0 and layouts[0][0].itemsize == 2))


def _flops(name: str, shapes: Sequence[Sequence[int]]) -> int:
    """Roughly, for the operators that arithmetic limits. The inputs' shapes come before the results'."""
    if name in ("mm", "bmm", "addmm", "baddbmm"):
        return 2 * math.prod(shapes[-1]) * shapes[name in ("addmm", "baddbmm")][-1]
    if name == "convolution":
        return 2 * math.prod(shapes[-1]) * math.prod(shapes[1][1:])
    if name == "convolution_backward":
        return 4 * math.prod(shapes[0]) * math.prod(shapes[2][1:])
    return 0


def rehearse(name: str, call: Callable[[list[torch.Tensor]], Any], layouts: Sequence[Layout]) -> Outcome:
    """Errors of shape and type are raised here, at the launch, as on CUDA."""
    state = torch.get_rng_state()
    try:
        # Zeros are good indices but bad divisors. As pivots, they make LAPACK write out of bounds.
        for value in (1,) if "ldl_solve" in name else (0, 1):
            given = [_stand_in(layout, value) for layout in layouts]
            try:
                result = call(given)
                break
            except (RuntimeError, ValueError, IndexError):
                if value:
                    raise
    except NotImplementedError as error:
        what = f"{name} on these inputs, for which torch has no CPU kernel"
        raise NotModelledError(what) from error.with_traceback(None)
    finally:
        torch.set_rng_state(state)
    return outcome_of(name, result, layouts, given)


def _stand_in(layout: Layout, value: int) -> torch.Tensor:
    dtype, shape, strides = layout
    flat = torch.empty(span(layout) // dtype.itemsize, dtype=dtype)
    return flat.fill_(value).as_strided(shape, strides)
