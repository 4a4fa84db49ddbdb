"""The parts of `torch.distributed` that virtual GPUs stand in for, and their names in each release."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.cuda.nccl
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d

Patch = tuple[Any, str, Any]

# For each collective, the `ProcessGroup` methods that start it and the class of their last argument.
_METHODS: dict[str, tuple[list[str], type]] = {
    "all_reduce": (["allreduce"], dist.AllreduceOptions),
    "all_reduce_many": (["allreduce_coalesced"], dist.AllreduceCoalescedOptions),
    "reduce": (["reduce"], dist.ReduceOptions),
    "broadcast": (["broadcast"], dist.BroadcastOptions),
    "all_gather": (["allgather"], c10d.AllgatherOptions),
    "all_gather_single": (["_allgather_base", "all_gather_single"], c10d.AllgatherOptions),
    "all_gather_many": (
        ["allgather_into_tensor_coalesced", "all_gather_single_coalesced"],
        c10d.AllgatherOptions,
    ),
    "gather": (["gather"], dist.GatherOptions),
    "scatter": (["scatter"], dist.ScatterOptions),
    "reduce_scatter": (["reduce_scatter"], dist.ReduceScatterOptions),
    "reduce_scatter_single": (["_reduce_scatter_base", "reduce_scatter_single"], dist.ReduceScatterOptions),
    "reduce_scatter_many": (
        ["reduce_scatter_tensor_coalesced", "reduce_scatter_single_coalesced"],
        dist.ReduceScatterOptions,
    ),
    "all_to_all": (["alltoall"], dist.AllToAllOptions),
    "all_to_all_single": (["alltoall_base", "all_to_all_single"], dist.AllToAllOptions),
    "barrier": (["barrier"], dist.BarrierOptions),
    "send": (["send"], int),
    "recv": (["recv"], int),
}

METHODS = [
    (collective, method, options)
    for collective, (methods, options) in _METHODS.items()
    for method in methods
    if hasattr(dist.ProcessGroup, method)
]


def gloo_of(group: dist.ProcessGroup) -> Any:
    """The backend that carries the group's CPU tensors."""
    return group._get_backend(torch.device("cpu"))


def is_nccl(group: dist.ProcessGroup) -> bool:
    return "cuda:nccl" in c10d._world.pg_backend_config.get(group, "")


def serves_cpu(group: dist.ProcessGroup) -> bool:
    return "cpu:" in c10d._world.pg_backend_config.get(group, "cpu:")


def nccl_over_gloo(start_batch: Callable[..., None], end_batch: Callable[..., Any]) -> list[Patch]:
    """Patches under which a group that asks for NCCL is made with Gloo, and answers as an NCCL group."""
    make_group = c10d._new_process_group_helper
    device_types = vars(dist.ProcessGroup)["_device_types"]

    def make_with_gloo(
        size: int, rank: int, ranks: list[int], backend: str, *args: Any, **kwargs: Any
    ) -> Any:
        if "nccl" not in backend and backend != dist.Backend.UNDEFINED:
            return make_group(size, rank, ranks, backend, *args, **kwargs)
        device = kwargs.get("device_id")
        kwargs |= {"backend_options": None, "device_id": None}
        group, store = make_group(size, rank, ranks, dist.Backend.GLOO, *args, **kwargs)
        if store is not None:
            group.bound_device_id = device
            c10d._world.pg_map[group] = backend, store
            c10d._world.pg_backend_config[group] = backend if ":" in backend else "cuda:nccl"
        return group, store

    def served_devices(group: dist.ProcessGroup) -> list[torch.device]:
        return device_types.fget(group) if serves_cpu(group) else [torch.device("cuda")]

    def coalesces(gloo: Any) -> bool:
        return any(is_nccl(group) and gloo_of(group) is gloo for group in c10d._world.pg_map)

    return [
        (c10d, "_new_process_group_helper", make_with_gloo),
        (c10d, "_get_split_source", lambda group: None),
        (c10d, "default_pg_nccl_timeout", c10d.default_pg_timeout),
        (torch.cuda.nccl, "version", lambda: (0, 0, 0)),  # logged with every error
        (dist, "is_nccl_available", lambda: True),
        (dist.ProcessGroup, "_device_types", property(served_devices)),
        (dist.ProcessGroup, "_start_coalescing", start_batch),
        (dist.ProcessGroup, "_end_coalescing", end_batch),
        (dist.ProcessGroupGloo, "supports_coalescing", property(coalesces)),
    ]


def hook_patches(wrap: Callable[[Any], Any], register_built_in: Callable[..., Any]) -> list[Patch]:
    """Pass each communication hook through `wrap` on its way to DDP's reducer, and replace the C++ ones."""
    register = dist._register_comm_hook
    return [
        (dist, "_register_comm_hook", lambda reducer, state, hook: register(reducer, state, wrap(hook))),
        (dist, "_register_builtin_comm_hook", register_built_in),
    ]


def reducer_call(operator: Any, args: Sequence[Any]) -> tuple[str, dist.ProcessGroup, list[Any]] | None:
    """For the operators that DDP's C++ calls: the collective, its group, and its method's arguments."""
    match str(operator):
        case "c10d.allreduce_.default":
            reduction = dist.AllreduceOptions()
            reduction.reduceOp = dist.ReduceOp(dist.ReduceOp.RedOpType(args[2].op()))
            return "all_reduce", dist.ProcessGroup.unbox(args[1]), [args[0], reduction]
        case "c10d.broadcast_.default":
            source = dist.BroadcastOptions()
            source.rootRank = args[2]
            return "broadcast", dist.ProcessGroup.unbox(args[1]), [args[0], source]
        case "c10d.allgather_.default":
            return "all_gather", dist.ProcessGroup.unbox(args[2]), [args[0], args[1], None]
    return None


def boxed_work(future: Any) -> Any:
    """The work of a native future, as an operator returns it."""
    return torch._C._distributed_c10d._create_work_from_future(future).boxed()  # type: ignore[attr-defined]
