"""Gloo's path for CUDA tensors: copy out on a stream, reduce on a worker thread, copy back."""

import itertools
from collections.abc import Callable
from datetime import timedelta
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from streamschool.internals.modes import plain_torch
from streamschool.virtual import costs
from streamschool.virtual.distributed.plans import Plan
from streamschool.virtual.distributed.transport import Transport
from streamschool.virtual.errors import NotModelledError
from streamschool.virtual.futures import pending_future
from streamschool.virtual.machine import Machine
from streamschool.virtual.memory import device_of, raw
from streamschool.virtual.schedule import Task, Timeline
from streamschool.virtual.workers import workers_of

WORKERS = 2
LATENCY = 200e-6  # seconds
BYTES_PER_SECOND = 4e9


class GlooWork(dist.Work):
    """A collective on a worker thread. `on_host` is the plan over CPU memory that the worker carries out."""

    def __init__(self, machine: Machine, worker: Timeline, plan: Plan, on_host: Plan) -> None:
        super().__init__()
        self._machine, self._worker, self._outputs = machine, worker, plan.outputs
        self._plans: tuple[Plan, Plan] | None = plan, on_host
        self._duration = LATENCY + plan.nbytes / BYTES_PER_SECOND
        self._devices = {device for tensor in plan.tensors if (device := device_of(tensor)) is not None}
        self._arrive: Callable[[], float] = lambda: 0.0  # waits for the peers, and says when they started
        self._copied_out: Task | None = None
        self._copied_back: Task | None = None
        self._end: Task | None = None

    def start_on_host(self, work: dist.Work) -> None:
        """Follow a real Gloo collective of CPU tensors."""
        now = self._machine.host.time

        @cache
        def arrive() -> float:
            work.wait()
            return now

        self._arrive = arrive
        self._hand_over()

    def start_copy_out(self, transport: Transport) -> None:
        assert self._plans
        machine, (plan, staged), (device,) = self._machine, self._plans, self._devices
        stream = machine.pool_stream(device, priority=-1)
        stream.name = "Gloo's copy stream"
        machine.order(machine.current_stream(device), stream, "collective")
        for tensor in plan.tensors:
            machine.memory.record_stream(tensor, stream)
        tag, (copy, duration, touched) = transport.next_tag(plan), _copy(plan.reads, staged.reads)

        def start(now: float) -> Callable[[], float]:
            copy()
            self._arrive = transport.start(staged, tag, now + duration)  # the peers need not wait for the job
            return lambda: now + duration

        machine.launch(stream, "copy out", "copy", 0, start, touched, external=True)
        self._copied_out = machine.mark(stream, "collective")
        self._hand_over()

    def _hand_over(self) -> None:
        self._job = workers_of(self._machine).submit(self._worker, self._run_on_worker, self._is_due)
        self._future = pending_future(self._devices, self._job)

    def _is_due(self) -> bool:
        if self._copied_out and not self._machine.reached(self._copied_out):
            return False
        with plain_torch():
            return max(self._worker.time, self._arrive()) + self._duration <= self._machine.host.time

    def _run_on_worker(self) -> None:
        assert self._plans
        machine, worker, (plan, on_host) = self._machine, self._worker, self._plans
        self._plans = None

        def start(now: float) -> Callable[[], float]:
            return lambda: max(now, self._arrive()) + self._duration

        try:
            if self._copied_out:
                machine.wait(worker, self._copied_out, "collective")
            machine.launch(worker, plan.name, "collective", 0, start, on_host.touched, external=True)
        except RuntimeError as error:
            return self._future.set_exception(error)
        if self._copied_out:
            stream, (copy, duration, touched) = self._copied_out.timeline, _copy(on_host.writes, plan.writes)
            machine.launch(stream, "copy back", "copy", duration, copy, touched)
            self._copied_back = machine.mark(stream, "collective")
        self._join("collective")  # on this thread, the current stream is the default stream
        self._end = machine.mark(worker, "collective")
        self._arrive = lambda: 0.0
        self._future.set_result(self._outputs)

    def _join(self, via: str) -> None:
        if self._copied_back:
            self._machine.wait(self._machine.current_stream(*self._devices), self._copied_back, via)

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        workers_of(self._machine).run(self._job)
        if self._end is None:
            self._future.wait()  # raises the worker's error
        else:
            self._machine.wait(self._machine.host, self._end, "work.wait")
            self._join("work.wait")
        return True

    def is_completed(self) -> bool:
        return self._future.done()

    def get_future(self) -> Future:
        return self._future

    def result(self) -> list[Tensor]:
        return self._outputs


class Gloo:
    """One process group."""

    def __init__(self, machine: Machine, transport: Transport) -> None:
        self._machine, self._transport = machine, transport
        self._workers = itertools.cycle([Timeline("Gloo worker", None) for _ in range(WORKERS)])

    def run(self, plan: Plan, asynchronous: bool) -> GlooWork:
        """Gloo treats all calls alike: `torch.distributed` waits for the work of a synchronous one."""
        if plan.is_point_to_point:
            raise NotModelledError("send and recv of CUDA tensors with Gloo, which does not support them")
        if len({device_of(tensor) for tensor in plan.tensors}) > 1:
            raise ValueError("Expecting all tensors of a collective to be on the same device")
        work = GlooWork(self._machine, next(self._workers), plan, plan.over(_staging_buffer))
        work.start_copy_out(self._transport)
        return work

    def follow(self, plan: Plan, real: dist.Work) -> GlooWork:
        """Put a real collective of CPU tensors on the clock and in the trace."""
        worker = Timeline(f"Gloo {plan.name}", None) if plan.is_point_to_point else next(self._workers)
        work = GlooWork(self._machine, worker, plan, plan)
        work.start_on_host(real)
        return work


def _staging_buffer(tensor: Tensor) -> Tensor:
    with plain_torch():
        return torch.empty(raw(tensor).shape, dtype=tensor.dtype)


def _copy(
    sources: list[Tensor], targets: list[Tensor]
) -> tuple[Callable[[], None], float, list[tuple[Tensor, bool]]]:
    """A function that makes the copies, how long they take, and what they touch."""
    pairs = [(raw(source), raw(target)) for source, target in zip(sources, targets, strict=True)]

    def run() -> None:
        for source, target in pairs:
            target.copy_(source)

    touched = [(source, False) for source in sources] + [(target, True) for target in targets]
    return run, costs.transfer(sum(source.nbytes for source in sources)), touched
