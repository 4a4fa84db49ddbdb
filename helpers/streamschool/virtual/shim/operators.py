"""The dispatch mode: decide what each operator means on virtual GPUs."""

import threading
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from streamschool.internals.custom_ops import body_of, higher_order_body
from streamschool.internals.modes import OperatorMode, has_function_mode, no_function_modes, plain_dispatch
from streamschool.internals.operators import PICKERS, OpOverload, empty_is_filled, indices_of
from streamschool.trace.steps import Op, Picks, Site, Wait
from streamschool.virtual.errors import NotModelledError
from streamschool.virtual.machine import costs
from streamschool.virtual.machine.machine import Machine
from streamschool.virtual.machine.schedule import Task, device_work
from streamschool.virtual.memory import buffers
from streamschool.virtual.memory.buffers import (
    FIRST_INDEX,
    Buffer,
    Layout,
    buffer_of,
    device_of,
    layout_of,
    raw,
)
from streamschool.virtual.shim import kernels
from streamschool.virtual.shim.copies import copy, touch_on_host
from streamschool.virtual.shim.generators import check_generator, generator_in
from streamschool.virtual.shim.kernels import Arguments, Keywords, Lowered, Traits, launch, reshape, traits_of
from streamschool.virtual.shim.notes import note_gap
from streamschool.virtual.shim.refusals import refuse
from streamschool.virtual.shim.rehearsal import replace
from streamschool.virtual.shim.tensors import TensorMode, hide, user_view

Handler = Callable[[Machine, Traits, Arguments, Keywords], Any]

HOST = -1
_META = torch.device("meta")
_EMPTY_LIKE = traits_of(torch.ops.aten.empty_like.default)

_MASKS = (torch.bool, torch.uint8)
_ONLY_HOST = frozenset({HOST})
_KNOWN = _ONLY_HOST | {device.index for device in buffers.HIDDEN_DEVICES}


