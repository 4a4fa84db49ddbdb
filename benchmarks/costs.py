"""How far the virtual GPUs' `H100` costs are from that card's times.

    python benchmarks/costs.py [--measure]

The simulated times are the same on every machine. They stand beside those in costs.json, which `--measure`
records anew on a real GPU, with the same programs.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import nn

from streamschool.virtual import H100, virtual_gpus

RECORDED = Path(__file__).with_suffix(".json")
Step = Callable[[], object]


def small_copies() -> Step:
    shard, output = (torch.zeros(rows, 320, dtype=torch.bfloat16, device="cuda") for rows in (1, 2))
    return lambda: [output.view(2, 320).copy_(shard) for _ in range(256)]


def training(model: nn.Module, *shape: int) -> Step:
    batch, optimizer = (
        torch.ones(shape, device="cuda"),
        torch.optim.SGD(model.cuda().parameters(), foreach=True),
    )

    def step() -> None:
        optimizer.zero_grad()
        model(batch).sum().backward()
        optimizer.step()

    return step


def layers(count: int, width: int, rows: int) -> Step:
    parts = (part for _ in range(count) for part in (nn.Linear(width, width), nn.ReLU()))
    return training(nn.Sequential(*parts), rows, width)


def graphed(make: Callable[[], Step]) -> Step:
    step = make()
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        step()
    return lambda: (graph.replay(), step)  # the graph needs the step's tensors


def upload(mib: int, pinned: bool) -> Step:
    return partial(torch.ones(mib << 18, pin_memory=pinned).to, "cuda", non_blocking=True)


def pinning() -> Step:
    return torch.ones(2**24).pin_memory


def additions() -> Step:
    x = torch.zeros(2**25, device="cuda")
    return lambda: [(x + 1).shape for _ in range(8)]


def products(dtype: torch.dtype, checks: bool = False) -> Step:
    x = torch.randn(3072, 3072, device="cuda", dtype=dtype)

    def step() -> None:
        for _ in range(6):
            y = x @ x
            assert not (checks and y.isnan().any())

    return step


def reads() -> Step:
    x = torch.zeros(1, device="cuda")
    return lambda: [x.add_(1).item() for _ in range(100)]


def small_updates() -> Step:
    weights = torch.ones(128, 4, device="cuda").unbind()
    return lambda: [weight.sub_(0.1 * (weight.clamp(-1, 1) + 0.01 * weight)) for weight in weights]


def transformer(width: int, tokens: int) -> Step:
    layer = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0, batch_first=True)
    return training(nn.TransformerEncoder(layer, 4, enable_nested_tensor=False), 8, tokens, width)


def convolutions() -> Step:
    parts = (
        part for _ in range(8) for part in (nn.Conv2d(32, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU())
    )
    return training(nn.Sequential(*parts), 16, 32, 32, 32)


FITTED: dict[str, Callable[[], Step]] = {
    "256 small copies": small_copies,
    "The same as a CUDA graph": partial(graphed, small_copies),
    "A training step of 40 small layers": partial(layers, 40, 64, 32),
    "Eight additions to 128 MiB": additions,
    "Six products of 3,072 x 3,072 in float32": partial(products, torch.float32),
    "The same in bfloat16": partial(products, torch.bfloat16),
    "A pinned upload of 64 MiB": partial(upload, 64, True),
    "A pageable upload of 64 MiB": partial(upload, 64, False),
    "Pinning 64 MiB": pinning,
}
HELD_OUT: dict[str, Callable[[], Step]] = {
    "The step of 40 small layers as a CUDA graph": partial(graphed, partial(layers, 40, 64, 32)),
    "100 additions, each read with `.item()`": reads,
    "The bfloat16 products, with `isnan().any()` after each": partial(products, torch.bfloat16, True),
    "A pageable upload of 8 MiB": partial(upload, 8, False),
    "Five operators on each of 128 small tensors": small_updates,
    "A training step of four layers of width 2,048": partial(layers, 4, 2048, 4096),
    "Of a transformer of width 64": partial(transformer, 64, 32),
    "Of a transformer of width 512": partial(transformer, 512, 512),
    "Of eight small convolutions": convolutions,
}


def milliseconds(step: Step, repeats: int) -> float:
    """The median, after a warm-up."""
    times = []
    for _ in range(1 + repeats):
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
    return statistics.median(times[1:])


def measure() -> None:
    times = {name: round(milliseconds(make(), 25), 4) for name, make in (FITTED | HELD_OUT).items()}
    content = {"hardware": torch.cuda.get_device_name(), "torch": torch.__version__, "milliseconds": times}
    RECORDED.write_text(json.dumps(content, indent=1) + "\n")


def compare() -> None:
    recorded = json.loads(RECORDED.read_bytes())
    print(f"Recorded on {recorded['hardware']}, with torch {recorded['torch']}.")
    for title, programs in ("Fitted", FITTED), ("Held out", HELD_OUT):
        print(f"\n| {title}, ms | Recorded | Simulated | Error |\n|---|---|---|---|")
        for name, make in programs.items():
            with virtual_gpus(costs=H100):
                simulated, measured = milliseconds(make(), 1), recorded["milliseconds"][name]
            print(f"| {name} | {measured:.3g} | {simulated:.3g} | {simulated / measured - 1:+.0%} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--measure", action="store_true")
    measure() if parser.parse_args().measure else compare()
