"""Decide which tensors share a staging buffer, and copy them in and out of it."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import torch

from streamschool.collectives.arguments import Spec

_ALIGNMENT = 16  # of each rank's row: the widest dtype, and what NCCL copies fastest


class _Run(NamedTuple):
    """Tensors of one dtype that lie side by side in a pack."""

    dtype: torch.dtype
    indices: list[int]
    numels: list[int]
    columns: slice  # in bytes


@dataclass(frozen=True)
class Pack:
    """Tensors that travel as one row of bytes per rank."""

    runs: list[_Run]
    nbytes: int

    def copy_in(self, inputs: list[torch.Tensor], row: torch.Tensor) -> None:
        for run in self.runs:
            tensors = [inputs[index] for index in run.indices]
            flat = [tensor if tensor.ndim == 1 else tensor.reshape(-1) for tensor in tensors]
            torch.cat(flat, out=row[run.columns].view(run.dtype))

    def copy_out(self, rows: torch.Tensor, outputs: list[torch.Tensor]) -> None:
        world_size = len(rows)
        for run in self.runs:
            by_rank = [outputs[index].view(world_size, -1) for index in run.indices]
            torch.split_with_sizes_copy(rows[:, run.columns].view(run.dtype), run.numels, dim=1, out=by_rank)


class Plan(NamedTuple):
    direct: list[int]  # indices of the tensors that go straight into their outputs
    packs: list[Pack]


@lru_cache(maxsize=256)
def plan(specs: tuple[Spec, ...], pack_below: int, pack_limit: int) -> Plan:
    """Pack the tensors of under `pack_below` bytes, into packs of at most `pack_limit` bytes."""
    pack_limit -= pack_limit % _ALIGNMENT
    direct: list[int] = []
    bins: list[list[int]] = []
    room = 0
    for index, (shape, dtype) in enumerate(specs):
        nbytes = shape.numel() * dtype.itemsize
        if not nbytes:
            continue
        if nbytes >= min(pack_below, pack_limit):
            direct.append(index)
            continue
        if nbytes > room:
            bins.append([])
            room = pack_limit
        bins[-1].append(index)
        room -= nbytes
    direct += [indices[0] for indices in bins if len(indices) == 1]  # alone, it would be copied for nothing
    return Plan(direct, [_pack(specs, indices) for indices in bins if len(indices) > 1])


def _pack(specs: tuple[Spec, ...], indices: list[int]) -> Pack:
    # Widest dtype first, so that every run is aligned without padding.
    indices = sorted(indices, key=lambda index: (-specs[index][1].itemsize, str(specs[index][1])))
    runs, end = [], 0
    for dtype, same_dtype in groupby(indices, key=lambda index: specs[index][1]):
        members = list(same_dtype)
        numels = [specs[index][0].numel() for index in members]
        start, end = end, end + sum(numels) * dtype.itemsize
        runs.append(_Run(dtype, members, numels, slice(start, end)))
    return Pack(runs, end + -end % _ALIGNMENT)
