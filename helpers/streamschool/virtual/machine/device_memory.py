"""Device memory: the caching allocators, and the tensors that are made from their blocks."""

import gc
import os
import warnings
from collections import deque
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar, cast
from weakref import WeakKeyDictionary

import torch

from streamschool.internals.autograd_engine import is_leaf_tensor
from streamschool.internals.host_access import LEFT_OVER
from streamschool.internals.indexed_cpu import with_flags_of
from streamschool.internals.modes import is_intercepted, plain_torch
from streamschool.trace.frames import current_site
from streamschool.trace.steps import Alloc, Free, RecordStream, Site, Sync
from streamschool.virtual.event_queues import Policy
from streamschool.virtual.machine.devices import Devices
from streamschool.virtual.machine.schedule import Task, Timeline
from streamschool.virtual.memory import buffers
from streamschool.virtual.memory.allocator import Action, CachingAllocator
from streamschool.virtual.memory.blocks import LARGEST_SMALL, NO_POOL, Block
from streamschool.virtual.memory.buffers import Buffer, Layout, SegmentBytes, buffer_of, byte_layout, raw

T = TypeVar("T")

_IGNORED_SETTINGS = ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"]
_IGNORED_SETTINGS += ["PYTORCH_NO_CUDA_MEMORY_CACHING", "CUDA_LAUNCH_BLOCKING"]


def ignored_settings() -> list[str]:
    settings = (
        f"{name}={os.environ[name]}" for name in _IGNORED_SETTINGS if os.environ.get(name, "0").strip("0")
    )
    return [f"virtual GPUs ignore {setting}, and behave as CUDA does without it" for setting in settings]


@dataclass(slots=True)
class _Event:
    machine: Devices
    mark: Task

    def query(self) -> bool:
        return self.machine.reached(self.mark)

    def synchronize(self) -> None:
        self.machine.wait(self.machine.host, self.mark, Sync.ALLOCATOR)


class _Driver:
    """What CUDA is to one device's allocator."""

    def __init__(self, memory: "DeviceMemory", device: int) -> None:
        self.memory = memory
        self.device = device
        self.next_address = (0x70 + device) << 40

    def malloc(self, nbytes: int) -> int:
        if not self.memory.segments:  # not sooner, because a script may set them itself
            for message in ignored_settings():
                warnings.warn(message, stacklevel=1)
        address = self.next_address
        self.memory.segments[address] = SegmentBytes(nbytes)
        self.next_address += nbytes
        return address

    def free(self, address: int) -> None:
        self.memory.machine.synchronize_device(self.device, Sync.CUDA_FREE)
        self.memory.segments.pop(address).aliases.clear()

    def record_event(self, stream: Hashable) -> _Event:
        machine = self.memory.machine
        return _Event(machine, machine.mark(cast(Timeline, stream), Sync.ALLOCATOR))


