"""Jobs with one cause of trouble with memory each, and a healthy one. Each writes a snapshot."""

from contextlib import contextmanager, suppress

import torch
from torch import nn

MIB = 2**20


@contextmanager
def snapshot(folder, limit=1024 * MIB):
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.get_device_properties().total_memory)
    torch.cuda.memory._record_memory_history(stacks="python")
    with suppress(torch.OutOfMemoryError):
        yield
    torch.cuda.memory._dump_snapshot(str(folder / "rank0.pickle"))


def block(mib):
    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def train(steps, rows, kept=None):
    model = nn.Sequential(nn.Linear(1024, 1024), nn.Tanh(), nn.Linear(1024, 1024)).cuda()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(steps):
        output = model(torch.randn(rows, 1024, device="cuda"))
        output.square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        if kept is not None:
            kept.append(output.softmax(1))


def healthy(folder):
    with snapshot(folder):
        train(8, 8192)


def leak(folder):
    with snapshot(folder):
        train(100, 8192, kept=[])


def large_step(folder):
    with snapshot(folder):
        train(8, 65536)


def fragmentation(folder):
    with snapshot(folder):
        block(960)
        parts = [block(40) for _ in range(24)]
        del parts[::2]
        block(200)


def stranded_cache(folder):
    with snapshot(folder):
        with torch.cuda.stream(torch.cuda.Stream()):
            block(900)
            _kept = block(20)
        block(300)


def pending_frees(folder):
    with snapshot(folder):
        block(1).zero_()
        with torch.cuda.stream(consumer := torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
        for _ in range(24):
            block(20).record_stream(consumer)


JOBS = healthy, leak, large_step, fragmentation, stranded_cache, pending_frees
