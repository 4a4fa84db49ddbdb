"""Copies between the host and virtual GPUs, and the host's own use of memory that streams can touch."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import torch

from streamschool.internals.host_access import LEFT_OVER, LEFT_OVER_GAP, alias_gap
from streamschool.internals.modes import plain_torch
from streamschool.internals.operators import Touch
from streamschool.trace.frames import current_site
from streamschool.trace.steps import BLOCKING, Sync
from streamschool.virtual.machine import costs
from streamschool.virtual.machine.machine import Machine
from streamschool.virtual.machine.schedule import Task, device_work
from streamschool.virtual.machine.tracer import Tracer
from streamschool.virtual.memory.buffers import (
    buffer_of,
    check_overlap,
    device_of,
    host_buffer,
    is_dense,
    is_pinned,
    is_shared,
    pinned,
    raw,
)


def copy(machine: Machine, target: torch.Tensor, source: torch.Tensor, non_blocking: bool, name: str) -> None:
    """`target.copy_(source)`, where at least one is virtual. Call it inside `plain_torch`."""
    into, out_of = device_of(target), device_of(source)
    written, read = raw(target), raw(source)
    if read.shape != written.shape:
        read = read.expand(written.shape)
    if not written.numel():
        return
    if any(stride == 0 and size > 1 for size, stride in zip(written.shape, written.stride(), strict=True)):
        raise RuntimeError(
            "more than one element of the written-to tensor refers to a single memory location"
        )
    stream = machine.current_stream(into if out_of is None else out_of)
    on_host = target if into is None else source if out_of is None else None
    if on_host is not None:
        duration = machine.costs.host_transfer(written.nbytes, is_pinned(on_host))
    elif into == out_of:
        duration = machine.costs.kernel(2 * written.nbytes)
    else:
        duration = machine.costs.link_transfer(written.nbytes)

    def launch(read: torch.Tensor, touched: Sequence[Touch] = ((source, False), (target, True))) -> Task:
        run = (partial(device_work, written.nbytes) if on_host is None else partial)(written.copy_, read)
        task = machine.launch(stream, name, "copy", duration, run, touched)
        if non_blocking and None in (into, out_of):
            machine.hold_host_memory(task, (written if into is None else read).untyped_storage())
        return task

    if machine.tracer and on_host is not None:
        note_left_overs(machine.tracer, [on_host])
        if non_blocking and (gap := alias_gap(on_host)):
            machine.tracer.log.unseen(gap)
    if into is None:
        host_buffer(target).downloaded = True
    if into == out_of:
        check_overlap(target, source)
        launch(read)
    elif into is not None and out_of is not None:
        other = machine.current_stream(into)
        machine.order(other, stream, Sync.OPERATOR, BLOCKING[name])
        launch(read)
        machine.order(stream, other, Sync.OPERATOR, BLOCKING[name])
    elif non_blocking and out_of is None and _is_direct(source, target):
        if machine.tracer and host_buffer(source).array_from:
            machine.tracer.add_array_writes(machine.host, host_buffer(source))
            machine.tracer.arrays.add(launch(read), source)
        else:
            launch(read)
    elif non_blocking and into is None and _is_direct(target, source):
        launch(read)
    elif non_blocking and out_of is None:  # the driver stages it before the call returns
        touch_on_host(machine, name, [(source, False)])
        task = launch(read.clone(), [(target, True)])
        if read.nbytes >= costs.STAGING_BYTES:
            machine.stall(task)
        else:
            machine.copy_on_host(read.nbytes)
    else:
        launch(read)
        machine.synchronize(stream, BLOCKING[name])


def pinned_copy(machine: Machine, tensor: torch.Tensor) -> torch.Tensor:
    """Threads share the host's clock, so a loader's pinning thread must not move it."""
    if threading.current_thread() is machine.owner:
        machine.copy_on_host(tensor.nbytes)
    return pinned(tensor.clone())


def _is_direct(host: torch.Tensor, device: torch.Tensor) -> bool:
    """Whether a copy needs no temporary in pageable memory."""
    alike = host.stride() == device.stride() and host.dtype == device.dtype
    dense = host.is_contiguous() or (alike and is_dense(host))
    return is_pinned(host) and dense and host.shape == device.shape


def touch_on_host(machine: Machine, name: str, touched: Sequence[Touch]) -> None:
    """Put a CPU operation on the host's timeline, if a stream or another thread can touch its tensors."""
    tracer = machine.tracer
    shared = [touch for touch in touched if is_shared(touch[0])]
    if tracer:
        on_cpu = [(tensor, writes) for tensor, writes in touched if _is_plain_cpu(tensor)]
        note_left_overs(tracer, [tensor for tensor, _ in on_cpu])
        if not shared and tracer.log.has_threads and on_cpu:  # in no time, so as to leave the schedule alone
            with machine.lock:
                task = Task(machine.host, name, current_site(), machine.host.time)
                tracer.add_op(task, machine.host, "compute", on_cpu, None)
        shared = on_cpu if shared and tracer.log.has_threads else shared
    for tensor, writes in shared:
        if writes and machine.tracer:
            machine.tracer.arrays.forget(host_buffer(tensor))
    if shared:
        machine.launch(machine.host, name, "compute", costs.CALL, None, shared)


def _is_plain_cpu(tensor: torch.Tensor) -> bool:
    with suppress(NotImplementedError), plain_torch():
        return (
            tensor.is_cpu
            and not tensor.is_nested
            and tensor.untyped_storage() is not None
            and not buffer_of(tensor)
        )
    return False


def note_left_overs(tracer: Tracer, tensors: Sequence[torch.Tensor]) -> None:
    if any(LEFT_OVER in vars(tensor.untyped_storage()) for tensor in tensors):
        tracer.log.unseen(LEFT_OVER_GAP)
