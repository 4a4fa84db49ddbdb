"""Measure launches and pools, and judge code that should do its work by replaying a CUDA graph."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch

from streamschool.checker import Report
from streamschool.course import checks
from streamschool.course.kit.feedback import visible_line
from streamschool.internals.patches import patched
from streamschool.trace.steps import Op, Site
from streamschool.virtual.shim.graphs import Graph


def launches(ops: list[Op]) -> int:
    """On virtual GPUs, the kernels of one replay are issued at the same moment, and no others are."""
    return len({op.issued for op in ops if not op.lane.is_host})


def pool_bytes(*graphs: torch.cuda.CUDAGraph) -> int:
    """What the graphs' private pools have taken from CUDA."""
    pools = {graph.pool() for graph in graphs}
    return sum(s["total_size"] for s in torch.cuda.memory_snapshot() if s["segment_pool_id"] in pools)


def only_moves(op: Op) -> bool:
    """Whether it copies or fills, and computes nothing."""
    fills = all(access.writes for access in op.accesses) and not op.name.endswith("_")
    return op.kind == "copy" or fills or op.name in ("fill_", "zero_", "clone", "cat", "_foreach_copy_")


def soil_free_blocks() -> None:
    """Fill the small blocks that `empty` will return with NaN, whose bits are also a huge integer."""
    blocks = [torch.full((128,), torch.nan, device="cuda") for _ in range(64)]
    blocks.clear()


def rehearse(program: Callable[..., Any], *inputs: Sequence[float]) -> Report:
    """As `checks.rehearse`, for a program whose graphs should all exist by now, with their tensors."""

    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise AssertionError(
            "It captures during a call, and a capture blocks the host. Capture once, beforehand."
        )

    with patched([(Graph, "capture_begin", refuse)]):
        report = checks.rehearse(program, *inputs)
    assert not any(gap.startswith("A use after free") for gap in report.unseen), (
        "A replay uses a tensor that has been freed. Was a static input or a weight replaced, "
        "or does nothing keep it alive?"
    )
    for op in report.ops():
        if op.captured and op.captured.source:  # feedback never points into the check
            op.captured = Site(visible_line([op.captured.source]))
    return report
