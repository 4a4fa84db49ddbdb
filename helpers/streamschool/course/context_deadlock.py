"""A model of the deadlock between creating a CUDA context and a peer's NCCL kernel (PyTorch PR 48500)."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

COLLECTIVES = 2


@dataclass
class Process:
    """Process `rank` keeps its tensors on GPU `rank`."""

    rank: int
    visible: set[int]
    contexts: set[int]
    launched: int = 0
    needs: int | None = None  # the GPU on which it is creating a context
    callback_streams: set[int] = field(default_factory=set)

    @property
    def value_devices(self) -> set[int]:
        return {self.rank}


@dataclass(frozen=True)
class Design:
    """Where a callback gets fresh streams, and how the processes are started."""

    streams_on: Callable[[Process], Iterable[int]]
    hide_other_gpus: bool = False
    contexts_at_start: bool = False
    cost: str = ""

    def start(self, rank: int, gpus: int, used_neighbour: bool) -> Process:
        visible = {rank} if self.hide_other_gpus else set(range(gpus))
        used = {rank, (rank + 1) % gpus} if used_neighbour else {rank}
        return Process(rank, visible, set(visible) if self.contexts_at_start else used & visible)


@dataclass
class Outcome:
    """The processes when none could move any more."""

    processes: list[Process]
    cost: str
    label = "simulated by a model of contexts and NCCL kernels"

    @property
    def context_count(self) -> int:
        return sum(len(process.contexts) for process in self.processes)

    @property
    def cycle(self) -> list[str]:
        """Each of these waits for the next, and the last for the first. Empty if all processes finished."""
        last = min(self.processes, key=lambda process: process.launched)
        if last.needs is None:
            return []
        return [
            f"process {last.rank}, creating a context on GPU {last.needs}",
            f"process {last.needs}'s all-reduce {last.launched + 1}, running on GPU {last.needs}",
            f"process {last.rank}'s all-reduce {last.launched + 1}, not launched yet",
        ]


def simulate(design: Design, gpus: int = 2, used_neighbour: bool = False) -> Outcome:
    """Run one process on each GPU, the highest rank first, until none can move."""
    processes = [design.start(rank, gpus, used_neighbour) for rank in range(gpus)]

    def kernel_is_running(gpu: int) -> bool:  # fact 2
        return any(peer.launched < processes[gpu].launched for peer in processes)

    def program(process: Process) -> Iterator[bool]:  # yields whether it moved
        for _ in range(COLLECTIVES):
            process.launched += 1  # the all-reduce; its callback runs at once
            process.callback_streams = set(design.streams_on(process))
            for gpu in sorted(process.callback_streams - process.contexts):
                process.needs = gpu
                yield True
                while kernel_is_running(gpu):  # fact 1
                    yield False
                process.contexts.add(gpu)
                process.needs = None
            yield True

    programs = [program(process) for process in reversed(processes)]
    while any(next(steps, False) for steps in programs):
        pass
    return Outcome(processes, design.cost)
