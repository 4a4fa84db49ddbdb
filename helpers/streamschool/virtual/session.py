"""Enter and leave virtual GPUs."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from random import Random

import torch
import torch.distributed as dist

from streamschool.internals import settings
from streamschool.internals.cuda_bindings import device_count_patch, no_script_fusion
from streamschool.internals.host_access import raw_readers
from streamschool.internals.interrupts import interrupts_held
from streamschool.internals.modes import default_device
from streamschool.internals.patches import Patch, patched
from streamschool.trace.log import Log
from streamschool.virtual import errors
from streamschool.virtual.distributed.groups import modelling_groups
from streamschool.virtual.errors import hide_own_frames
from streamschool.virtual.event_queues import Policy, QueuePerStream
from streamschool.virtual.machine.costs import Costs
from streamschool.virtual.machine.device_memory import ignored_settings
from streamschool.virtual.machine.machine import Machine, activated, current_machine, is_active
from streamschool.virtual.machine.tracer import Tracer
from streamschool.virtual.memory.buffers import MAX_DEVICES
from streamschool.virtual.shim.autocast import autocast_on_demand
from streamschool.virtual.shim.backward import backward_patches
from streamschool.virtual.shim.clocks import clock_patches
from streamschool.virtual.shim.comm import data_parallel_patches
from streamschool.virtual.shim.futures import future_patches
from streamschool.virtual.shim.operators import VirtualMode
from streamschool.virtual.shim.profiler import simulating_profiles
from streamschool.virtual.shim.refusals import refusal_patches
from streamschool.virtual.shim.runtime import cuda_patches
from streamschool.virtual.shim.storages import storage_patches
from streamschool.virtual.shim.threads import intercepting

CAPACITY = 8 << 30


@contextmanager
def virtual_gpus(
    n: int = 1,
    *,
    seed: int | None = None,
    capacity: int | None = None,
    policy: Policy | None = None,
    costs: Costs | None = None,
) -> Iterator[None]:
    """Run the block's `torch.cuda` code on `n` simulated GPUs, with real values and a virtual clock.

    `seed` picks another legal schedule. Each GPU has `capacity` bytes (8 GiB), and its allocator polls events
    by `policy` (today's). `costs` say how long things take (`SLOW_GPU`). A nested block shares the outer
    one's GPUs. Tensors that outlive the outermost block become CPU tensors.
    """
    if type(n) is not int or not 1 <= n <= MAX_DEVICES:
        raise ValueError(f"the number of virtual GPUs must be an integer from 1 to {MAX_DEVICES}, not {n!r}")
    if capacity is not None and capacity <= 0:
        raise ValueError(f"capacity must be a positive number of bytes, not {capacity!r}")
    if policy is not None and not callable(policy):
        raise TypeError(f"policy must be a class such as SingleQueue or QueuePerStream, not {policy!r}")
    if is_active() and current_machine().owner is not threading.current_thread():
        raise RuntimeError(
            "another thread has entered virtual_gpus, which changes torch for the whole process"
        )
    if is_active() and (capacity or policy):
        raise ValueError("capacity and policy can be chosen only by the outermost virtual_gpus block")
    with ExitStack() as stack:
        if not is_active():
            stack.enter_context(interrupts_held())
            stack.enter_context(_running(Machine(n, capacity or CAPACITY, policy or QueuePerStream)))
        machine = current_machine()
        count = max(n, machine.context.device + 1)
        stack.enter_context(patched([(machine, "count", count), device_count_patch(count)]))
        if seed is not None:
            stack.enter_context(patched([(machine.schedule, "random", Random(seed))]))
        if costs is not None:
            stack.enter_context(using_costs(costs))
        yield


@contextmanager
def using_costs(costs: Costs) -> Iterator[None]:
    """Time the block's work by `costs` if it is on virtual GPUs, as in a virtual rank. Else do nothing."""
    if not isinstance(costs, Costs):
        raise TypeError(f"costs must be a Costs, such as streamschool.virtual.H100, not {costs!r}")
    with patched([(current_machine(), "costs", costs)] if is_active() else []):
        yield


@contextmanager
def _running(machine: Machine) -> Iterator[None]:
    with ExitStack() as stack:
        stack.callback(machine.memory.bring_home)
        stack.enter_context(_keeping_defaults())
        stack.enter_context(activated(machine))
        for patches in (cuda_patches, storage_patches, backward_patches, clock_patches):
            stack.enter_context(patched(patches(machine)))
        stack.enter_context(
            patched([*refusal_patches(), *data_parallel_patches(), *future_patches(), *raw_readers()])
        )
        stack.enter_context(patched(settings.before_each_change(machine.keep_settings)))
        stack.enter_context(no_script_fusion())
        stack.enter_context(autocast_on_demand())
        stack.enter_context(intercepting(mode := VirtualMode(machine)))
        stack.enter_context(simulating_profiles(machine, mode))
        stack.enter_context(modelling_groups(machine))
        stack.enter_context(_settling(machine))
        yield


@contextmanager
def _keeping_defaults() -> Iterator[None]:
    """torch must not remember that its accelerator, or its default device, was a virtual GPU."""
    previous = default_device()
    torch.get_device_module.cache_clear()
    try:
        yield
    finally:
        torch.get_device_module.cache_clear()
        if (device := default_device()) != previous and device and device.type == "cuda":
            torch.set_default_device(previous)


@contextmanager
def _settling(machine: Machine) -> Iterator[None]:
    """Let the block's work end. After an exception, other processes are not waited for."""
    try:
        yield
    except BaseException as error:
        hide_own_frames(error)
        machine.settle(peers=False)
        raise
    machine.workers.run_all()
    machine.settle(peers=True)
    if not machine.fault_reported:
        machine.raise_fault()


@contextmanager
def tracing(log: Log) -> Iterator[Tracer]:
    """Write the block's steps into `log`. Earlier work ends first, and the block's own work ends with it."""
    machine = current_machine()
    if machine.tracer:
        raise RuntimeError("record and check cannot be nested: these virtual GPUs are already being recorded")
    machine.settle(peers=False)
    tracer = Tracer(log, machine.host)
    for allocator in machine.memory.allocators:
        if allocator.reserved:
            tracer.sample(allocator, machine.host)
    patches: list[Patch] = [(machine, "tracer", tracer), (machine.schedule, "on_end", tracer.on_end)]
    patches += [(errors, "listeners", [tracer.on_refusal])]
    with machine.memory.sampling(), patched(patches), _settling(machine):
        try:
            yield tracer
        finally:
            tracer.add_array_writes(machine.host)
            log.trace.remarks += ignored_settings()


@contextmanager
def virtual_rank(
    store: dist.Store, rank: int, world_size: int, backend: str, timeout: timedelta
) -> Iterator[None]:
    """Show this process a GPU for each rank, and make the default group. It starts on the first."""
    with virtual_gpus(min(world_size, MAX_DEVICES)):
        current_machine().shares_gpus = False  # so every rank may stay on its cuda:0
        dist.init_process_group(
            backend, store=store, rank=rank, world_size=world_size, timeout=timeout, device_id=0
        )
        yield
    if dist.is_initialized():
        dist.destroy_process_group()
