"""How long a picture takes to draw, and a widget to redraw (the goal is 200 ms).

    python benchmarks/pictures.py

A redraw runs from the change of a control's value to the new PNG's being handed to the widget. It includes
the simulation behind the picture, and leaves out the browser.
"""

import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle

import torch

from streamschool import draw, record, virtual_gpus
from streamschool.course.kit import busy
from streamschool.trace.model import Trace

REPEATS = 9


def pipeline(batches: int, load_ms: float = 30) -> Trace:
    def run() -> None:
        consumer, producer = torch.cuda.current_stream(), torch.cuda.Stream()
        for _ in range(batches):
            with torch.cuda.stream(producer):
                busy(load_ms)  # load
                batch = torch.ones(1024, device="cuda")
            consumer.wait_stream(producer)
            batch.record_stream(consumer)
            batch.sum()
            busy(20)  # train
        torch.cuda.synchronize()

    with virtual_gpus(1):
        return record(run)


def mover(explorer: draw.Explorer) -> Callable[[], object]:
    """A function that moves the widget's control each time it is called."""
    (control,) = explorer.controls.values()
    values = cycle([control.value + 1, control.value])

    def move() -> object:
        control.value = next(values)
        return explorer.picture

    return move


def compare(load_ms: int) -> draw.Picture:
    return draw.timeline({"chosen": pipeline(3, load_ms), "reference": pipeline(3)})


def measure(name: str, action: Callable[[], object]) -> dict[str, object]:
    times, cpu = [], time.process_time()
    for _ in range(REPEATS):
        began = time.perf_counter()
        picture = action()
        times.append((time.perf_counter() - began) * 1000)
    assert isinstance(picture, draw.Picture)
    return {
        "what": name,
        "median ms": statistics.median(times),
        "worst ms": max(times),
        "mean CPU ms": (time.process_time() - cpu) * 1000 / REPEATS,
        "PNG": len(picture.png),
    }


def main() -> None:
    actions = {"redraw: simulate and draw two timelines": mover(draw.explore(compare, load_ms=range(10, 99)))}
    for trace in map(pipeline, (2, 90, 900, 9000)):
        size = f"{len(trace.steps):,} steps"
        actions[f"redraw: step through {size}"] = mover(draw.step_through(trace, start=-2))
        actions[f"timeline of {size}"] = partial(draw.timeline, trace)
        actions[f"memory of {size}"] = partial(draw.memory, trace)
    samples = {f"series {s}": {f"group {g}": range(g + s, 50) for g in range(6)} for s in range(3)}
    actions["18 bars"] = partial(draw.bars, samples, title="", unit="ms", label="simulated")
    for points in (20, 100_000):
        curves = {f"series {s}": (range(points), [x * s % 97 for x in range(points)]) for s in (1, 2, 3)}
        actions[f"3 lines of {points:,} points"] = partial(
            draw.lines, curves, title="", x="x", y="y", label="simulated"
        )
    print(draw.table((measure(name, action) for name, action in actions.items()), formats={"PNG": "bytes"}))


if __name__ == "__main__":
    main()
