"""`torch.cuda` and `torch.accelerator` on a virtual machine."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from streamschool.internals.cuda_bindings import Functions, cuda_only, runtime_patches
from streamschool.internals.host_bindings import cudart_patch
from streamschool.internals.patches import Patch
from streamschool.internals.subclasses import wrapper_device_patch
from streamschool.trace.steps import Sync
from streamschool.virtual.errors import NotModelledError
from streamschool.virtual.machine import costs
from streamschool.virtual.machine.machine import Machine, is_active
from streamschool.virtual.memory.api import memory_api
from streamschool.virtual.memory.buffers import MAX_DEVICES
from streamschool.virtual.shim.cudart import Cudart
from streamschool.virtual.shim.generators import Generator
from streamschool.virtual.shim.graphs import Graph, graph_patches
from streamschool.virtual.shim.streams import (
    CUDA_TYPE,
    Event,
    NeutralStream,
    Stream,
    device_index,
    timeline_of,
)
from streamschool.virtual.shim.tensors import hide


@dataclass(frozen=True)
class Properties:
    total_memory: int
    uuid: str
    name: str = "Virtual GPU"
    major: int = 9
    minor: int = 0
    multi_processor_count: int = 1
    max_threads_per_multi_processor: int = 2048
    warp_size: int = 32
    clock_rate: int = int(costs.CYCLES_PER_SECOND / 1000)  # kHz
    is_integrated: int = 0
    is_multi_gpu_board: int = 0


def _runtime(machine: Machine) -> Functions:
    """The functions that torch's Python code expects from CUDA."""
    context, checked = machine.context, machine.check_device

    def exchange_device(device: int) -> int:
        if device < 0:
            return -1
        previous, context.device = context.device, checked(device)
        return previous

    def set_stream_by_ids(stream_id: int, device_index: int, device_type: int = CUDA_TYPE) -> None:
        machine.set_streams({device_index: machine.stream_by_id(device_index, stream_id)})
        context.device = device_index

    def set_stream(stream: Any) -> None:
        if stream is not None:
            set_stream_by_ids(timeline_of(stream).id, stream.device_index)

    def sleep(cycles: int) -> None:
        if not isinstance(cycles, int):
            raise RuntimeError("torch.cuda._sleep(): expected 'int'")
        machine.launch(machine.current_stream(), "sleep", "sleep", max(cycles, 0) / costs.CYCLES_PER_SECOND)

    named: list[Callable[..., Any]] = [set_stream_by_ids, set_stream, sleep]
    return {function.__name__: function for function in named} | {
        **dict.fromkeys(["set_device", "exchange_device"], exchange_device),
        "accelerator": lambda check=False: torch.device("cuda"),
        "device_count": lambda: machine.count,
        "current_device": lambda: context.device,
        "properties": lambda at: Properties(machine.memory.allocator(at).capacity, f"virtual-{at}"),
        "can_access_peer": lambda device, peer: device != peer,
        "current_stream": lambda at: NeutralStream.of(machine.current_stream(checked(at))),
        "current_stream_ids": lambda at: (machine.current_stream(checked(at)).id, checked(at), CUDA_TYPE),
        "default_stream_ids": lambda at: (0, checked(at), CUDA_TYPE),
        "synchronize": lambda at=None: machine.synchronize_device(checked(at), Sync.SYNCHRONIZE),
        "set_sync_debug_mode": partial(setattr, machine, "sync_debug_mode"),
        "get_sync_debug_mode": lambda: machine.sync_debug_mode,
    }


def cuda_patches(machine: Machine) -> Iterator[Patch]:
    runtime, exclusive = _runtime(machine), machine.memory.exclusive
    memory = memory_api(machine.memory.allocators, device_index, lambda: machine.host.time)
    yield from runtime_patches(runtime, {name: partial(exclusive, call) for name, call in memory.items()})
    generators = tuple(Generator.on(index).manual_seed(torch.initial_seed()) for index in range(MAX_DEVICES))
    yield torch.cuda, "default_generators", generators
    yield torch.cuda, "set_stream", runtime["set_stream"]
    yield torch.backends.cudnn, "is_acceptable", lambda tensor: False
    for real, virtual in (
        (torch.cuda.Stream, Stream),
        (torch.cuda.Event, Event),
        (torch.cuda.CUDAGraph, Graph),
    ):
        yield real, "__new__", staticmethod(_constructor(real, virtual))
    yield from graph_patches(machine)
    yield cuda_only(torch.cuda.Stream, "priority_range", staticmethod(Stream.priority_range))
    yield wrapper_device_patch(hide)
    yield cudart_patch(Cudart())
    yield torch, "Stream", _AnyStream
    yield torch, "Event", _AnyEvent
    yield torch, "Generator", _AnyGenerator


def _constructor(real: type, virtual: type) -> Callable[..., Any]:
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        if cls is not real:
            raise NotModelledError(f"{cls.__name__}, a subclass of torch.cuda.{real.__name__}")
        return virtual(*args, **kwargs)

    return new


def _stand_in(real: type, make: Callable[..., Any], default_is_gpu: bool) -> type:
    """A class to put in the place of one of torch's C types, which cannot be patched."""

    class Meta(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __subclasscheck__(cls, subclass: type) -> bool:
            return issubclass(subclass, real)

        def __call__(cls, *args: Any, **kwargs: Any) -> Any:
            if cls.__base__ is not real:
                return super().__call__(*args, **kwargs)
            device = args[0] if args else kwargs.get("device")
            is_gpu = default_is_gpu if device is None else is_active() and torch.device(device).type == "cuda"
            return (make if is_gpu and is_active() else real)(*args, **kwargs)

    return Meta(real.__name__, (real,), {"__module__": real.__module__})


_AnyStream = _stand_in(torch.Stream, NeutralStream, True)
_AnyEvent = _stand_in(torch.Event, Event.neutral, True)
_AnyGenerator = _stand_in(torch.Generator, lambda device: Generator.on(device_index(device)), False)
