"""Segments, the blocks that they are cut into, and the pools that cache free blocks."""

from bisect import bisect_left, insort
from collections.abc import Hashable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Any, Literal

from streamschool.trace.history import GRAIN

MiB = 1 << 20
LARGEST_SMALL = MiB

PoolId = tuple[int, int]  # of a private pool, which serves only the CUDA graphs that are captured into it
NO_POOL: PoolId = (0, 0)


def segment_size(size: int) -> int:
    """How much is taken from CUDA when no cached block can hold `size` bytes."""
    if size <= LARGEST_SMALL:
        return 2 * MiB
    return 20 * MiB if size < 10 * MiB else size + -size % (2 * MiB)


@dataclass(slots=True, eq=False)
class Segment:
    """One `cudaMalloc`. Only allocations on its pool's stream can use it."""

    address: int
    size: int
    pool: "Pool"


@dataclass(slots=True, eq=False)
class Block:
    """A piece of a segment. Every allocation gets a new object, which is stale once it is reusable."""

    segment: Segment
    address: int
    size: int
    before: "Block | None" = field(default=None, repr=False)
    after: "Block | None" = field(default=None, repr=False)
    state: Literal["allocated", "pending", "cached"] = "cached"
    requested: int = 0
    used_on: list[Hashable] = field(default_factory=list)  # recorded streams whose work may be unfinished
    freed_at: Any = None  # the site, if the allocator hears of the free only later
    freed_by: Any = None  # and the thread's lane

    @property
    def stream(self) -> Hashable:
        return self.segment.pool.stream

    @property
    def is_private(self) -> bool:
        return self.segment.pool.id != NO_POOL

    @property
    def offset(self) -> int:
        return self.address - self.segment.address

    @property
    def is_split(self) -> bool:
        return self.size < self.segment.size


_fit = attrgetter("size", "address")


class Pool:
    """The cached blocks of one stream and one size class, in a private pool or in none."""

    def __init__(self, stream: Hashable, small: bool, id: PoolId = NO_POOL) -> None:
        self.stream, self.is_small, self.id = stream, small, id
        self.name = "small_pool" if small else "large_pool"
        self.least_rest = GRAIN if small else LARGEST_SMALL + 1
        self.cached: list[Block] = []  # by size, then address
        self.split_count = self.split_bytes = 0  # change in cached part-segments since the stats were updated

    def add(self, block: Block) -> None:
        """Caches a block, and makes its neighbours point to it."""
        insort(self.cached, block, key=_fit)
        if block.before:
            block.before.after = block
        if block.after:
            block.after.before = block
        if block.size < block.segment.size:
            self.split_count += 1
            self.split_bytes += block.size

    def _pop(self, size: int, address: int) -> Block | None:
        """The first cached block from that size and address on."""
        index = bisect_left(self.cached, (size, address), key=_fit)
        if index == len(self.cached):
            return None
        block = self.cached.pop(index)
        if block.size < block.segment.size:
            self.split_count -= 1
            self.split_bytes -= block.size
        return block

    def take(self, size: int) -> Block | None:
        """Cuts `size` bytes from the smallest block that has them. A rest too small to use stays attached."""
        block = self._pop(size, 0)
        if block and block.size - size >= self.least_rest:
            self.add(Block(block.segment, block.address + size, block.size - size, block, block.after))
            block.size = size
        return block

    def give_back(self, block: Block) -> None:
        """Caches the block's bytes, merged with cached neighbours."""
        first = last = block
        if (before := block.before) and before.state == "cached":
            self._pop(before.size, before.address)
            first = before
        if (after := block.after) and after.state == "cached":
            self._pop(after.size, after.address)
            last = after
        size = last.address + last.size - first.address
        self.add(Block(block.segment, first.address, size, first.before, last.after))
        block.state, block.before, block.after = "cached", None, None

    def pop_whole_segments(self) -> list[Block]:
        whole = [block for block in self.cached if not block.is_split]
        self.cached = [block for block in self.cached if block.is_split]
        return whole
