"""Send each call of a process group's methods to the model of its backend."""

import inspect
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch import Tensor

from streamschool.internals import process_groups
from streamschool.internals.modes import plain_torch
from streamschool.virtual.distributed import plans
from streamschool.virtual.distributed.gloo import Gloo
from streamschool.virtual.distributed.nccl import Nccl
from streamschool.virtual.distributed.transport import Transport
from streamschool.virtual.errors import NotModelledError
from streamschool.virtual.machine import Machine
from streamschool.virtual.memory import device_of
from streamschool.virtual.patches import Patch


class Groups:
    """The process groups as one machine sees them."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._models: WeakKeyDictionary[dist.ProcessGroup, tuple[Nccl, Gloo]] = WeakKeyDictionary()

    def _models_of(self, group: dist.ProcessGroup) -> tuple[Nccl, Gloo]:
        if group not in self._models:
            transport = Transport(process_groups.gloo_of(group))
            self._models[group] = Nccl(self._machine, transport), Gloo(self._machine, transport)
        return self._models[group]

    def run(self, group: dist.ProcessGroup, plan: plans.Plan, asynchronous: bool) -> Any:
        """Start a collective of virtual tensors, and return its work."""
        nccl, gloo = self._models_of(group)
        return (nccl if process_groups.is_nccl(group) else gloo).run(plan, asynchronous)

    def patches(self) -> list[Patch]:
        methods = [
            (dist.ProcessGroup, method, self._method(getattr(plans, collective), method, options))
            for collective, method, options in process_groups.METHODS
        ]
        return methods + process_groups.nccl_over_gloo(
            start_batch=lambda group, device: self._nccl(group).start_batch(),
            end_batch=lambda group, device: self._nccl(group).end_batch(),
        )

    def _nccl(self, group: dist.ProcessGroup) -> Nccl:
        if not process_groups.is_nccl(group):
            raise RuntimeError("Backend gloo does not implement startCoalescing")
        return self._models_of(group)[0]

    def _method(self, make_plan: Callable[..., plans.Plan], name: str, options: type) -> Callable[..., Any]:
        original = getattr(dist.ProcessGroup, name)
        parameters = list(inspect.signature(make_plan).parameters.values())[1:]

        def method(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            given = [*args, *kwargs.values()]
            if len(given) == len(parameters) - 1:
                given.append(options())
            tensors = _tensors(given)
            on_gpu = any(device_of(tensor) is not None for tensor in tensors)
            if not _fits(given, parameters, options):
                if on_gpu:
                    raise NotModelledError(
                        f"this form of ProcessGroup.{name}: use torch.distributed's functions"
                    )
                return original(group, *args, **kwargs)
            if on_gpu or (not tensors and process_groups.is_nccl(group)):
                return self.run(group, make_plan(group, *given), getattr(given[-1], "asyncOp", True))
            if not process_groups.serves_cpu(group):
                raise RuntimeError("No backend type associated with device type cpu")
            with plain_torch():
                real = original(group, *args, **kwargs)
                if any(tensor.is_sparse for tensor in tensors):
                    return real
                plan = make_plan(group, *given)
            return self._models_of(group)[1].follow(plan, real)

        return method


def _fits(given: list[Any], parameters: list[inspect.Parameter], options: type) -> bool:
    """Whether the call has the form that `torch.distributed` uses, and is not one of the shorthands."""
    return (
        len(given) == len(parameters)
        and isinstance(given[-1], options)
        and isinstance(given[0], Tensor) == (parameters[0].annotation is Tensor)
    )


def _tensors(values: list[Any]) -> list[Tensor]:
    nested = [
        tensor for value in values if isinstance(value, list | tuple) for tensor in _tensors(list(value))
    ]
    return nested + [value for value in values if isinstance(value, Tensor)]