class VirtualMode(OperatorMode):
    def __init__(self, machine: Machine) -> None:
        super().__init__()
        self.machine = machine
        self._handing_over = threading.local()

    def cannot_follow(self, what: str) -> None:
        raise NotModelledError(what)

    def on_higher_order(self, func: Any, args: Arguments, kwargs: Keywords) -> Any:
        if (body := higher_order_body(func)) is None:
            return super().on_higher_order(func, args, kwargs)
        with self.on_this_thread(), user_view():
            return body(*args, **kwargs)

    def on_subclass(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        """A subclass's code must see `cuda:k`, but torch calls it only after this method has returned.

        So the call is made again, and the inner one leaves the function mode on for the outer one to end.
        """
        if outer := vars(self._handing_over).pop("stack", None):
            outer.enter_context(user_view())
            return NotImplemented
        if has_function_mode(TensorMode):
            return NotImplemented
        with no_function_modes(), self.on_this_thread(), ExitStack() as self._handing_over.stack:
            try:
                return func(*args, **kwargs)
            finally:
                vars(self._handing_over).clear()

    def run(self, func: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
        machine, kernel = self.machine, traits_of(func)
        if kernel.operator.kind == "collective" and machine.on_collective:
            return machine.on_collective(func, args, kwargs)
        if kernel.is_custom and (body := body_of(func, on_gpu=not _places(args, kwargs) <= _ONLY_HOST)):
            return self._follow(kernel, body, args, kwargs)
        handler = None if kernel.is_custom else _HANDLERS.get(kernel.operator.name)
        if not (handler or kernel.operator.touches_memory):
            return kernel.call(*args, **kwargs)
        places = _places(args, kwargs)
        if places <= _ONLY_HOST:
            return _on_host(machine, kernel, args, kwargs)
        if not places <= _KNOWN:
            if func is not torch.ops.aten.empty.memory_format:
                raise NotModelledError(f"real GPU tensors (one reached {func}): make them inside the block")
            kwargs = kwargs | {"device": hide(kwargs["device"])}  # from C++, such as a barrier's
        with machine.lock, plain_dispatch():
            if machine.tracer and kernel.operator.name in PICKERS:
                return _picking(
                    machine, kernel, args, partial(handler or _launch, machine, kernel, args, kwargs)
                )
            if handler or len(places) > 1:
                return (handler or _launch)(machine, kernel, args, kwargs)
            return launch(machine, kernel, args, kwargs, places.pop() - FIRST_INDEX, kernel.needs_values)

    def _follow(self, kernel: Traits, body: Callable[..., Any], args: Arguments, kwargs: Keywords) -> Any:
        """Run a custom operator as the program's own code. The host may use its CPU tensors in any way."""
        steps = self.machine.tracer.log.trace.steps if self.machine.tracer else []
        first = len(steps)
        with self.on_this_thread(), user_view():
            result = body(*args, **kwargs)
        touched = kernel.operator.touched(args, kwargs, result)
        if _places(args, kwargs) <= _ONLY_HOST:
            touch_on_host(self.machine, kernel.operator.name, touched)
        elif not any(isinstance(step, (Op, Wait)) for step in steps[first:]) and any(
            writes and tensor.numel() and buffer_of(tensor) for tensor, writes in touched
        ):
            note_gap(
                f"The kernels of {kernel.func}, which says that it writes, but called no operator that does."
            )
        return result


def _places(args: Arguments, kwargs: Keywords) -> set[int]:
    """The device indices, as C++ has them, of a call's tensors and of its `device` argument."""
    places = set()
    for value in (*args, *kwargs.values()) if kwargs else args:
        if isinstance(value, torch.Tensor):
            index = value.get_device()
            places.add(index if index >= FIRST_INDEX or value.is_cuda else HOST)
        elif type(value) is list:
            places |= _places(value, {})
        elif type(value) is torch.device:
            index = value.index or 0
            places.add(index if index >= FIRST_INDEX or value.type == "cuda" else HOST)
    return places


def _on_host(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords) -> Any:
    if kernel.is_random:
        check_generator(generator_in(args, kwargs), "cpu")
    if pinning := _PINNING.get(kernel.operator.name):
        result = pinning(args[0])
    else:
        result = kernel.call(*args, **kwargs)
    touch_on_host(machine, kernel.operator.name, kernel.operator.touched(args, kwargs, result))
    return result


def _target(tensor: Any, kwargs: Keywords) -> int | None:
    """The virtual GPU of a result: that of the `device` argument, else that of `tensor`."""
    device = kwargs.get("device")
    if device is None:
        return device_of(tensor)
    return device.index - FIRST_INDEX if (device.index or 0) >= FIRST_INDEX else None


def _launch(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords, waits: bool = False) -> Any:
    """Check the devices, and launch. A CPU tensor may join in only as a scalar that is read."""
    name, touched = kernel.operator.name, kernel.operator.touched(args, kwargs)
    places = {
        device_of(tensor)
        for tensor, writes in touched
        if buffer_of(tensor) or writes or (tensor.dim() and name not in kernels.TAKES_CPU_TENSORS)
    }
    if kwargs.get("device") is not None or not places:
        places.add(_target(args[0] if args else None, kwargs))
    if len(places) > 1 and name.startswith("_foreach_"):
        return _one_by_one(machine, kernel, args, kwargs)
    if len(places) > 1:
        names = sorted(("cpu" if place is None else f"cuda:{place}" for place in places), reverse=True)
        raise RuntimeError(
            "Expected all tensors to be on the same device, but found at least two devices, "
            f"{names[0]} and {names[1]}! (in {name})"
        )
    touch_on_host(machine, name, touched)
    device = places.pop()
    if device is None:  # such as rand_like(virtual, device="cpu")
        return _elsewhere(kernel, args, kwargs, kwargs["device"])
    return launch(machine, kernel, args, kwargs, device, waits or (kernel.needs_values and name != "index"))


def _picking(machine: Machine, kernel: Traits, args: Arguments, call: Callable[[], Any]) -> Any:
    """Give an indexing operator's steps the indices, which are read on its stream just before it runs."""
    assert machine.tracer
    name, steps = kernel.operator.name, machine.tracer.log.trace.steps
    indices, first = indices_of(name, args), len(steps)
    picks, sources = (
        Picks(tuple(indices), []),
        [raw(i) if buffer_of(i) else i.clone() for i in indices.values()],
    )
    read = partial(picks.indices.extend, (source.numpy().copy() for source in sources))
    stream = machine.current_stream(device_of(args[0]))
    machine.schedule.submit(Task(stream, name, Site(), machine.host.time, run=read))
    result = call()
    on_gpu = (step for step in steps[first:] if isinstance(step, Op) and step.lane is not step.host)
    if op := next((step for step in on_gpu if step.name == name), None):
        op.picks = picks
    return result


def _one_by_one(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords) -> Any:
    """torch's slow path for a list operator whose tensors are on several devices."""
    results = []
    for at in range(len(args[0])):
        one = [value[at : at + 1] if isinstance(value, list) else value for value in args]
        if _places(one, {}) <= _ONLY_HOST:
            results.append(_on_host(machine, kernel, one, kwargs))
        elif kernel.operator.name == "_foreach_copy_":
            copy(machine, one[0][0], one[1][0], any(one[2:]), "copy_")
        elif len(args[0]) > 1:
            results.append(_launch(machine, kernel, one, kwargs))
        else:
            raise RuntimeError(f"Expected all tensors to be on the same device (in {kernel.operator.name})")
    return [result[0] for result in results] if kernel.operator.results else None


def _elsewhere(kernel: Traits, args: Arguments, kwargs: Keywords, device: torch.device) -> torch.Tensor:
    """Run a factory for a real device. It takes only a shape and a dtype from its tensor."""
    if isinstance(args[0], torch.Tensor):
        args = (raw(args[0]), *args[1:])
    return kernel.func(*args, **kwargs | {"device": device})


def _layout_made_by(factory: Traits, args: Arguments, kwargs: Keywords) -> Layout:
    """The meta device is slow to ask, as its kernels are written in Python."""
    takes_cpu_tensor = isinstance(args[0], torch.Tensor) and not buffer_of(args[0])  # which would be copied
    call = None if takes_cpu_tensor else Lowered(factory, args, kwargs)
    if call and (layout := call.known()):
        return layout
    if (like := _elsewhere(factory, args, kwargs, _META)).layout != torch.strided:
        raise NotModelledError("sparse tensors")
    return call.learn(layout_of(like)) if call else layout_of(like)


def _factory(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords) -> Any:
    """`empty`, which launches nothing, and the fills. They need no rehearsal, which would touch memory."""
    name = kernel.operator.name
    if "out" in kwargs and "empty" in name:
        return _resize(machine, kernel, (kwargs["out"], args[0]), {})
    if "out" in kwargs:
        return _launch(machine, kernel, args, kwargs)
    if (device := _target(args[0], kwargs)) is None:
        return _elsewhere(kernel, args, kwargs, kwargs["device"])
    tensor = machine.memory.empty(device, _layout_made_by(kernel, args, kwargs))
    if "empty" not in name:
        value = args[-1] if "full" in name else int("ones" in name)
    elif empty_is_filled():
        value = torch.empty((), dtype=tensor.dtype).item()
    else:
        machine.spend(costs.CALL)
        return tensor
    torch.scalar_tensor(value, dtype=tensor.dtype)  # which raises now if the value is out of range
    run, duration = device_work(tensor.nbytes, raw(tensor).fill_, value), machine.costs.kernel(tensor.nbytes)
    machine.launch(machine.current_stream(device), name, "compute", duration, run, [(tensor, True)])
    return tensor


def _to_copy(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords) -> torch.Tensor:
    source, device, non_blocking = args[0], _target(args[0], kwargs), kwargs.get("non_blocking", False)
    if source.layout != torch.strided or source.is_quantized or source.is_nested:
        raise NotModelledError("sparse, quantized or nested tensors")
    if source.is_meta:
        raise NotImplementedError("Cannot copy out of meta tensor; no data!")
    options = {"dtype": kwargs.get("dtype"), "memory_format": kwargs.get("memory_format")}
    if device is not None:
        target = machine.memory.empty(device, _layout_made_by(_EMPTY_LIKE, (source,), options))
    elif (target := torch.empty_like(raw(source), device=kwargs["device"], **options)).is_meta:
        return target
    elif non_blocking:
        buffers.pinned(target.zero_())
    copy(machine, target, source, non_blocking, kernel.operator.name)
    return target


def _copy(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords) -> torch.Tensor:
    if not args[0].is_meta:
        copy(machine, args[0], args[1], args[2] if len(args) > 2 else False, kernel.operator.name)
    return args[0]


def _index(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords) -> Any:
    """`x[indices]`, read or written. Indices on the CPU are copied over, and a mask makes the host wait."""
    tensor, indices, *rest = args
    device = device_of(tensor)

    def moved(index: torch.Tensor | None) -> torch.Tensor | None:
        if index is None or device_of(index) == device:
            return index
        if buffer_of(index) or device is None:
            where = "cpu" if device is None else f"cuda:{device}"
            raise RuntimeError(
                f"indices should be either on cpu or on the same device as the indexed tensor ({where})"
            )
        target = machine.memory.empty(device, layout_of(torch.empty_like(index)))
        copy(machine, target, index, False, "_to_copy")
        return target

    args = (tensor, replace(indices, moved), *rest)
    masks = sum(index is not None and index.dtype in _MASKS for index in indices)
    if not rest or not masks:
        return _launch(machine, kernel, args, kwargs, waits=bool(masks))
    return _put_by_mask(machine, kernel, args, kwargs)


def _put_by_mask(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords) -> Any:
    tensor, indices, values, *rest = args
    is_fill = values.numel() == 1 and not buffer_of(values) and not any(rest[:1])
    if is_fill and sum(index is not None for index in indices) == 1:  # which CUDA does with masked_fill_
        return _launch(machine, kernel, args, kwargs)
    nonzero = traits_of(torch.ops.aten.nonzero.default)
    expanded: list[torch.Tensor | None] = []
    for index in indices:
        is_mask = index is not None and index.dtype in _MASKS
        expanded += _launch(machine, nonzero, (index,), {}).unbind(1) if is_mask else [index]
    return _launch(machine, kernel, (tensor, expanded, values, *rest), kwargs)


def _repeat_interleave(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords) -> torch.Tensor:
    """The host need not wait if it is told the size."""
    repeats, size = args[0], kwargs.get("output_size")
    if size is None:
        return _launch(machine, kernel, args, kwargs)
    device, counts = device_of(repeats) or 0, raw(repeats)
    result = machine.memory.empty(device, (repeats.dtype, (size,), (1,)))
    target, touched = raw(result), [(repeats, False), (result, True)]
    stream, name, duration = (
        machine.current_stream(device),
        kernel.operator.name,
        machine.costs.kernel(result.nbytes),
    )
    machine.launch(
        stream, name, "compute", duration, lambda: target.copy_(kernel.func(counts, **kwargs)), touched
    )
    return result


def _resize(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords) -> torch.Tensor:
    tensor, shape = args[0], args[1].shape if isinstance(args[1], torch.Tensor) else args[1]
    if tuple(shape) != tensor.shape or kwargs:
        like = torch.empty(shape, dtype=tensor.dtype, memory_format=kwargs.get("memory_format"))
        reshape(machine, tensor, layout_of(like))
    return tensor


def _set(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords) -> torch.Tensor:
    tensor, device = args[0], device_of(args[0])
    if len(args) == 1 and device is not None:
        return tensor.set_(machine.memory.empty(device, (tensor.dtype, (0,), (1,))))
    buffer = None if isinstance(args[1], torch.Tensor) else args[1].__dict__.get("buffer")
    if len(args) == 2 and isinstance(buffer, Buffer):
        return tensor.set_(args[1], 0, (buffer.nbytes // tensor.element_size(),), (1,))
    return kernel.func(*args, **kwargs)


def _record_stream(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords) -> None:
    machine.memory.record_stream(args[0], machine.stream_by_id(args[1].device_index, args[1].stream_id))


# The function mode answers for plain tensors. These operators come from C++, and from wrappers.
_PINNING: dict[str, Callable[[torch.Tensor], Any]] = {
    "is_pinned": buffers.is_pinned,
    "_pin_memory": lambda tensor: buffers.pinned(tensor.clone()),
}


def _equal(machine: Machine, kernel: Traits, args: Arguments, kwargs: Keywords) -> Any:
    """The host waits only if the shapes don't settle it."""
    return args[0].shape == args[1].shape and _launch(machine, kernel, args, kwargs)


_HANDLERS: dict[str, Handler] = {
    "equal": _equal,
    "is_pinned": lambda *_: False,
    "record_stream": _record_stream,
    **{
        form.format(fill): _factory
        for fill in ("empty", "zeros", "ones", "full")
        for form in ("{}", "{}_like", "new_{}")
    },
    **dict.fromkeys(["empty_strided", "empty_permuted", "new_empty_strided"], _factory),
    "repeat_interleave": _repeat_interleave,
    **dict.fromkeys(["index", "index_put", "index_put_", "_index_put_impl_"], _index),
    "_to_copy": _to_copy,
    "copy_": _copy,
    **dict.fromkeys(["resize_", "resize_as_"], _resize),
    "set_": _set,
    "_lazy_clone": refuse("copy-on-write tensors"),
}