class DeviceMemory:
    def __init__(self, machine: Devices, capacity: int, policy: Policy) -> None:
        self.machine = machine
        self.segments: dict[int, SegmentBytes] = {}
        self.allocators = [
            CachingAllocator(_Driver(self, at), capacity, policy, at) for at in range(buffers.MAX_DEVICES)
        ]
        self.live = 0  # buffers
        self.has_graphs = False  # whose replays may use a block after its free
        self._in_allocator = False  # which is not re-entrant
        self._dropped: deque[tuple[int, Block]] = deque()

    def allocator(self, device: int) -> CachingAllocator:
        self.collect()
        return self.allocators[device]

    def empty(self, device: int, layout: Layout, nbytes: int | None = None) -> torch.Tensor:
        """An uninitialised tensor, owned by the device's current stream. Call it inside `plain_torch`."""
        return self._allocate(device, buffers.span(layout) if nbytes is None else nbytes).tensor(layout)

    def _allocate(self, device: int, nbytes: int) -> Buffer:
        machine, buffer = self.machine, Buffer(self, device)
        self.live += 1
        if nbytes:
            stream = machine.current_stream(device)
            pool = machine.captures[stream].pool if stream in machine.captures else NO_POOL
            block = self.exclusive(self.allocators[device].malloc, nbytes, stream, pool)
            buffer.block, buffer.nbytes, buffer.offset = block, nbytes, block.offset
            buffer.bytes = self.segments[block.segment.address]
            if machine.tracer:
                machine.tracer.add_block_step(Alloc, block, stream, machine.host, current_site())
        return buffer

    def resize(self, buffer: Buffer, nbytes: int) -> None:
        """As on CUDA: allocate, copy on the current stream, free."""
        machine, kept = self.machine, min(buffer.nbytes, nbytes)
        with machine.lock, plain_torch():
            old = self._allocate(buffer.device, nbytes)
            old.swap(buffer)
            if kept:
                source, target = old.tensor(byte_layout(kept)), buffer.tensor(byte_layout(kept))
                run, touched = partial(raw(target).copy_, raw(source)), [(source, False), (target, True)]
                stream = machine.current_stream(buffer.device)
                machine.launch(stream, "resize_", "copy", machine.costs.kernel(kept), run, touched)

    def record_stream(self, target: torch.Tensor | Buffer, stream: Timeline) -> None:
        buffer = target if isinstance(target, Buffer) else buffer_of(target)
        machine = self.machine
        if buffer and buffer.block:
            with machine.lock:
                self.allocator(buffer.device).record_stream(buffer.block, stream)
                if machine.tracer:
                    machine.tracer.add_block_step(
                        RecordStream, buffer.block, stream, machine.host, current_site()
                    )

    def release(self, buffer: Buffer) -> None:
        """Called by a finalizer, so at any moment. `collect` frees the block before anything else happens."""
        self.live -= 1
        if buffer.block:
            if self.has_graphs or self.allocators[buffer.device].observers:  # else nobody will ask
                buffer.block.freed_at = current_site()
            if (tracer := self.machine.tracer) and tracer.log.has_threads and is_intercepted():
                buffer.block.freed_by = tracer.lane(self.machine.host)
            self._dropped.append((buffer.device, buffer.block))

    def collect(self) -> None:
        if self._dropped and not self._in_allocator:
            self.exclusive(lambda: None)

    def exclusive(self, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """Free the dropped blocks, then call a function that uses the allocators."""
        machine = self.machine
        with machine.lock:
            self._in_allocator = True
            try:
                while self._dropped:
                    device, block = self._dropped.popleft()
                    if machine.tracer:
                        owner, site = cast(Timeline, block.stream), block.freed_at or Site()
                        machine.tracer.add_block_step(Free, block, owner, machine.host, site)
                    self.allocators[device].free(block)
                return function(*args, **kwargs)
            finally:
                self._in_allocator = False

    @contextmanager
    def sampling(self) -> Iterator[None]:
        """Give the machine's tracer the allocators' totals whenever they change."""
        with ExitStack() as stack:
            for allocator in self.allocators:
                allocator.observers.append(sample := partial(self._sample, allocator))
                stack.callback(allocator.observers.remove, sample)
            yield

    def _sample(self, allocator: CachingAllocator, action: Action, block: Block) -> None:
        if self.machine.tracer and (action != "free_requested" or block.used_on):
            self.machine.tracer.sample(allocator, self.machine.host)

    def bring_home(self) -> None:
        """Turn the tensors that outlive the machine into plain CPU tensors, with their values."""
        storages: WeakKeyDictionary[Buffer, torch.UntypedStorage] = WeakKeyDictionary()
        types = _subclasses(torch.Tensor)
        self.machine.schedule.catch_up()
        for generation in range(3):  # the young ones are few, and usually hold them all
            for item in gc.get_objects(generation) if self.live else ():
                if type(item) in types:
                    self._bring_home(item, storages)
        self.segments.clear()

    def _bring_home(self, tensor: torch.Tensor, storages: MutableMapping[Buffer, Any]) -> None:
        with torch.inference_mode(False), plain_torch():
            buffer = buffer_of(tensor)
            if buffer is None or buffer.memory is not self:
                return
            if buffer not in storages:
                flat = buffer.alias(byte_layout(buffer.nbytes))  # a large one may never have been touched
                storages[buffer] = (flat if buffer.nbytes > LARGEST_SMALL else flat.clone()).untyped_storage()
                vars(storages[buffer])[LEFT_OVER] = True
            dtype, shape, strides = buffers.layout_of(tensor)
            with torch.inference_mode(tensor.is_inference()), plain_torch():
                plain = torch.empty(0, dtype=dtype, device="cpu")
                plain.set_(storages[buffer], tensor.storage_offset(), shape, strides)
                tensor.data = with_flags_of(tensor, plain)
            if is_leaf_tensor(tensor) and tensor.grad is not None:
                self._bring_home(tensor.grad, storages)


def _subclasses(base: type) -> set[type]:
    return {base}.union(*map(_subclasses, type.__subclasses__(base)))
