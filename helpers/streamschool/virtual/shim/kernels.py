"""Launch an ordinary operator on a virtual GPU: allocate its results now, and compute them later."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch

from streamschool.internals.autograd_engine import in_backward
from streamschool.internals.custom_ops import has_cpu_kernel
from streamschool.internals.modes import direct, per_operator
from streamschool.internals.operators import Operator, OpOverload, Touch, describe
from streamschool.trace.steps import BLOCKING
from streamschool.virtual.errors import NotModelledError
from streamschool.virtual.machine.machine import Machine
from streamschool.virtual.machine.schedule import device_work
from streamschool.virtual.memory.buffers import Layout, buffer_of, check_overlap, span
from streamschool.virtual.shim.generators import draw_seed, seeded
from streamschool.virtual.shim.graphs import capture_operator
from streamschool.virtual.shim.notes import note_remark
from streamschool.virtual.shim.rehearsal import Given, New, Outcome, outcome_of, rehearse, replace

T = TypeVar("T")
Arguments = Sequence[Any]
Keywords = dict[str, Any]
_CPU = torch.device("cpu")
_Generator = torch.Generator  # not the slow stand-in that a block puts there
_NUMBERS = frozenset({int, float, complex})
_KEPT_CALLS = 4096
_ANY_NUMBERS = re.compile(r"_foreach_\w+|_fused_(adamw?|sgd|adagrad)_|fill_|scalar_tensor")
_NEEDS_VALUES = re.compile(
    r"_pack_padded_sequence|_linalg_check_errors|_?unique\w*|histogram|_?linalg_eig(vals)?|cholesky"
    r"|_?segment_reduce(_backward)?|_linalg_(svd|eigh)|linalg_(pinv|matrix_exp)|masked_scatter_backward"
)
TAKES_CPU_TENSORS = frozenset({"_pack_padded_sequence"})

_learnt: dict[Hashable, Any] = {}


@dataclass(frozen=True, slots=True)
class Traits:
    """What is the same for every launch of an operator."""

    func: OpOverload
    call: Callable[..., Any]
    operator: Operator
    is_custom: bool
    is_random: bool
    is_pointwise: bool
    any_numbers: bool  # the values of its numbers never change its results' shapes
    needs_values: bool  # the host must wait for it, because its results' shapes depend on data


@per_operator
def traits_of(func: OpOverload) -> Traits:
    operator, tags = describe(func), set(func.tags)
    return Traits(
        func,
        direct(func),
        operator,
        is_custom=func.namespace not in ("aten", "prims"),
        is_random=torch.Tag.nondeterministic_seeded in tags,
        is_pointwise=torch.Tag.pointwise in tags,
        any_numbers=torch.Tag.pointwise in tags or bool(_ANY_NUMBERS.fullmatch(operator.name)),
        needs_values=bool(_NEEDS_VALUES.fullmatch(operator.name))
        or bool(tags & {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}),
    )


class Lowered:
    """One call's arguments, with `raw` tensors in the place of virtual ones."""

    __slots__ = ("aliases", "args", "given", "kernel", "key", "kwargs", "layouts")

    def __init__(self, kernel: Traits, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.kernel = kernel
        self.given: list[torch.Tensor] = []  # the virtual tensors
        self.aliases: list[torch.Tensor] = []
        self.layouts: list[Layout] = []
        self.key: list[Any] = [id(kernel), torch.get_default_dtype(), *kwargs]
        self.args = self._lower(args)
        self.kwargs = dict(zip(kwargs, self._lower(kwargs.values()), strict=True)) if kwargs else kwargs

    def _lower(self, values: Iterable[Any]) -> list[Any]:
        lowered, key = [], self.key
        for value in values:
            kind = type(value)
            if kind in _NUMBERS:
                key.append(kind if self.kernel.any_numbers else (kind, value))
            elif kind is list or kind is tuple:
                key.append(len(value))
                value = self._lower(value)
            elif isinstance(value, torch.Tensor):
                layout = (value.dtype, value.shape, value.stride())
                if buffer := buffer_of(value):
                    key.append(layout)
                    self.given.append(value)
                    self.layouts.append(layout)
                    self.aliases.append(value := buffer.alias_of(value, layout))
                else:
                    key.append((layout, _CPU))
                    value = value.clone()  # a kernel gets a CPU scalar by value
            elif kind is torch.device:
                value = _CPU
            elif value is not None and isinstance(value, _Generator):
                value = None
            else:
                key.append((kind, value))
            lowered.append(value)
        return lowered

    def known(self) -> Any:
        """What was learnt from an earlier call with the same layouts and options, if anything."""
        return _learnt.get(tuple(self.key))

    def learn(self, fact: T) -> T:
        if len(_learnt) >= _KEPT_CALLS:
            _learnt.clear()
        _learnt[tuple(self.key)] = fact
        return fact

    def on(self, tensors: Sequence[torch.Tensor]) -> Any:
        """Run it with other plain tensors in the place of the virtual ones."""
        remaining, aliases = iter(tensors), set(map(id, self.aliases))

        def swap(value: Any) -> Any:
            return next(remaining) if id(value) in aliases else value

        args = replace(self.args, swap)
        return self.kernel.func(*args, **{name: replace(value, swap) for name, value in self.kwargs.items()})


def launch(
    machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords, device: int, needs_values: bool
) -> Any:
    """Call it inside `plain_torch`."""
    operator = kernel.operator
    if machine.context.follow_backward:
        machine.context.follow_backward(launches=True)
    call = Lowered(kernel, args, kwargs)
    if machine.costs.autograd_time and _involves_autograd(call):
        machine.spend(machine.costs.autograd_time)
    captured = machine.captures and machine.current_stream(device) in machine.captures
    seed = draw_seed(device, args, kwargs) if kernel.is_random and not captured else None
    if kernel.is_custom and captured:
        raise NotModelledError("a custom operator's CPU kernel in a CUDA graph")
    if kernel.is_custom:
        return _launch_custom(machine, call, args, kwargs, device)
    if needs_values:
        return _launch_and_wait(machine, call, args, kwargs, device, seed)
    outcome: Outcome = call.known() or call.learn(rehearse(operator.name, call.on, call.layouts))
    if outcome.resized:
        for position, layout in outcome.resized:
            reshape(machine, call.given[position], layout)
        call = Lowered(kernel, args, kwargs)
    result = _allocate(machine, device, outcome.result, call.given)
    if kernel.is_pointwise and type(outcome.result) is Given:
        for tensor in call.given:
            if tensor is not result:
                check_overlap(result, tensor)
    targets = _targets(outcome.result, result) if operator.results else None
    run = device_work(outcome.work[0], _compute, targets, kernel.call, call.args, call.kwargs)
    duration = machine.costs.kernel(*outcome.work)
    if captured:
        capture_operator(device, operator, (args, kwargs, result), duration, run, kernel.is_random)
        return result
    if seed is not None:
        run = device_work(outcome.work[0], seeded, seed, run)
    touched = _on_device(operator.touched(args, kwargs, result)) if machine.tracer else ()
    stream = machine.current_stream(device)
    machine.launch(stream, operator.name, operator.kind, duration, run, touched)
    return result


def _involves_autograd(call: Lowered) -> bool:
    is_recorded = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in call.given)
    return is_recorded or in_backward()


