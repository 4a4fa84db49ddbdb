"""What virtual GPUs add to an operator and to a whole model, and whether that stays flat as a program grows.

    python benchmarks/virtual_gpus.py [operators] [models]    # models needs transformers

Times are this process's CPU time on one thread, and include the deferred execution. torch's `FakeTensorMode`,
the other way to run CUDA code without a GPU, stands beside it, although it computes no values.
"""

import gc
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import streamschool
from streamschool.trace import recording

Program = Callable[[int, str], None]  # launches that many operators on a device
Setting = Callable[[], AbstractContextManager[Any]]
ROUNDS = 3

_SMALL = {"hidden_size": 64, "num_attention_heads": 4, "vocab_size": 1000}
MODELS = {  # transformers' class, and its configuration
    "GPT-2": ("GPT2LMHeadModel", _SMALL | {"num_hidden_layers": 12, "max_position_embeddings": 64}),
    "Llama": ("LlamaForCausalLM", _SMALL | {"num_hidden_layers": 6, "intermediate_size": 128}),
    "BERT": ("BertForMaskedLM", _SMALL | {"num_hidden_layers": 8, "intermediate_size": 256}),
}


def virtual_gpus() -> AbstractContextManager[None]:
    """The first call imports them, which a cold start must pay for."""
    return streamschool.virtual_gpus()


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


def five_steps(model: torch.nn.Module, optimizer: torch.optim.Optimizer, device: str) -> float:
    start = time.process_time()
    tokens = torch.randint(_SMALL["vocab_size"], (2, 32), device=device)
    for _ in range(5):
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if device == "cuda":
        torch.cuda.synchronize()
    return time.process_time() - start


def cold_and_warm(name: str, tool: str) -> tuple[float, float]:
    """In a fresh process: a whole block that moves the model and takes five steps, and five later steps."""
    import transformers

    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    kind, options = getattr(transformers, MODELS[name][0]), MODELS[name][1]
    device, fake = "cuda" if tool == "virtual" else "cpu", FakeTensorMode()
    setting = {"plain": nullcontext, "virtual": virtual_gpus, "fake": lambda: fake}[tool]
    with fake if tool == "fake" else nullcontext():
        model = kind(kind.config_class(**options))

    def train(rounds: int) -> list[float]:
        with setting():
            if tool == "virtual":
                model.cuda()
            optimizer = torch.optim.AdamW(model.parameters(), foreach=tool != "fake")
            return [five_steps(model, optimizer, device) for _ in range(rounds)]

    gc.collect()
    start = time.process_time()
    train(1)
    return time.process_time() - start, statistics.median(train(1 + ROUNDS)[1:])


def compare_models() -> None:
    tools = "plain", "virtual", "fake"
    row("seconds for five steps of AdamW", [*tools])
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for name in MODELS:
            runs = [list(pool.map(partial(cold_and_warm, name), tools)) for _ in range(ROUNDS)]
            for at, state in enumerate(["cold", "warm"]):
                times = [statistics.median(run[at] for run in tool) for tool in zip(*runs, strict=True)]
                row(f"{name}, {state}", [f"{seconds:.2f}" for seconds in times])


def compare_operators() -> None:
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
    parts = {"operators": compare_operators, "models": compare_models}
    for part in sys.argv[1:] or parts:
        parts[part]()
