"""Time DDP's training steps under several hooks."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from streamschool.course.ddp.workload import PHASES, Hook, Training, Workload
from streamschool.ranks import publish, rank_device


@dataclass
class Measurement:
    """One rank's steps under one hook."""

    batch_size: int
    ms: dict[str, list[float]] = field(default_factory=lambda: {part: [] for part in ("step", *PHASES)})
    peak_bytes: int | None = None  # allocated on the GPU

    def percentile(self, part: str, percent: float) -> float:
        return float(np.percentile(self.ms[part], percent))

    @property
    def samples_per_second(self) -> float:
        return self.batch_size / self.percentile("step", 50) * 1000


def time_hooks(
    rank: int, world_size: int, workload: Workload, hooks: Mapping[str, Hook], rounds: int, steps: int
) -> dict[str, Measurement]:
    """For `ranks.run`. The hooks take turns, so that drift hits all alike. Each turn is published when done.

    On a GPU the clock is the stream's own, read by events, so the host runs ahead as it does in training.
    """
    results = {name: Measurement(workload.batch_size) for name in hooks}
    for turn in range(rounds):
        for name in reversed(results) if turn % 2 else results:
            _time_steps(Training(workload, hooks[name]), steps, results[name])
            if rank == 0:
                publish(name)
    return results


def _time_steps(training: Training, steps: int, result: Measurement) -> None:
    on_gpu = rank_device().type == "cuda"
    dist.barrier()
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    training.step()  # which gives the host its head start
    timed = [training.step(_event if on_gpu else time.perf_counter) for _ in range(steps)]
    if on_gpu:
        torch.cuda.synchronize()
        result.peak_bytes = torch.cuda.max_memory_allocated()
    for readings in timed:
        result.ms["step"].append(_ms(readings[0], readings[-1]))
        for phase, (start, end) in zip(PHASES, pairwise(readings), strict=True):
            result.ms[phase].append(_ms(start, end))


def _event() -> torch.cuda.Event:
    return torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True))


def _ms(start: Any, end: Any) -> float:
    return (end - start) * 1000 if isinstance(start, float) else start.elapsed_time(end)