def _on_device(touched: Sequence[Touch]) -> list[Touch]:
    return [touch for touch in touched if buffer_of(touch[0])]


def _allocate(machine: Machine, device: int, described: Any, given: Sequence[torch.Tensor]) -> Any:
    kind = type(described)
    if kind is New:
        return machine.memory.empty(device, described.layout, described.nbytes)
    if kind is Given:
        return given[described.position]
    if kind is list or kind is tuple:
        return kind([_allocate(machine, device, item, given) for item in described])
    return described


def _targets(described: Any, result: Any) -> Any:
    """The raw tensors that a kernel's new results go into."""
    if type(described) is New:
        return result.untyped_storage().buffer.alias(described.layout)
    if type(described) in (list, tuple):
        return [_targets(*pair) for pair in zip(described, result, strict=True)]
    return None


def _compute(targets: Any, call: Callable[..., Any], args: Arguments, kwargs: Keywords) -> None:
    _copy_all(targets, call(*args, **kwargs))


def _copy_all(targets: Any, values: Any) -> None:
    if type(targets) is list:
        for pair in zip(targets, values, strict=True):
            _copy_all(*pair)
    elif targets is not None:
        targets.copy_(values)


def _launch_and_wait(
    machine: Machine, call: Lowered, args: Arguments, kwargs: Keywords, device: int, seed: int | None
) -> Any:
    """For `item`, `nonzero` and the like: read, block the host, and only then allocate and write."""
    operator, stream = call.kernel.operator, machine.current_stream(device)
    if "out" in kwargs:
        raise NotModelledError(f"{operator.name} with out=")
    inputs: list[torch.Tensor] = []
    touched = _on_device(operator.touched(args, kwargs))
    duration = machine.costs.kernel(sum(map(span, call.layouts)))
    read = partial(inputs.extend, map(torch.clone, call.aliases))
    machine.launch(stream, operator.name, operator.kind, duration, read, touched)
    machine.synchronize(stream, BLOCKING.get(operator.name, operator.name))
    values = call.on(inputs) if seed is None else seeded(seed, partial(call.on, inputs))
    return _deliver(machine, call, args, kwargs, device, inputs, values) if operator.results else values


