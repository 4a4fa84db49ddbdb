"""PyTorch's flight recorder, the ring buffer of each rank's latest collectives."""

import pickle
from typing import Any

import torch


def flight_records(backend: str, with_frames: bool) -> list[dict[str, Any]]:
    """The entries of "nccl" or "gloo", oldest first. Each backend keeps a buffer of its own.

    Ask for frames only in a rank that is about to be discarded: it may lose `torch._inductor`.
    """
    if with_frames:  # naming frames looks for that lazy module, whose import takes a second
        vars(torch).setdefault("_inductor", None)
    if backend == "nccl":
        dump = torch._C._distributed_c10d._dump_nccl_trace  # type: ignore[attr-defined]
    else:
        dump = torch._C._distributed_c10d._dump_fr_trace  # type: ignore[attr-defined]
    return pickle.loads(dump(includeStackTraces=with_frames)).get("entries", [])


def group_members() -> dict[str, tuple[int, ...]]:
    """The global ranks of each process group that this rank belongs to, by the group's name."""
    world = torch.distributed.distributed_c10d._world
    return {name: tuple(world.pg_group_ranks.get(group, ())) for group, name in list(world.pg_names.items())}
