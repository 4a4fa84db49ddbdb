"""Device memory: the caching allocators, and the tensors that are made from their blocks."""

import gc
from collections import deque
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch

from streamschool.internals.indexed_cpu import storage_at, tensor_on, with_flags_of
from streamschool.internals.modes import plain_torch
from streamschool.trace.model import Alloc, Free, RecordStream, Source
from streamschool.trace.source import user_source
from streamschool.virtual import costs
from streamschool.virtual.allocator import Action, CachingAllocator
from streamschool.virtual.blocks import Block
from streamschool.virtual.buffers import (
    HIDDEN_DEVICES,
    MAX_DEVICES,
    Buffer,
    Layout,
    SegmentBytes,
    buffer_of,
    device_of,
    layout_of,
    pinned,
    raw,
    span,
)
from streamschool.virtual.event_queues import Policy
from streamschool.virtual.schedule import Task, Timeline

if TYPE_CHECKING:
    from streamschool.virtual.machine import Machine

__all__ = ["DeviceMemory", "buffer_of", "device_of", "pinned", "raw"]

# C++ cannot resize a storage that it does not own, so it is told of a boundless one. `Buffer` has the size.
_BOUNDLESS = 1 << 60
_BYTES = torch.uint8


@dataclass(slots=True)
class _Event:
    machine: "Machine"
    mark: Task

    def query(self) -> bool:
        return self.machine.reached(self.mark)

    def synchronize(self) -> None:
        self.machine.wait(self.machine.host, self.mark, "allocator")


class _Driver:
    """What CUDA is to one device's allocator."""

    def __init__(self, memory: "DeviceMemory", device: int) -> None:
        self.memory = memory
        self.device = device
        self.next_address = (0x70 + device) << 40

    def malloc(self, nbytes: int) -> int:
        address = self.next_address
        self.memory.segments[address] = SegmentBytes(nbytes)
        self.next_address += nbytes
        return address

    def free(self, address: int) -> None:
        self.memory.machine.synchronize_device(self.device, "cudaFree")
        self.memory.segments.pop(address).aliases.clear()

    def record_event(self, stream: Hashable) -> _Event:
        machine = self.memory.machine
        return _Event(machine, machine.mark(cast(Timeline, stream), "allocator"))


