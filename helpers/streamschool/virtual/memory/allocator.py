"""PyTorch's caching allocator for one device, as bookkeeping over addresses.

It touches no memory. A `Driver` supplies segments and events: a virtual GPU, or real CUDA.
"""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Literal, Protocol

import torch

from streamschool.trace.history import GRAIN
from streamschool.virtual.event_queues import Event, Pending, Policy, QueuePerStream
from streamschool.virtual.memory.blocks import (
    LARGEST_SMALL,
    NO_POOL,
    Block,
    MiB,
    Pool,
    PoolId,
    Segment,
    segment_size,
)
from streamschool.virtual.memory.stats import Stats

Action = Literal["alloc", "free_requested", "free_completed", "segment_alloc", "segment_free"]
Observer = Callable[[Action, Block], None]


class Driver(Protocol):
    def malloc(self, nbytes: int) -> int | None:
        """`cudaMalloc`: the address of a new segment, or None if the device is full."""

    def free(self, address: int) -> None:
        """`cudaFree`, which first blocks the host until the device is idle."""

    def record_event(self, stream: Hashable) -> Event:
        """A new event, recorded now on `stream`."""


class CachingAllocator:
    def __init__(
        self, driver: Driver, capacity: int, policy: Policy = QueuePerStream, device: int = 0
    ) -> None:
        self.driver = driver
        self.capacity = capacity
        self.device = device
        self.fraction = 1.0
        self.allocated = self.in_use = self.reserved = 0  # bytes; those in use are allocated or pending
        self.stats = Stats()
        self.observers: list[Observer] = []  # each is called after the counters have changed
        self.on_failure: Callable[[int, Pool], None] = lambda size, pool: None  # before the error is raised
        self.queue = policy()
        self.waiting: dict[Pending, None] = {}  # what the queue holds, in the order of the frees
        self.pools: dict[tuple[Hashable, bool, PoolId], Pool] = {}
        self.active: dict[int, Block] = {}  # allocated and pending blocks by address
        self.graphs = Counter[PoolId]()  # how many keep each private pool
        self.capturing: set[PoolId] = set()  # while there are any, no event may be recorded or asked about
        self.deferred: list[Block] = []  # freed meanwhile, and in need of events

    @property
    def pending(self) -> int:
        return self.in_use - self.allocated

    def malloc(self, nbytes: int, stream: Hashable, private: PoolId = NO_POOL) -> Block:
        """A block of at least `nbytes`, owned by `stream`. Empty tensors have no block, so `nbytes` > 0."""
        if self.waiting:
            self._process_events()
        size = nbytes + -nbytes % GRAIN
        key = (stream, size <= LARGEST_SMALL, private)
        pool = self.pools.get(key) or self.pools.setdefault(key, Pool(*key))
        while (block := pool.take(size)) is None:
            self._grow(pool, size)
        block.state, block.requested = "allocated", nbytes
        self.active[block.address] = block
        self._count("alloc", block, 1, 1, 0)
        return block

    def record_stream(self, block: Block, stream: Hashable) -> None:
        if stream != block.stream and stream not in block.used_on:
            block.used_on.append(stream)

    def free(self, block: Block) -> None:
        block.state = "pending"
        self._count("free_requested", block, -1, 0, 0)
        if not block.used_on:
            self._recycle(block)
        elif self.capturing:
            self.deferred.append(block)
        else:
            self._record_events(block)

    def _record_events(self, block: Block) -> None:
        for stream in block.used_on:
            pending = Pending(stream, self.driver.record_event(stream), block)
            self.waiting[pending] = None
            self.queue.push(pending)

    def begin_capture(self, private: PoolId) -> None:
        """A graph keeps the pool from now until its `release_pool`."""
        if private in self.capturing:
            raise RuntimeError("beginAllocateToPool: already recording to mempool_id")
        pools = [pool for pool in self.pools.values() if pool.id == private]
        if not self.graphs[private] and (
            any(pool.cached for pool in pools) or any(b.segment.pool in pools for b in self.active.values())
        ):
            raise RuntimeError(
                "it->second->use_count > 0 INTERNAL ASSERT FAILED: the pool still has memory, but all its "
                "graphs are gone"
            )
        self.graphs[private] += 1
        self.capturing.add(private)

    def end_capture(self, private: PoolId) -> None:
        self.capturing.remove(private)
        while self.deferred and not self.capturing:
            self._record_events(self.deferred.pop(0))

    def release_pool(self, private: PoolId) -> None:
        """Called by a finalizer, so at any moment."""
        self.graphs[private] -= 1

    def empty_cache(self) -> None:
        """Blocks the host until every pending block is reusable, then returns wholly free segments.

        It spares the pools that graphs keep, and does nothing during a capture.
        """
        if self.capturing:
            return
        self.stats.counts["num_sync_all_streams"] += 1
        for pending in list(self.waiting):
            pending.event.synchronize()
        self._process_events()
        for pool in list(self.pools.values()):
            for block in () if self.graphs[pool.id] else pool.pop_whole_segments():
                self.driver.free(block.address)
                self.stats.counts["num_device_free"] += 1
                self._count("segment_free", block, 0, 0, -1)

    def use(self, policy: Policy) -> None:
        """Hands whatever is pending over to a new queue."""
        self.queue = policy()
        for pending in self.waiting:
            self.queue.push(pending)

    def set_fraction(self, fraction: float) -> None:
        """As `torch.cuda.set_per_process_memory_fraction`."""
        if not 0 <= fraction <= 1:
            raise ValueError(f"Invalid fraction value: {fraction}. Allowed range: 0~1")
        self.fraction = fraction

    def _process_events(self) -> None:
        if not self.waiting or self.capturing:
            return
        for pending in list(self.queue.pop_finished()):
            if pending not in self.waiting:
                raise RuntimeError(
                    f"{type(self.queue).__name__}.pop_finished must return each pushed entry once, "
                    f"but returned one that it had already returned or was never given"
                )
            del self.waiting[pending]
            pending.block.used_on.remove(pending.stream)
            if not pending.block.used_on:
                self._recycle(pending.block)

    def _recycle(self, block: Block) -> None:
        del self.active[block.address]
        block.segment.pool.give_back(block)
        self._count("free_completed", block, 0, -1, 0)

    def _grow(self, pool: Pool, request: int) -> None:
        """Takes a new segment. If there is no room, it empties the cache and tries once more."""
        size = segment_size(request)
        if (address := self._ask_driver(size)) is None:
            self.empty_cache()
            self.stats.counts["num_alloc_retries"] += 1
            if (address := self._ask_driver(size)) is None:
                self.stats.counts["num_ooms"] += 1
                self.on_failure(request, pool)
                raise torch.OutOfMemoryError(self._out_of_memory(size))
        block = Block(Segment(address, size, pool), address, size)
        pool.add(block)
        self.stats.counts["num_device_alloc"] += 1
        self._count("segment_alloc", block, 0, 0, 1)

    def _ask_driver(self, size: int) -> int | None:
        return self.driver.malloc(size) if self.reserved + size <= self.fraction * self.capacity else None

    def _out_of_memory(self, size: int) -> str:
        def show(nbytes: float) -> str:
            return f"{nbytes / MiB:.2f} MiB" if nbytes <= 1024 * MiB else f"{nbytes / 1024 / MiB:.2f} GiB"

        allowed = f"{show(self.fraction * self.capacity)} allowed; " if self.fraction < 1 else ""
        return (
            f"CUDA out of memory. Tried to allocate {show(size)}. GPU {self.device} has a total capacity of "
            f"{show(self.capacity)}. {allowed}{show(self.allocated)} is allocated by PyTorch, and "
            f"{show(self.reserved - self.allocated)} is reserved by PyTorch but unallocated."
        )

    def _count(self, action: Action, block: Block, allocated: int, in_use: int, reserved: int) -> None:
        """Each number is 1 if the block has become that, and -1 if it has ceased to be."""
        pool, size = block.segment.pool, block.size
        self.allocated += allocated * size
        self.in_use += in_use * size
        self.reserved += reserved * size
        self.stats.add(
            pool.is_small,
            allocated,
            in_use,
            reserved,
            pool.split_count,
            allocated * size,
            in_use * size,
            reserved * size,
            pool.split_bytes,
            in_use * block.requested,
        )
        pool.split_count = pool.split_bytes = 0
        for observer in self.observers:
            observer(action, block)