def _launch_custom(machine: Machine, call: Lowered, args: Arguments, kwargs: Keywords, device: int) -> Any:
    """Its CPU kernel stands in for CUDA's. That runs once, on the real inputs, as it may do anything.

    So the host stalls until they are ready, which orders nothing in a trace.
    """
    func, operator, stream = call.kernel.func, call.kernel.operator, machine.current_stream(device)
    if not has_cpu_kernel(func):
        raise NotModelledError(f"custom kernels ({func} has no implementation for the CPU or in Python)")
    note_remark(f"{func} ran its CPU kernel, and was taken to do on the current stream what its schema says")
    touched, duration = (
        _on_device(operator.touched(args, kwargs)),
        machine.costs.kernel(sum(map(span, call.layouts))),
    )
    machine.stall(machine.launch(stream, operator.name, operator.kind, duration, None, touched))
    machine.schedule.catch_up()
    if call.kernel.needs_values:
        machine.synchronize(stream, operator.name)
    return _deliver(machine, call, args, kwargs, device, call.aliases, call.on(call.aliases))


def _deliver(
    machine: Machine,
    call: Lowered,
    args: Arguments,
    kwargs: Keywords,
    device: int,
    inputs: Sequence[torch.Tensor],
    values: Any,
) -> Any:
    """Allocate the results of a call that has been computed from `inputs`, and queue their writing."""
    operator, stream = call.kernel.operator, machine.current_stream(device)
    outcome = outcome_of(operator.name, values, call.layouts, inputs)
    described = outcome.result
    if operator.name in TAKES_CPU_TENSORS:  # the batch sizes stay on the CPU
        described = (described[0], values[1])
    result = _allocate(machine, device, described, call.given)
    if not operator.results:
        return result
    written = [touch for touch in _on_device(operator.touched(args, kwargs, result)) if touch[1]]
    run = partial(_copy_all, _targets(described, result), values)
    machine.launch(stream, operator.name, operator.kind, machine.costs.kernel(*outcome.work), run, written)
    return result


def reshape(machine: Machine, tensor: torch.Tensor, layout: Layout, offset: int | None = None) -> None:
    """Give a virtual tensor another shape, and its storage more room if it needs that."""
    buffer = buffer_of(tensor)
    assert buffer
    offset = int(tensor.storage_offset()) if offset is None else offset
    needed = span(layout) and offset * layout[0].itemsize + span(layout)
    if needed > buffer.nbytes:
        machine.memory.resize(buffer, needed)
    tensor.set_(tensor.untyped_storage(), offset, *layout[1:])
