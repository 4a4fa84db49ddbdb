"""Lesson 13's props: a model in stages whose passes have a known cost, and a training step to watch."""

import os
from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.profiler import record_function

from streamschool import virtual
from streamschool.internals.patches import patched
from streamschool.internals.sleep import busy
from streamschool.ranks import RankError, Ranks, rank_device
from streamschool.recording import record
from streamschool.trace.model import Trace
from streamschool.trace.steps import Op
from streamschool.virtual.distributed import nccl

SHAPE = (2, 8)  # of a microbatch, and of every message
SLOT_MS = 100  # a forward pass takes one slot, and a backward pass two
STORED_BYTES = 1 << 20  # what a forward pass keeps for its backward pass

# Each new group would print a long warning, whose content the lesson explains.
os.environ.setdefault("TORCH_NCCL_SHOW_EAGER_INIT_P2P_SERIALIZATION_WARNING", "false")

# Runs one step, given this rank's layers, the whole batch, its targets and the number of microbatches.
TrainingStep = Callable[["Layers", Tensor, Tensor, int], object]


class Layers(nn.Module):
    """One stage of the model. `passes` lists what it has run, as "F0", "F1", "B0" and so on."""

    def __init__(self, stage: int, slots: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(_random(stage, SHAPE[1], SHAPE[1]) / 2)
        self.slots, self.passes = slots, list[str]()

    def forward(self, x: Tensor) -> Tensor:
        return _Cost.apply(torch.tanh(x @ self.weight), self)

    def spend(self, name: str, slots: int) -> None:
        """The host keeps in step with the GPU, so that allocations show beside the pass that makes them."""
        self.passes.append(name)
        if virtual.is_active():
            with record_function(name):
                busy(SLOT_MS * slots * self.slots)
            torch.cuda.current_stream().synchronize()


class _Cost(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layers: Layers) -> Tensor:
        ctx.layers, ctx.number = layers, sum(name[0] == "F" for name in layers.passes)
        layers.spend(f"F{ctx.number}", 1)
        ctx.save_for_backward(x.new_empty(STORED_BYTES, dtype=torch.uint8))
        return x.clone()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:  # type: ignore[override]
        ctx.layers.spend(f"B{ctx.number}", 2)
        return grad, None


class Run(NamedTuple):
    """What one step did. Each list has an item for each rank; only virtual ranks have traces."""

    passes: list[list[str]]
    gradients: list[Tensor | None]
    traces: list[Trace]

    @property
    def stored(self) -> list[int]:
        """The most microbatches that were between their forward and their backward pass."""
        return [
            max(accumulate(1 if name[0] == "F" else -1 for name in mine), default=0) for mine in self.passes
        ]

    @property
    def peak_mib(self) -> list[int]:
        return [max(sample.allocated for sample in trace.memory) >> 20 for trace in self.traces]

    @property
    def slots(self) -> int:
        """The step's length on the simulated clock. The first stage begins it and ends it."""
        end = max(op.end or 0 for op in self.traces[0].steps if isinstance(op, Op))
        return round(1000 * end / SLOT_MS)

    @property
    def outline(self) -> list[Trace]:
        """The traces with one step for each pass, and without tiny kernels or messages before the first."""
        return [
            replace(trace, steps=list(filter(None, map(_outlined, trace.steps)))) for trace in self.traces
        ]


def _outlined(step: object) -> Op | None:
    if isinstance(step, Op) and step.kind == "sleep" and step.site.phase:
        return replace(step, name=step.site.phase.label, kind="compute")
    if isinstance(step, Op) and step.collective:
        is_greeting = step.collective.peer is not None and 1000 * (step.end or 0) < SLOT_MS / 2
        return None if is_greeting else step
    return None


def run_step(ranks: Ranks, step: TrainingStep, count: int, slow_stage: int | None = None) -> Run:
    """Train on `count` microbatches. On virtual ranks no send is buffered, as if each were large."""

    def on_rank(rank: int, stages: int) -> tuple[list[str], Tensor | None, Trace | None]:
        layers = Layers(rank, 2 if rank == slow_stage else 1).to(rank_device())
        batch, targets = (tensor.to(rank_device()) for tensor in _data(count))
        trace = None

        def whole_step() -> None:
            dist.barrier()
            step(layers, batch, targets, count)
            batch.clone()  # stands for whatever the caller does next

        if virtual.is_active():
            connect(rank, stages)
            torch.cuda.empty_cache()
            with patched([(nccl, "BUFFERED_BYTES", 0)]):
                trace = record(whole_step)
        else:
            step(layers, batch, targets, count)
        return layers.passes, layers.weight.grad, trace

    passes, gradients, traces = zip(*ranks.run(on_rank), strict=True)
    return Run(list(passes), list(gradients), list(filter(None, traces)))


def try_out(ranks: Ranks, patience: float, program: Callable[..., Any], *args: Any) -> Any:
    """Show and return what connected ranks give, or "deadlock" if they wait for each other for too long."""
    ranks.run(connect)
    usual, ranks.timeout = ranks.timeout, patience * (3 if ranks.device == "cuda" else 1)
    try:
        outcome: Any = ranks.run(program, *args)
        print(f"The ranks return {outcome}.")
    except RankError as error:
        if "wait for each other" not in str(error):
            raise
        outcome = "deadlock"
        print(_who_waits(error))
    finally:
        ranks.timeout = usual
    return outcome


def _who_waits(error: RankError) -> str:
    """A report without its tables and stacks."""
    headline, *rest = str(error).split("\n\n")
    return "\n".join(
        [headline.partition(". ")[0] + ".", *(part for part in rest if part.startswith("Who waits"))]
    )


def ranks_without_device_id() -> Ranks:
    """Two virtual ranks whose group was made without `device_id=`, which `Ranks` always passes."""
    ranks = Ranks(2, "virtual", backend="nccl-legacy")
    ranks.run(lambda *_: setattr(dist.group.WORLD, "bound_device_id", None))
    return ranks


def connect(rank: int, stages: int) -> None:
    """Greet the neighbours, as on NCCL the first message each way blocks the host."""
    greeting = torch.zeros(1, device=rank_device())
    for source, target in (rank - 1, rank + 1), (rank + 1, rank - 1):
        if 0 <= source < stages:
            dist.recv(greeting, source)
        if 0 <= target < stages:
            dist.send(greeting, target)
    dist.barrier()


def gradients_in_one_process(stages: int, count: int) -> list[Tensor | None]:
    """Of the whole model on the whole batch, with no pipeline."""
    model, (batch, targets) = [Layers(stage) for stage in range(stages)], _data(count)
    nn.functional.mse_loss(nn.Sequential(*model)(batch), targets).backward()
    return [layers.weight.grad for layers in model]


def _data(count: int) -> tuple[Tensor, ...]:
    return _random(100, 2, count * SHAPE[0], SHAPE[1]).unbind()


def _random(seed: int, *shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))
