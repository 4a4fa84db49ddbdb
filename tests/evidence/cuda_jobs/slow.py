"""Training loops with one cause of lost time each, and healthy ones. Each writes a profile for each rank."""

import time
import warnings

import torch
import torch.distributed as dist
from torch import nn
from torch.profiler import profile, schedule

warnings.filterwarnings("ignore", ".*Profiler clears events")


def wide_step(rows=8192):
    """A step of few, long kernels, and its model."""
    model = nn.Sequential(nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 2048)).cuda()
    batch, optimizer = torch.randn(rows, 2048, device="cuda"), torch.optim.SGD(model.parameters(), lr=1e-4)

    def step():
        optimizer.zero_grad()
        loss = model(batch).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step, model


def record(step, folder, rank=0):
    with profile(schedule=schedule(wait=2, warmup=2, active=3, repeat=1), with_stack=True) as profiler:
        for _ in range(7):
            step()
            profiler.step()
    profiler.export_chrome_trace(str(folder / f"rank{rank}.json"))


def healthy(folder):
    record(wide_step()[0], folder)


def waits_while_busy(folder):
    train, _ = wide_step()
    ends = []

    def step():
        train()
        ends.append(torch.cuda.current_stream().record_event())
        ends[max(len(ends) - 2, 0)].synchronize()

    record(step, folder)


def host_wait(folder):
    x, weight = torch.randn(2, 1536, 1536, device="cuda")

    def step():
        for _ in range(8):
            assert not (x @ weight).isnan().any().item()

    record(step, folder)


def pageable_copy(folder):
    train, _ = wide_step()
    batch = torch.ones(2**24)

    def step():
        batch.to("cuda", non_blocking=True)
        train()

    record(step, folder)


def launches(folder):
    x = torch.ones(64, device="cuda")

    def step():
        for _ in range(100):
            x.add_(1)

    record(step, folder)


def host_work(folder):
    train, _ = wide_step()

    def load():
        time.sleep(0.02)

    def step():
        load()
        train()

    record(step, folder)


def communication(folder, rank):
    train, model = wide_step()

    def step():
        train()
        dist.all_reduce(model[0].weight.grad)

    record(step, folder, rank)


def late_rank(folder, rank):
    train, _ = wide_step()

    def write_log():
        time.sleep(0.08)

    def step():
        if rank == 1:
            write_log()
        dist.all_reduce(train())

    record(step, folder, rank)


JOBS = healthy, waits_while_busy, host_wait, pageable_copy, launches, host_work
RANK_JOBS = communication, late_rank
