"""The life of each block of CUDA memory, with the `recordStream` calls that C++ code made unseen."""

from collections import defaultdict
from dataclasses import dataclass, field

from streamschool.trace.cuda.history import Entries, Entry
from streamschool.trace.cuda.signals import Signal
from streamschool.trace.cuda.writer import Writer
from streamschool.trace.log import HOST
from streamschool.trace.model import Alloc, Free, Lane, Mark, RecordStream, Source

# Futures, process groups and autograd follow a wait with `recordStream`. These waits never do.
_PLAIN_WAITS = frozenset({"wait_stream", "wait_event", "work.wait"})


@dataclass(slots=True)
class Block:
    alloc: Alloc | None = None  # None at first for a block from before the run
    born: int = 0  # the number of steps before it
    recorded: tuple[Lane, ...] = ()
    stashes: dict[Lane, Mark | None] = field(default_factory=dict)  # NCCL's stream, and its last work's end


class Blocks:
    def __init__(self, writer: Writer, entries: Entries) -> None:
        self._writer, self._entries = writer, entries
        self._blocks: dict[int, Block] = defaultdict(Block)
        self._waited: set[Mark] = set()
        self._last_hidden_wait: dict[Lane, int] = {}

    def note_wait(self, signal: Signal, mark: Mark) -> None:
        self._waited.add(mark)
        if signal.via not in _PLAIN_WAITS:
            self._last_hidden_wait[signal.lane] = len(self._writer.steps)

    def stash(self, addresses: list[int], lane: Lane, end: Mark | None) -> None:
        """NCCL holds these until its work is waited for, or else until it sees the work finished."""
        for address in addresses:
            self._blocks[address].stashes[lane] = end

    def alloc(self, signal: Signal) -> None:
        if entry := self._next_entry(signal):
            alloc = _alloc(signal.subject, entry, signal.source, signal.time)
            self._blocks[signal.subject] = Block(alloc, len(self._writer.steps))
            self._writer.steps.append(alloc)

    def record_stream(self, signal: Signal) -> None:
        address, block = signal.subject, self._blocks[signal.subject]
        if block.alloc is None and (entries := self._entries.get(address)):
            block.alloc = _alloc(address, entries[0], None, 0.0)
        if block.alloc is not None:  # else it is older than the run and outlives it
            block.recorded += (signal.lane,) * (signal.lane not in block.recorded)
            self._record(signal, signal.lane, block.alloc)

    def free(self, signal: Signal) -> None:
        address = signal.subject
        block, users = self._blocks.pop(address, None) or Block(), self._writer.users.pop(address, ())
        if (entry := self._next_entry(signal)) is None:
            return
        alloc = block.alloc or _alloc(address, entry, None, 0.0)
        if entry.deferred or block.stashes:
            safe = {lane for lane, end in block.stashes.items() if end not in self._waited}
            suspects = {lane for lane, when in self._last_hidden_wait.items() if when >= block.born}
            if entry.lingered and not suspects and not block.recorded:
                safe.update(users)  # an extension's doing, or recorded before the run
            elif entry.deferred:  # the history does not say for whom
                safe |= suspects.intersection(users)
            for lane in sorted(safe - {entry.owner, *block.recorded}):
                self._record(signal, lane, alloc)
        free = Free(lane=entry.owner, host=HOST, source=signal.source, issued=signal.time, block=alloc)
        self._writer.steps.append(free)

    def _record(self, at: Signal, lane: Lane, alloc: Alloc) -> None:
        step = RecordStream(lane=lane, host=at.host, source=at.source, issued=at.time, block=alloc)
        self._writer.steps.append(step)

    def _next_entry(self, signal: Signal) -> Entry | None:
        entries = self._entries.get(signal.subject)
        if entries and entries[0].is_free != (signal.what == "free"):
            entries.popleft()  # the history begins a moment before the callbacks do
        if not entries:
            self._writer.log.unseen("allocations and frees that are missing from the allocator's history")
            return None
        entry = entries.popleft()
        if entry.after_release:
            self._writer.wait_for_device(signal._replace(lane=entry.owner, via="cudaFree"))
        return entry


def _alloc(address: int, entry: Entry, source: Source | None, time: float) -> Alloc:
    lane, size = entry.owner, entry.nbytes
    return Alloc(
        lane=lane, host=HOST, source=source, issued=time, device=lane.device, address=address, nbytes=size
    )
