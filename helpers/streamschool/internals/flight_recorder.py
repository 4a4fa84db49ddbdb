"""PyTorch's flight recorder, the ring buffer of each rank's latest collectives."""

import pickle
from typing import Any

import torch


def flight_records(backend: str) -> list[dict[str, Any]]:
    """The entries of "nccl" or "gloo", oldest first. Each backend keeps a buffer of its own."""
    c10d = torch._C._distributed_c10d
    dump = c10d._dump_nccl_trace if backend == "nccl" else c10d._dump_fr_trace  # type: ignore[attr-defined]
    return pickle.loads(dump()).get("entries", [])


def group_members() -> dict[str, tuple[int, ...]]:
    """The global ranks of each process group that this rank belongs to, by the group's name."""
    groups = torch.distributed.distributed_c10d._world.pg_group_ranks
    return {group.group_name: tuple(ranks) for group, ranks in list(groups.items())}
