"""Collectives with the stream and memory behaviour of PyTorch's NCCL process group, since 2.8."""

from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from streamschool.virtual import costs
from streamschool.virtual.distributed.plans import Plan
from streamschool.virtual.distributed.transport import Transfer, Transport
from streamschool.virtual.futures import enqueued_future
from streamschool.virtual.machine import Machine
from streamschool.virtual.memory import raw
from streamschool.virtual.schedule import Task, Timeline

WATCHDOG_PERIOD = 0.1  # seconds


class NcclWork(dist.Work):
    """An asynchronous collective. Its `stash` keeps the tensors allocated until a stream has waited."""

    def __init__(self, machine: Machine, device: int, end: Task, plans: list[Plan]) -> None:
        super().__init__()
        self._machine, self._device, self._end = machine, device, end
        self._outputs = [tensor for plan in plans for tensor in plan.outputs]
        self._is_barrier = plans[0].name == "barrier"
        self.stash = [tensor for plan in plans if not plan.is_point_to_point for tensor in plan.tensors]

    def wait(self, timeout: timedelta = timedelta(0)) -> bool:
        self._machine.wait(self._machine.current_stream(self._device), self._end, "work.wait")
        self.stash.clear()
        if timeout or self._is_barrier:
            self._machine.wait(self._machine.host, self._end, "work.wait")
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._machine.poll(self._end)

    def get_future(self) -> Future:
        return enqueued_future(self._outputs, self._device, self._end)

    def result(self) -> list[Tensor]:
        return self._outputs


class Nccl:
    """One process group."""

    def __init__(self, machine: Machine, transport: Transport) -> None:
        self._machine, self._transport = machine, transport
        self._streams: dict[tuple[int, str], Timeline] = {}
        self._stashes: deque[tuple[Task, list[Tensor]]] = deque()
        self._batch: list[tuple[Plan, bool]] | None = None

    def start_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> NcclWork | None:
        batch, self._batch = self._batch, None
        if not batch:
            return None
        return self._launch([plan for plan, _ in batch], batch[-1][1], "NCCL stream")

    def run(self, plan: Plan, asynchronous: bool) -> NcclWork | None:
        if not all(map(_is_contiguous, plan.tensors)):
            raise ValueError("Tensors must be contiguous")
        if self._batch is not None:
            self._batch.append((plan, asynchronous))
            return None
        name = f"NCCL stream with rank {plan.peers[0]}" if plan.is_point_to_point else "NCCL stream"
        return self._launch([plan], asynchronous, name)

    def _launch(self, plans: list[Plan], asynchronous: bool, stream_name: str) -> NcclWork | None:
        machine = self._machine
        self._drop_finished_stashes()
        device = machine.check_device(plans[0].device)
        stream = machine.current_stream(device)
        if asynchronous:
            caller, stream = stream, self._stream(device, stream_name)
            machine.order(caller, stream, "collective")
        name = "+".join(dict.fromkeys(plan.name for plan in plans))
        self._enqueue_kernel(stream, name, plans)
        if not asynchronous:
            if name == "barrier":
                machine.synchronize(stream, "barrier")
            return None
        for tensor in (tensor for plan in plans if plan.is_point_to_point for tensor in plan.tensors):
            machine.memory.record_stream(tensor, stream)
        end = machine.mark(stream, "collective")
        work = NcclWork(machine, device, end, plans)
        self._stashes.append((end, work.stash))
        return work

    def _stream(self, device: int, name: str) -> Timeline:
        if (device, name) not in self._streams:
            self._streams[device, name] = self._machine.private_stream(device, name)
        return self._streams[device, name]

    def _enqueue_kernel(self, stream: Timeline, name: str, plans: list[Plan]) -> None:
        machine, transport = self._machine, self._transport
        tagged = [(plan.over(raw), transport.next_tag(plan)) for plan in plans]
        duration = costs.transfer(sum(plan.nbytes for plan in plans))
        transfers: list[Transfer] = []

        def start(now: float) -> Callable[[], float]:
            transfers.extend(transport.start(plan, tag, now) for plan, tag in tagged)
            return lambda: max(transfer.wait() for transfer in transfers) + duration

        def deliver() -> None:
            for transfer in transfers:
                transfer.deliver()

        touched = [touch for plan in plans for touch in plan.touched]
        kernel = machine.launch(stream, name, "collective", 0, start, touched, external=True)
        # A poll can learn the kernel's end early. Its outputs still appear only when the clock gets there.
        machine.schedule.submit(Task(stream, name, kernel.source, kernel.issued, run=deliver))

    def _drop_finished_stashes(self) -> None:
        """What the watchdog has seen finish is released by a later collective, waited for or not."""
        machine = self._machine
        while self._stashes:
            end, stash = self._stashes[0]
            if stash and not (machine.host.time > end.issued + WATCHDOG_PERIOD and machine.reached(end)):
                return
            while stash:  # record_stream tells the trace that the free is safe, and orders nothing else
                machine.memory.record_stream(stash.pop(), end.timeline)
            self._stashes.popleft()


def _is_contiguous(tensor: Tensor) -> bool:
    formats = torch.contiguous_format, torch.channels_last, torch.channels_last_3d
    return any(tensor.is_contiguous(memory_format=memory_format) for memory_format in formats)
