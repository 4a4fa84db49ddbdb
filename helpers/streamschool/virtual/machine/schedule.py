"""The virtual clock: queues of deferred tasks, carried out in the order of their simulated times."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Iterator
from concurrent import futures
from dataclasses import dataclass, field
from functools import partial
from heapq import heappop, heappush
from random import Random
from typing import Any

from streamschool.internals import settings
from streamschool.internals.modes import plain_torch
from streamschool.trace.steps import Role, Site, Step
from streamschool.virtual.errors import DeadlockError

PATIENCE = 0.05  # seconds for a peer, before it is suspected of waiting for this process
BATCH = 256  # brief kernels that are computed in one go
BRIEF_BYTES = 1 << 20


class _Brief(partial):
    """Work that may be computed some time after it takes effect, as only later tasks could tell."""

    __slots__ = ()


def device_work(nbytes: int, function: Callable[..., Any], /, *args: Any) -> Callable[[], Any]:
    """A task's `run` that touches that many bytes of GPU memory, and nothing that the host can see.

    Small ones are computed in batches: taking turns with Python would empty the processor's caches each time.
    """
    return (_Brief if nbytes <= BRIEF_BYTES else partial)(function, *args)


@dataclass(slots=True, eq=False)
class Timeline:
    """A stream, or a host thread if `device` is None. Its tasks run one after another."""

    name: str
    device: int | None
    role: Role
    priority: int = 0
    id: int = 0  # as `Stream.stream_id`
    time: float = 0.0  # when its last finished task ended; a host thread's clock
    tasks: deque["Task"] = field(default_factory=deque, repr=False)
    failed_polls: int = 0
    pace: float | None = None  # how slow an explored schedule makes it

    @property
    def cuda_stream(self) -> int:
        """A made-up handle, which is 0 for a default stream."""
        return self.id and (self.device or 0) << 24 | self.id << 4


@dataclass(slots=True, eq=False)
class Task:
    """A kernel or copy (it has `run`), a wait (it has `awaits`), or a mark (it has neither).

    An external task ends when another process lets it: `run(start)` begins the exchange, and returns a
    function that blocks for the other process and gives the time of the end.
    """

    timeline: Timeline
    name: str
    site: Site
    issued: float
    duration: float = 0.0
    run: Callable[..., Any] | None = None
    awaits: "Task | None" = None
    external: bool = False
    step: Step | None = None
    tracer: object = None  # which has that step
    order: int = 0
    start: float | None = None
    end: float | None = None
    waiters: tuple[Timeline, ...] = ()
    settings: tuple[Any, ...] = ()  # torch's global ones at its launch, if they have since changed

    def __str__(self) -> str:
        source = self.site.source
        return f"{self.name} at {source.file}:{source.line}" if source else f"{self.name}"


class Schedule:
    """A task takes effect all at once, at its end.

    Tasks that overlap in time take effect latest-issued first. That is legal, as nothing orders them, and it
    is the opposite of what the program's text suggests, so a race gives a wrong value. With `random`, the
    streams' speeds, the delays and that order all vary.
    """

    def __init__(self) -> None:
        self.random: Random | None = None
        self.running: list[tuple[float, int, Task]] = []  # a heap of each timeline's first task, by its end
        self.unposted: dict[Task, None] = {}  # external tasks that have not begun
        self.posted: dict[Task, Callable[[], float]] = {}
        self.fault: tuple[Task, Exception] | None = None  # the first kernel that failed
        self.on_end: Callable[[Task], None] | None = None
        self._due: deque[tuple[Task, Callable[[], Any]]] = deque()  # in the order of their effects
        self._orders = itertools.count()

    def submit(self, task: Task) -> Task:
        task.order = next(self._orders)

        if task.external:
            self.unposted[task] = None
        queue = task.timeline.tasks
        queue.append(task)
        if len(queue) == 1:
            self._start(task)
        return task

    def advance(self, time: float) -> None:
        """Carry out everything that ends by `time`."""
        while self.running and self.running[0][0] <= time:
            self._step()

    def reached(self, task: Task, time: float) -> bool:
        """Whether `task` has ended by `time`. Asking may block for another process."""
        self.advance(time)
        while task.end is None and (blocker := self._blocker(task)) in self.posted:
            self._finish_external(blocker, task)
            self.advance(time)
        return task.end is not None and task.end <= time

    def complete(self, task: Task) -> float:
        """Let time pass until `task` has ended, and return when it did.

        It first learns when the exchanges that it needs will end, so that no later kernel overtakes them.
        """
        while task.end is None:
            if external := self._external_before(task):
                self._finish_external(external, task)
            else:
                self._step_towards(task)
        return task.end

    def drain(self) -> None:
        """Carry out everything, external tasks too."""
        while self.posted or self.running:
            if self.posted:
                self.complete(next(iter(self.posted)))
            else:
                self._step()

    def catch_up(self) -> None:
        """Compute what has taken effect. Call it before anything but a task looks at a GPU's bytes."""
        if not self._due:
            return
        with plain_torch():
            while self._due:
                task, run = self._due.popleft()
                try:
                    run()
                except Exception as error:
                    self.fault = self.fault or (task, error)

    def abandon(self, wait: Task) -> None:
        """End a host's wait that an exception has cut short."""
        if wait.end is None and wait.awaits:
            wait.awaits.waiters = tuple(other for other in wait.awaits.waiters if other is not wait.timeline)
            self.running[:] = sorted(entry for entry in self.running if entry[2] is not wait)
            self._end(wait, wait.issued)

    def _start(self, task: Task) -> None:
        timeline = task.timeline
        task.start = start = max(timeline.time, task.issued)
        if task.awaits is None:
            if self.random and task.run and not task.external:
                self._vary(task, self.random)
            end = task.start + task.duration
        elif task.awaits.end is None:
            task.awaits.waiters += (timeline,)
            return
        else:
            end = max(start, task.awaits.end)
        heappush(self.running, (end, task.order, task))

    def _vary(self, task: Task, random: Random) -> None:
        timeline = task.timeline
        timeline.pace = timeline.pace or 2 ** random.uniform(-6, 3)
        task.duration *= timeline.pace * 2 ** random.uniform(-2, 2)
        if task.start is not None and random.random() < 0.1:
            task.start += 10 ** random.uniform(-5, -2)

    def _step(self) -> None:
        if self.running[0][2].external:  # while it is still queued, in case of an interrupt
            self.catch_up()
        end, _, task = heappop(self.running)
        if task.external and task.run:
            del self.unposted[task]
            with plain_torch():
                self.posted[task] = task.run(end)
            return
        if task.run:
            if self.running:
                self._overtake(task, end)
            self._take_effect(task)
        self._end(task, end)

    def _overtake(self, task: Task, end: float) -> None:
        later = [
            other
            for _, order, other in self.running
            if other.run and order > task.order and not other.external and (other.start or 0) < end
        ]
        for other in sorted(later, key=lambda other: -other.order):
            if self.random is None or self.random.random() < 0.5:
                self._take_effect(other)

    def _take_effect(self, task: Task) -> None:
        run, task.run = task.run, None
        assert run
        if task.settings:
            run = settings.as_they_were(task.settings)(run)
        self._due.append((task, run))
        if type(run) is _Brief and len(self._due) < BATCH:
            return
        try:
            self.catch_up()
        except BaseException:  # an interrupt, which must leave the queue able to go on
            if all(other is not task for _, _, other in self.running):
                self._start(task)
            raise

    def _end(self, task: Task, end: float) -> None:
        timeline = task.timeline
        task.end = end
        timeline.time = max(timeline.time, end)
        timeline.tasks.popleft()
        if self.on_end:
            self.on_end(task)
        for waiter in task.waiters:
            self._start(waiter.tasks[0])
        task.run, task.awaits, task.settings = None, None, ()
        if timeline.tasks:
            self._start(timeline.tasks[0])

    def _step_towards(self, task: Task) -> None:
        """Until `task` has ended, or an external task has begun."""
        posted = len(self.posted)
        while task.end is None and len(self.posted) == posted:
            self._step()

    def _blocker(self, task: Task) -> Task:
        """What holds up `task` now: the first of its queue, or of the queue that this waits for, ..."""
        first = task.timeline.tasks[0]
        while first.awaits and first.awaits.end is None:
            first = first.awaits.timeline.tasks[0]
        return first

    def _chain(self, task: Task) -> list[Task]:
        """The waits that put `task` behind a posted task, and then that one. Empty if there is none."""
        return self._search(task, {}, {}) if self.posted else []

    def _search(
        self, last: Task, unread: dict[Timeline, Iterator[Task]], read: dict[Timeline, int]
    ) -> list[Task]:
        """`read` says up to which order each timeline has been searched."""
        timeline = last.timeline
        queue = unread.setdefault(timeline, iter(timeline.tasks))
        while read.get(timeline, -1) < last.order and (earlier := next(queue, None)):
            read[timeline] = earlier.order
            if earlier in self.posted:
                return [earlier]
            if (mark := earlier.awaits) and mark.end is None and (rest := self._search(mark, unread, read)):
                return [earlier, *rest]
        return []

    def _external_before(self, task: Task) -> Task | None:
        return chain[-1] if (chain := self._chain(task)) else None

    def _next_to_post(self) -> list[Task]:
        """Each timeline's first external task that has not begun."""
        return list({task.timeline: task for task in reversed(self.unposted)}.values())

    def _post_what_can_begin(self) -> None:
        while free := [task for task in self._next_to_post() if not self._external_before(task)]:
            self._step_towards(free[0])

    def _finish_external(self, external: Task, wanted: Task) -> None:
        # The other process may need any exchange of ours, also one that is queued behind another.
        self._post_what_can_begin()
        while any(self._external_before(task) is not external for task in self._next_to_post()):
            if futures.wait([self._watched(external)], PATIENCE).done:
                break
            ends = {task: self._watched(task) for task in self.posted}
            futures.wait(ends.values(), return_when=futures.FIRST_COMPLETED)
            if ends[external].done():
                break
            for other in [task for task, end in ends.items() if end.done() and task is not external]:
                self._end_external(other, other)
            self._post_what_can_begin()
        self._end_external(external, wanted)

    def _watched(self, external: Task) -> futures.Future:
        """The end of a posted task, for which a thread waits from now on."""
        if not isinstance(end := getattr(wait := self.posted[external], "__self__", None), futures.Future):
            end = futures.Future()
            self.posted[external] = end.result
            with plain_torch():
                threading.Thread(target=_resolve, args=(end, wait), daemon=True).start()
        return end

    def _end_external(self, external: Task, wanted: Task) -> None:
        self.catch_up()
        chain = self._chain(wanted)
        end = external.start or 0.0
        try:
            with plain_torch():
                end = max(end, self.posted.pop(external)())
        except DeadlockError as error:
            links = [
                f"{task.timeline.name} waits for {task.awaits.timeline.name} ({task})"
                if task.awaits
                else f"{task.timeline.name} is in {task}"
                for task in chain
            ]
            raise DeadlockError(*links, *error.args) from None
        finally:
            self._end(external, end)


def _resolve(end: futures.Future, wait: Callable[[], float]) -> None:
    try:
        end.set_result(wait())
    except Exception as error:
        end.set_exception(error)
