"""Turn the observer's notes into the steps of a trace. Nothing here needs a GPU."""

from collections import defaultdict, deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from streamschool.trace.cuda.blocks import Block, Entry
from streamschool.trace.cuda.signals import Call, Signal
from streamschool.trace.log import HOST, Log
from streamschool.trace.model import Alloc, Free, Lane, Mark, Op, RecordStream, Source, Wait

# Futures, process groups and autograd follow a wait with `recordStream`. These waits never do.
_PLAIN_WAITS = frozenset({"wait_stream", "wait_event", "work.wait"})
_VIA_OF_OPERATOR = {"_local_scalar_dense": "item", "_to_copy": "blocking copy", "copy_": "blocking copy"}


class Launch(NamedTuple):
    """The host launched the kernels of `op` between these times."""

    op: Op
    begin: float
    end: float


class Translator:
    def __init__(self, log: Log, entries: dict[tuple[str, int], deque[Entry]]) -> None:
        self.log = log
        self.launches: list[Launch] = []
        self._entries = entries
        self._marks: dict[Any, Mark] = {}  # by event or token
        self._waited: set[Mark] = set()
        self._streams: dict[Lane, bool] = {}  # whether it has had work since the host waited for its device
        self._blocks: dict[int, Block] = defaultdict(Block)
        self._last_hidden_wait: dict[Lane, int] = {}
        self._staged: dict[Lane, deque[tuple[Call, Mark]]] = defaultdict(deque)
        self._busy_workers: dict[Call, Lane] = {}
        self._last_seen: dict[Lane, float] = {}

    def translate(self, notes: Iterable[Call | Signal]) -> None:
        for note in notes:
            if type(note) is not Call:
                self._signal(note)  # type: ignore[arg-type]
            elif note.runs_on == "staging":
                self._stage(note)
            elif note.runs_on == "worker":
                self._hand_to_worker(note)
            elif note.inside or note.op.kind == "collective":
                self._synchronising_call(note)
            else:
                self._run(note.op, note.blocks, note.returned)
        for lane, staged in self._staged.items():  # nobody waited for these, but they will be copied back
            while staged:
                op = staged[0][0].op
                self._copy_back(
                    _signal_at(op, lane)._replace(host=self.log.lane("late", "cpu", "worker thread"))
                )

    # Operators

    def _run(self, op: Op, blocks: list[int], returned: float) -> None:
        self.log.trace.steps.append(op)
        self.launches.append(Launch(op, op.issued, returned))
        lane = op.lane
        self._streams[lane] = True
        for address in blocks:
            self._blocks[address].users.add(lane)

    def _synchronising_call(self, call: Call) -> None:
        """An operator that made a stream wait ran on that stream, straight after the wait."""
        op, inside = call.op, [self._name_after(call.op, signal) for signal in call.inside]
        waits = [index for index, signal in enumerate(inside) if signal.what == "wait"]
        launch = waits[0] + 1 if waits else 0
        for signal in inside[:launch]:
            self._signal(signal)
        is_aside = bool(waits) and op.kind == "collective"
        if waits:
            op.lane = inside[launch - 1].lane
        self._run(op, call.blocks, call.returned)
        end = None
        for signal in inside[launch:]:
            self._signal(signal)
            if end is None and signal.what == "record" and signal.lane == op.lane:
                end = self._marks[call] = self._marks[signal.subject]
        if is_aside:
            for address in call.blocks:
                self._blocks[address].stashes.append((op.lane, end))

    @staticmethod
    def _name_after(op: Op, signal: Signal) -> Signal:
        return signal._replace(
            via="collective" if op.kind == "collective" else _VIA_OF_OPERATOR.get(op.name, op.name)
        )

    # Gloo

    def _stage(self, call: Call) -> None:
        """Gloo copies CUDA tensors out on one stream. A worker thread later copies the results back."""
        op, lanes = call.op, [signal.lane for signal in call.inside if signal.what == "wait"]
        if not lanes:
            self._synchronising_call(call)
            return
        for signal in call.inside:
            self._signal(self._name_after(op, signal))
        inputs = [touch for touch in op.accesses if not touch.writes] or op.accesses
        reads = tuple(touch._replace(writes=False) for touch in inputs)
        self._run(
            replace(op, lane=lanes[0], name=f"{op.name}: copy out", accesses=reads),
            call.blocks,
            call.returned,
        )
        self._staged[lanes[-1]].append((call, self._mark(_signal_at(op, op.host))))

    def _copy_back(self, signal: Signal) -> None:
        """The worker is about to record the event that follows its copy."""
        call, handed_over = self._staged[signal.lane].popleft()
        op, worker = call.op, signal.host
        began = min(max(self._last_seen.get(worker, 0.0), call.returned), signal.time)
        at_worker = _signal_at(op, worker)._replace(host=worker, time=began)
        self._wait(at_worker, handed_over)
        self._run(replace(op, lane=worker, host=worker, issued=began, accesses=()), [], signal.time)
        writes = tuple(touch for touch in op.accesses if touch.writes)
        back = replace(
            op, lane=signal.lane, host=worker, issued=began, name=f"{op.name}: copy back", accesses=writes
        )
        self._run(back, call.blocks, signal.time)
        self._marks[call] = self._mark(at_worker._replace(time=signal.time))

    def _hand_to_worker(self, call: Call) -> None:
        """Collectives on CPU tensors may run side by side, so each has a lane until it is waited for."""
        op, busy = call.op, set(self._busy_workers.values())
        lanes = (self.log.lane(("gloo", number), "cpu", "Gloo thread") for number in range(len(busy) + 1))
        op.lane = self._busy_workers[call] = next(lane for lane in lanes if lane not in busy)
        self._run(op, [], call.returned)
        self._marks[call] = self._mark(_signal_at(op, op.lane))

    # Signals

    def _signal(self, signal: Signal) -> None:
        what = signal.what
        if what == "alloc" or what == "free":
            self._alloc_or_free(signal)
            return
        if signal.host != HOST and signal.source is None and not signal.via.startswith("future"):
            signal = signal._replace(via="collective")
        if what == "record":
            if signal.host != HOST and self._staged.get(signal.lane):
                self._copy_back(signal)
            self._marks[signal.subject] = self._mark(signal)
        elif what == "post":
            self._marks[signal.subject] = self._mark(signal)
        elif what == "record_stream":
            self._record_stream(signal)
        elif what == "stream_sync":
            self._wait(signal._replace(lane=signal.host), self._mark(signal))
        elif what == "device_sync":
            self._wait_for_device(signal)
        elif (mark := self._marks.get(signal.subject)) is not None:  # else it was before the run
            self._busy_workers.pop(signal.subject, None)
            if what == "wait":
                self._waited.add(mark)
                if signal.via not in _PLAIN_WAITS:
                    self._last_hidden_wait[signal.lane] = len(self.log.trace.steps)
            if signal.via != "future.callback" or what == "wait" or mark.lane != signal.host:
                self._wait(signal if what == "wait" else signal._replace(lane=signal.host), mark)
        self._last_seen[signal.host] = signal.time

    def _mark(self, signal: Signal) -> Mark:
        self._streams[signal.lane] = True
        return self.log.add(Mark(**_place(signal), via=signal.via))

    def _wait(self, signal: Signal, mark: Mark) -> None:
        self._streams[signal.lane] = True
        self.log.add(Wait(**_place(signal), mark=mark, via=signal.via))

    def _wait_for_device(self, signal: Signal) -> None:
        is_main = signal.host == HOST
        for lane, has_news in list(self._streams.items()):
            if lane.device == signal.lane.device and (has_news or not is_main):
                self._wait(signal._replace(lane=signal.host), self._mark(signal._replace(lane=lane)))
                self._streams[lane] = not is_main

    # Memory

    def _alloc_or_free(self, signal: Signal) -> None:
        what, address, _, _, host, source, time = signal
        queue = self._entries.get((what, address))
        if not queue:
            self.log.unseen("allocations and frees that are missing from the allocator's history")
            return
        entry, steps = queue.popleft(), self.log.trace.steps
        if entry.after_release:
            self._wait_for_device(signal._replace(lane=entry.owner, via="cudaFree"))
        if what == "alloc":
            alloc = _alloc(address, entry, source, time)
            self._blocks[address] = Block(alloc, len(steps))
            steps.append(alloc)
            return
        block = self._blocks.pop(address, None) or Block()
        alloc = block.alloc or _alloc(address, entry, None, 0.0)
        if entry.deferred or block.stashes:
            for lane in sorted(self._protected(block, entry.deferred) - block.recorded - {entry.owner}):
                steps.append(RecordStream(lane=lane, host=host, source=source, issued=time, block=alloc))
        steps.append(Free(lane=entry.owner, host=host, source=source, issued=time, block=alloc))

    def _protected(self, block: Block, deferred: bool) -> set[Lane]:
        """The streams whose work on a block that is being freed C++ code has kept safe."""
        # NCCL holds a tensor until its work is waited for, or else until the work is seen to be finished.
        lanes = {lane for lane, end in block.stashes if end not in self._waited}
        if deferred:
            lanes |= {lane for lane in block.users if self._last_hidden_wait.get(lane, -1) >= block.born}
        return lanes

    def _record_stream(self, signal: Signal) -> None:
        address, block = signal.subject, self._blocks[signal.subject]
        if block.alloc is None and (queue := self._entries.get(("free", address))):
            block.alloc = _alloc(address, queue[0], None, 0.0)
        if block.alloc is not None:  # else it is older than the run and outlives it
            block.recorded.add(signal.lane)
            self.log.add(RecordStream(**_place(signal), block=block.alloc))


def _alloc(address: int, entry: Entry, source: Source | None, time: float) -> Alloc:
    lane, nbytes = entry.owner, entry.nbytes
    return Alloc(
        lane=lane, host=HOST, source=source, issued=time, device=lane.device, address=address, nbytes=nbytes
    )


def _place(signal: Signal) -> dict[str, Any]:
    return {"lane": signal.lane, "host": signal.host, "source": signal.source, "issued": signal.time}


def _signal_at(op: Op, lane: Lane) -> Signal:
    return Signal("post", None, lane, "collective", op.host, op.source, op.issued)
