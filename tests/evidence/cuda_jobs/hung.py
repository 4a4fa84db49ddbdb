"""Four NCCL ranks with one fault each, and a healthy job. Each rank writes its flight record."""

import os
import threading
import time
from datetime import timedelta
from functools import wraps

import torch
import torch.distributed as dist

c10d = torch._C._distributed_c10d


def exchange(rank, x):
    """Around the ring, as one batch."""
    ring = [dist.P2POp(dist.isend, x, (rank + 1) % 4), dist.P2POp(dist.irecv, x.clone(), (rank - 1) % 4)]
    for work in dist.batch_isend_irecv(ring):
        work.wait()


def step(rank, x, tp, dp, skips=False):
    if not skips:
        dist.all_reduce(x, group=tp)
    dist.all_reduce(x, group=dp)
    exchange(rank, x)
    dist.send(x, rank + 1) if rank % 2 == 0 else dist.recv(x, rank - 1)
    dist.all_reduce(x)


def job(fault):
    """Three sound steps, whose entries wrap the buffer, and then the fault."""

    @wraps(fault)
    def run(folder, rank):
        def dump():
            (folder / f"pickle/trace_{rank}").write_bytes(c10d._dump_nccl_trace())
            (folder / f"json/trace_{rank}.json").write_bytes(c10d._dump_nccl_trace_json())

        for form in ("pickle", "json"):
            (folder / form).mkdir(exist_ok=True)
        tp = [dist.new_group(ranks, group_desc="tp") for ranks in ([0, 1], [2, 3])][rank // 2]
        dp = [dist.new_group(ranks, group_desc="dp") for ranks in ([0, 2], [1, 3])][rank % 2]
        x = torch.zeros(8, device="cuda")
        for _ in range(3):
            step(rank, x, tp, dp)
        torch.cuda.synchronize()
        threading.Thread(target=fault, args=(rank, x, tp, dp), daemon=True).start()
        time.sleep(1.5)
        dump()
        time.sleep(1)

    return run


@job
def healthy(rank, x, tp, dp):
    step(rank, x, tp, dp)


@job
def stops(rank, x, tp, dp):
    if rank != 2:
        step(rank, x, tp, dp)


@job
def skips(rank, x, tp, dp):
    step(rank, x, tp, dp, skips=rank == 3)


@job
def crosses(rank, x, tp, dp):
    for group in (dp, tp) if rank in (1, 2) else (tp, dp):
        dist.all_reduce(x, group=group)


@job
def other_size(rank, x, tp, dp):
    dist.all_reduce(x[:4] if rank == 1 else x)


@job
def other_kind(rank, x, tp, dp):
    dist.broadcast(x, 0) if rank == 2 else dist.all_reduce(x)


@job
def facing_receives(rank, x, tp, dp):
    if rank < 2:
        dist.recv(x, 1 - rank)
        dist.send(x, 1 - rank)


@job
def leaves_the_ring(rank, x, tp, dp):
    if rank != 1:
        exchange(rank, x)


def times_out(folder, rank):
    """The watchdog writes these dumps, as in a real job."""
    x = torch.zeros(8, device="cuda")
    dist.all_reduce(x)
    torch.cuda.synchronize()
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1))
    if rank != 3:
        dist.all_reduce(x)
    deadline = time.monotonic() + 15
    while len(os.listdir(folder)) < 4 and time.monotonic() < deadline:
        time.sleep(0.1)
    time.sleep(1)


RANK_JOBS = (
    healthy,
    stops,
    skips,
    crosses,
    other_size,
    other_kind,
    facing_receives,
    leaves_the_ring,
    times_out,
)
