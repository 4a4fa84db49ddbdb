"""Plumbing of the all-gather lesson: count what a method does, and fit a line to a size sweep."""

from collections.abc import Sequence

import numpy as np
import torch
from torch.autograd import DeviceType

from streamschool.collectives import Workload
from streamschool.collectives.workload import Method
from streamschool.internals.tracing import quiet_profile


def count_costs(method: Method, workload: Workload) -> dict[str, int]:
    """The launches, copies and bytes of temporaries that torch's profiler sees in one call on this rank."""
    on_gpu = workload.shards[0].is_cuda
    method(workload.shards, workload.outputs)
    if on_gpu:
        torch.cuda.synchronize()  # so that the warm-up's kernels are not counted
    with quiet_profile(use_device="cuda" if on_gpu else None, profile_memory=True) as profiler:
        method(workload.shards, workload.outputs)
    events = profiler.function_events
    if on_gpu:
        names = [e.name for e in events if e.device_type == DeviceType.CUDA and not e.is_user_annotation]
        launches = sum(name.startswith("ncclDevKernel") for name in names)
        copies = len(names) - launches
    else:
        launches = sum(event.name.startswith("gloo:") for event in events)
        copies = sum(event.name in ("aten::copy_", "aten::cat") for event in events)
    changes = [event.nbytes() for event in profiler.kineto_results.events() if event.name() == "[memory]"]
    return {"launches": launches, "copies": copies, "temporary bytes": sum(n for n in changes if n > 0)}


def fit_latency_and_bandwidth(nbytes: Sequence[int], seconds: Sequence[float]) -> tuple[float, float]:
    """Fit `seconds = latency + nbytes / bandwidth`, by relative error so that small sizes count as much.

    It searches over the size at which both terms are equal, which keeps them positive on noisy timings.
    """
    knees = np.geomspace(min(nbytes) / 100, max(nbytes) * 100, 1000)
    log_latencies = np.log(seconds) - np.log1p(np.asarray(nbytes) / knees[:, None])
    best = log_latencies.var(axis=1).argmin()
    latency = float(np.exp(log_latencies[best].mean()))
    return latency, float(knees[best]) / latency
