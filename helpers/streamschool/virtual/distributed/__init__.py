"""`torch.distributed` on virtual GPUs: real ranks, with NCCL's or Gloo's behaviour on the virtual clock."""

from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch.distributed as dist

from streamschool import virtual
from streamschool.internals.process_groups import is_nccl
from streamschool.virtual.distributed.ddp import ddp_patches
from streamschool.virtual.distributed.groups import Groups
from streamschool.virtual.machine import Machine
from streamschool.virtual.patches import patched


@contextmanager
def installed(machine: Machine) -> Iterator[None]:
    """Let process groups take virtual tensors, and let `init_process_group("nccl")` work."""
    had_group = dist.is_initialized()
    groups = Groups(machine)
    with patched(groups.patches() + ddp_patches(machine, groups)):
        try:
            yield
        finally:
            if not had_group and dist.group.WORLD and is_nccl(dist.group.WORLD):
                dist.destroy_process_group()  # it would be a Gloo group under NCCL's name


@contextmanager
def virtual_rank(
    store: dist.Store, rank: int, world_size: int, backend: str, timeout: timedelta
) -> Iterator[None]:
    """Give this process one virtual GPU, and make the default process group."""
    with virtual.virtual_gpus(1):
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=0
        )
        yield
    if dist.is_initialized():
        dist.destroy_process_group()