class DeviceMemory:
    def __init__(self, machine: "Machine", capacity: int, policy: Policy) -> None:
        self.machine = machine
        self.segments: dict[int, SegmentBytes] = {}
        self.allocators = [
            CachingAllocator(_Driver(self, index), capacity, policy, index) for index in range(MAX_DEVICES)
        ]
        for allocator in self.allocators:
            allocator.observers.append(partial(self._sample, allocator))
        self.live = 0  # buffers
        self.in_allocator = False  # which is not re-entrant
        self._dropped: deque[tuple[int, Block, Source | None]] = deque()

    def allocator(self, device: int) -> CachingAllocator:
        self.collect()
        return self.allocators[device]

    def empty(self, device: int, layout: Layout, nbytes: int | None = None) -> torch.Tensor:
        """An uninitialised tensor, owned by the device's current stream. Call it inside `plain_torch`."""
        buffer = Buffer(self, device)
        self.live += 1
        self._allocate(buffer, span(layout) if nbytes is None else nbytes)
        hidden = HIDDEN_DEVICES[device]
        storage = storage_at(buffer.bytes.pointer + buffer.offset if buffer.bytes else 0, hidden, _BOUNDLESS)
        storage.__dict__["buffer"] = buffer
        return tensor_on(storage, hidden, *layout)

    def _allocate(self, buffer: Buffer, nbytes: int) -> None:
        if nbytes == 0:
            buffer.block, buffer.bytes, buffer.nbytes = None, None, 0
            return
        machine = self.machine
        stream = machine.current_stream(buffer.device)
        self.collect()
        self.in_allocator = True
        try:
            block = self.allocators[buffer.device].malloc(nbytes, stream)
        finally:
            self.in_allocator = False
        buffer.block, buffer.nbytes, buffer.offset = block, nbytes, block.offset
        buffer.bytes = self.segments[block.segment.address]
        if machine.tracer:
            machine.tracer.add_block_step(Alloc, block, stream, machine.host, user_source())

    def resize(self, buffer: Buffer, nbytes: int) -> None:
        """As on CUDA: allocate, copy on the current stream, free."""
        machine, kept = self.machine, min(buffer.nbytes, nbytes)
        layout = (_BYTES, (kept,), (1,))
        with machine.lock, plain_torch():
            new = self.empty(buffer.device, layout, nbytes)
            other = cast(Buffer, buffer_of(new))
            source, target = buffer.alias(layout), other.alias(layout)
            for slot in ("block", "bytes", "nbytes", "offset"):
                mine, theirs = getattr(buffer, slot), getattr(other, slot)
                setattr(buffer, slot, theirs)
                setattr(other, slot, mine)
            if kept:  # `new` now has the old block
                stream, touched = (
                    machine.current_stream(buffer.device),
                    [(new, False), (self.bytes_of(buffer), True)],
                )
                machine.launch(
                    stream, "resize_", "copy", costs.kernel(kept), partial(target.copy_, source), touched
                )

    def bytes_of(self, buffer: Buffer) -> torch.Tensor:
        """A virtual tensor of all the buffer's bytes."""
        hidden = HIDDEN_DEVICES[buffer.device]
        storage = storage_at(buffer.bytes.pointer + buffer.offset if buffer.bytes else 0, hidden, _BOUNDLESS)
        storage.__dict__["buffer"] = buffer
        with plain_torch():
            return tensor_on(storage, hidden, _BYTES, (buffer.nbytes,), (1,))

    def record_stream(self, target: torch.Tensor | Buffer, stream: Timeline) -> None:
        buffer = target if isinstance(target, Buffer) else buffer_of(target)
        machine = self.machine
        if buffer and buffer.block:
            with machine.lock:
                self.allocator(buffer.device).record_stream(buffer.block, stream)
                if machine.tracer:
                    machine.tracer.add_block_step(
                        RecordStream, buffer.block, stream, machine.host, user_source()
                    )

    def release(self, buffer: Buffer) -> None:
        """Called by a finalizer, so at any moment. `collect` frees the block before anything else happens."""
        self.live -= 1
        if buffer.block:
            self._dropped.append(
                (buffer.device, buffer.block, user_source() if self.machine.tracer else None)
            )

    def collect(self) -> None:
        if not self._dropped or self.in_allocator:
            return
        machine = self.machine
        with machine.lock:
            self.in_allocator = True
            try:
                while self._dropped:
                    device, block, source = self._dropped.popleft()
                    if machine.tracer:
                        machine.tracer.add_block_step(
                            Free, block, cast(Timeline, block.stream), machine.host, source
                        )
                    self.allocators[device].free(block)
            finally:
                self.in_allocator = False

    def exclusive(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function that uses the allocators directly."""

        def call(*args: Any, **kwargs: Any) -> Any:
            with self.machine.lock:
                self.collect()
                self.in_allocator = True
                try:
                    return function(*args, **kwargs)
                finally:
                    self.in_allocator = False

        return call

    def _sample(self, allocator: CachingAllocator, action: Action, block: Block) -> None:
        if self.machine.tracer and (action != "free_requested" or block.used_on):
            self.machine.tracer.sample(allocator, self.machine.host)

    def bring_home(self) -> None:
        """Turn the tensors that outlive the machine into plain CPU tensors, with their values."""
        storages: dict[Buffer, torch.UntypedStorage] = {}
        survivors = gc.get_referrers(*_subclasses(torch.Tensor)) if self.live else []
        tensors = [item for item in survivors if issubclass(type(item), torch.Tensor)]
        with plain_torch():
            for tensor in tensors:
                buffer = buffer_of(tensor)
                if buffer is None or buffer.memory is not self:
                    continue
                if buffer not in storages:
                    storages[buffer] = (
                        buffer.alias((_BYTES, (buffer.nbytes,), (1,))).clone().untyped_storage()
                    )
                dtype, shape, strides = layout_of(tensor)
                with torch.inference_mode(tensor.is_inference()), plain_torch():
                    plain = torch.empty(0, dtype=dtype).set_(
                        storages[buffer], tensor.storage_offset(), shape, strides
                    )
                    tensor.data = with_flags_of(tensor, plain)
                if tensor.is_leaf and tensor.grad is not None:
                    tensors.append(tensor.grad)
        self.segments.clear()


def _subclasses(base: type) -> Iterator[type]:
    yield base
    for subclass in type.__subclasses__(base):
        yield from _subclasses(subclass)
