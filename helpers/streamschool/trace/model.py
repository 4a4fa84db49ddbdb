"""The event log of a run, the same for real CUDA and virtual GPUs.

`Trace.steps` is in the order that the host issued them. Three rules give the happens-before order:

1. The steps of one lane run in order.
2. A step starts after everything that its host thread had done, or waited for, when it issued the step.
3. What follows a `Wait` on its lane starts after everything before the `Mark` on the mark's lane.

Every way of synchronising is written as a `Mark` and a `Wait`: events, `wait_stream`, `synchronize`, a query
that returned True, a blocking copy, `work.wait()`, a future, and the allocator's own events.
Times are in seconds from the start of the trace.
"""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Literal, NamedTuple

# What pictures and reports call the operators and waits whose own names would puzzle a reader.
PLAINER = {"_local_scalar_dense": "item", "_to_copy": "copy", "blocking copy": "copy"}
# A host operator that stands for a write through a NumPy array. Its source is the line that made the array.
NUMPY_WRITE = "NumPy"


class Lane(NamedTuple):
    """A host thread or a stream. Names are unique within a trace."""

    name: str
    device: str  # "cpu" for a host thread, else "cuda:k"

    @property
    def is_host(self) -> bool:
        return self.device == "cpu"


class Source(NamedTuple):
    """The line of the user's code that issued a step."""

    file: str  # a path, or "Cell In[3]"
    line: int
    text: str


class Access(NamedTuple):
    """The bytes that an operator reads or writes through one tensor."""

    device: str
    address: int  # of the first element
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    itemsize: int
    writes: bool


@dataclass(slots=True, kw_only=True, eq=False)
class Step:
    lane: Lane  # where it runs
    host: Lane  # the thread that issued it
    source: Source | None
    issued: float
    start: float | None = None  # None where device times were not taken
    end: float | None = None


@dataclass(slots=True, kw_only=True, eq=False)
class Op(Step):
    """Work on a lane: a kernel, a copy, a collective, or something that the host computes."""

    name: str
    kind: Literal["compute", "copy", "collective", "sleep"]
    accesses: tuple[Access, ...] = ()


@dataclass(slots=True, kw_only=True, eq=False)
class Mark(Step):
    """A point on a lane that others can wait for, such as a recorded event."""

    via: str  # the call that made it: "event.record", "wait_stream", "future.set_result", ...


@dataclass(slots=True, kw_only=True, eq=False)
class Wait(Step):
    """The lane stops until `mark` is reached. On a host lane, the host blocks from `start` to `end`."""

    mark: Mark
    via: str  # "wait_event", "wait_stream", "synchronize", "item", "work.wait", "future.wait", ...


@dataclass(slots=True, kw_only=True, eq=False)
class Alloc(Step):
    """A block is handed out. `lane` owns it: a stream, or the host for CPU memory."""

    device: str
    address: int
    nbytes: int


@dataclass(slots=True, kw_only=True, eq=False)
class RecordStream(Step):
    """The allocator is told that `lane` uses the block."""

    block: Alloc


@dataclass(slots=True, kw_only=True, eq=False)
class Free(Step):
    """The last reference to a block is dropped. `lane` is its owner."""

    block: Alloc


class Memory(NamedTuple):
    """One device's bytes from `time` on. Pending blocks are freed but not yet reusable."""

    time: float
    device: str
    allocated: int
    pending: int
    reserved: int


@dataclass(eq=False)
class Trace:
    """What one run did. Memory that existed before the run has no `Alloc` among the steps."""

    simulated: bool
    hardware: str
    steps: list[Step] = field(default_factory=list)
    memory: list[Memory] = field(default_factory=list)
    unseen: list[str] = field(default_factory=list)  # what the recorder could not observe, in plain words
    result: Any = None

    def __repr__(self) -> str:
        return f"<Trace of {len(self.steps)} steps, {self.label}>"

    @property
    def label(self) -> str:
        """Where the trace came from, in the words that every result of the course carries."""
        return f"{'simulated' if self.simulated else 'measured'} on {self.hardware}"

    @property
    def lanes(self) -> list[Lane]:
        """Host threads, then each device's streams, in the order of first use."""
        used = dict.fromkeys(lane for step in self.steps for lane in (step.host, step.lane))
        return sorted(used, key=lambda lane: (not lane.is_host, lane.device))

    def to_perfetto(self, path: str | PathLike[str]) -> None:
        """Write a file that ui.perfetto.dev opens."""
        from streamschool.trace.perfetto import write_perfetto

        write_perfetto(self, path)

    def _repr_mimebundle_(self, **options: Any) -> Any:
        from streamschool.draw import timeline

        return timeline(self)._repr_mimebundle_(**options)
