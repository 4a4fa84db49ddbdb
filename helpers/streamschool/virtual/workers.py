"""Simulated background threads, such as Gloo's.

A job runs on the real thread that needs it, when it is needed, and is booked at the times of its worker.
That is one of the schedules that real threads could follow, and the same one in every run.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple
from weakref import WeakKeyDictionary, proxy

from streamschool.virtual import costs
from streamschool.virtual.machine import Machine
from streamschool.virtual.schedule import Task, Timeline

POLL = 10 * costs.CALL


@dataclass(eq=False)
class Job:
    worker: Timeline
    handed_over: Task


class _Work(NamedTuple):
    body: Callable[[], None]
    is_due: Callable[[], bool]  # whether it would have ended by now


class Workers:
    def __init__(self, machine: Machine) -> None:
        self._machine = proxy(machine)
        self._queue: dict[Job, _Work] = {}

    def submit(self, worker: Timeline, body: Callable[[], None], is_due: Callable[[], bool]) -> Job:
        job = Job(worker, self._machine.mark(self._machine.host, "collective"))
        self._queue[job] = _Work(body, is_due)
        return job

    def run(self, job: Job) -> None:
        """Run `job`, after those that its worker was given earlier."""
        while job in self._queue:
            first = next(other for other in self._queue if other.worker is job.worker)
            body, _ = self._queue.pop(first)
            first.worker.time = max(first.worker.time, first.handed_over.issued)  # it was idle until then
            with self._machine.thread(first.worker):
                self._machine.wait(first.worker, first.handed_over, "collective")
                body()

    def run_oldest(self) -> bool:
        """False if there was none."""
        job = next(iter(self._queue), None)
        if job:
            self.run(job)
        return job is not None

    def run_all(self) -> None:
        while self._queue:
            self.run_oldest()

    def poll(self) -> None:
        """Let a little time pass, and run the jobs that are due."""
        self._machine.spend(POLL)
        busy = set()
        for job, work in list(self._queue.items()):
            if job.worker not in busy and work.is_due():
                self.run(job)
            else:
                busy.add(job.worker)


_workers: WeakKeyDictionary[Machine, Workers] = WeakKeyDictionary()


def workers_of(machine: Machine) -> Workers:
    return _workers.setdefault(machine, Workers(machine))
