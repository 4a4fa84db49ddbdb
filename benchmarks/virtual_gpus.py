"""What an operator costs on virtual GPUs, and whether that stays flat as a program grows.

    python benchmarks/virtual_gpus.py

Times are this process's CPU time on one thread, and include the deferred execution. torch's `FakeTensorMode`,
the other way to run CUDA code without a GPU, stands beside it, although it computes no values.
"""

import gc
import time
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

from streamschool import virtual_gpus
from streamschool.trace import recording

Program = Callable[[int, str], None]  # launches that many operators on a device
Setting = Callable[[], AbstractContextManager[Any]]


def in_place(count: int, device: str) -> None:
    x = torch.zeros(64, device=device)
    for _ in range(count):
        x.add_(1)


def functional(count: int, device: str) -> None:
    x = y = torch.ones(64, device=device)
    for _ in range(count):
        x = x + y


def matmul(count: int, device: str) -> None:
    x = y = torch.eye(16, device=device)
    for _ in range(count):
        x = x @ y


def two_streams(count: int, device: str) -> None:
    """A hand-over for every fourth operator."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    total = torch.zeros(64, device=device)
    for _ in range(count // 4):
        with torch.cuda.stream(side):
            x = torch.ones(64, device=device).mul_(2)
        main.wait_stream(side)
        x.record_stream(main)
        total += x.relu()


@contextmanager
def recorded() -> Iterator[None]:
    with virtual_gpus(), recording():
        yield


def microseconds(setting: Setting, program: Program, count: int, device: str = "cuda") -> float:
    """For each operator: the best of three short runs, or one long run."""
    times = []
    for _ in range(3 if count <= 10_000 else 1):
        gc.collect()
        start = time.process_time()
        with setting():
            program(count, device)
        times.append(time.process_time() - start)
    return min(times) / count * 1e6


def peak_bytes(setting: Setting, count: int) -> int:
    tracemalloc.start()
    with setting():
        functional(count, "cuda")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def row(name: str, cells: list[str]) -> None:
    print(f"{name:<34}" + "".join(f"{cell:>12}" for cell in cells), flush=True)


def main() -> None:
    torch.set_num_threads(1)
    counts = 10_000, 100_000
    row("us for each operator", [*(f"{count:,}" for count in counts), "fake", "plain CPU"])
    for program in (in_place, functional, matmul, two_streams):
        times = [microseconds(virtual_gpus, program, count) for count in counts]
        if program is not two_streams:
            times.append(microseconds(FakeTensorMode, program, 2_000))
            times.append(microseconds(nullcontext, program, counts[0], "cpu"))
        row(program.__name__, [f"{value:.1f}" for value in times])
    row("functional, recorded", [f"{microseconds(recorded, functional, count):.1f}" for count in counts])
    row("peak MB", [f"{peak_bytes(virtual_gpus, count) / 1e6:.2f}" for count in counts])
    row("bytes for each, recorded", [f"{peak_bytes(recorded, count) / count:.0f}" for count in counts])


if __name__ == "__main__":
    main()
