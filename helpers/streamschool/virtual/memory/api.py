"""`torch.cuda.memory` for virtual GPUs."""

import sys
from collections import deque
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from types import FrameType
from typing import Any

from streamschool.trace.cells import display_name
from streamschool.trace.frames import Origin, origin_of_frame
from streamschool.virtual.memory.allocator import Action, CachingAllocator
from streamschool.virtual.memory.blocks import Block, Pool, Segment

_STATES = {"allocated": "active_allocated", "pending": "active_pending_free", "cached": "inactive"}


def memory_api(
    allocators: Sequence[CachingAllocator], index_of: Callable[[Any], int], now: Callable[[], float]
) -> dict[str, Callable]:
    """Replacements by name. torch's other functions, such as `memory_allocated`, are built on these.

    `index_of` resolves a `device` argument, and `now` is the host's clock in seconds.
    """
    history = _History(allocators, now)

    def of(device: Any) -> CachingAllocator:
        return allocators[index_of(device)]

    def empty_cache() -> None:
        for allocator in allocators:
            allocator.empty_cache()

    def mem_get_info(device: Any = None) -> tuple[int, int]:
        return of(device).capacity - of(device).reserved, of(device).capacity

    return {
        "empty_cache": empty_cache,
        "mem_get_info": mem_get_info,
        "memory_stats_as_nested_dict": lambda device=None: of(device).stats.nested(),
        "reset_peak_memory_stats": lambda device=None: of(device).stats.reset_peaks(),
        "reset_accumulated_memory_stats": lambda device=None: of(device).stats.reset_accumulated(),
        "set_per_process_memory_fraction": lambda fraction, device=None: of(device).set_fraction(fraction),
        "get_per_process_memory_fraction": lambda device=None: of(device).fraction,
        "get_allocator_backend": lambda: "native",
        "memory_snapshot": lambda: history.snapshot()["segments"],
        "_record_memory_history": history.record,
        "_snapshot": history.snapshot,
    }


class _History:
    """Writes torch's snapshot format, with Python's stacks."""

    def __init__(self, allocators: Sequence[CachingAllocator], now: Callable[[], float]) -> None:
        self.allocators = allocators
        self.now = now
        self.entries: list[deque[dict]] = [deque(maxlen=0) for _ in allocators]
        self.has_stacks = self.is_observing = False
        self.stacks: dict[tuple[int, int], list[dict]] = {}  # of active blocks, by device and address
        for allocator in allocators:
            allocator.on_failure = partial(self._note_failure, allocator)

    def record(
        self,
        enabled: str | bool | None = "all",
        context: str | None = "all",
        stacks: str = "all",
        max_entries: int | None = None,
        device: Any = None,
    ) -> None:
        for allocator in () if self.is_observing else self.allocators:
            allocator.observers.append(partial(self._note, allocator.device))
        self.has_stacks, self.is_observing = bool(enabled and context), True
        length = max_entries if enabled in ("all", True) else 0
        self.entries = [deque(entries, maxlen=length) for entries in self.entries]

    def _note(self, device: int, action: Action, block: Block) -> None:
        if action == "free_completed":
            self.stacks.pop((device, block.address), None)
        if not self.has_stacks and self.entries[device].maxlen == 0:
            return
        entry = self._add(device, action, block.requested or block.size, block.segment.pool)
        entry["addr"] = block.address
        if action == "alloc":
            self.stacks[device, block.address] = entry["frames"]
        elif action == "free_requested" and self.has_stacks and block.freed_at:  # we hear of it only later
            source = block.freed_at.source
            entry["frames"] = [_frame(source.file, source.line, "")] if source else []

    def _note_failure(self, allocator: CachingAllocator, size: int, pool: Pool) -> None:
        self._add(allocator.device, "oom", size, pool)["device_free"] = (
            allocator.capacity - allocator.reserved
        )

    def _add(self, device: int, action: str, size: int, pool: Pool) -> dict[str, Any]:
        entry = {
            "action": action,
            "size": size,
            "stream": _handle(pool.stream),
            "pool_id": pool.id,
            "time_us": round(self.now() * 1e6),
            "frames": _stack() if self.has_stacks else [],
        }
        self.entries[device].append(entry)
        return entry

    def snapshot(self, device: Any = None, augment_with_fx_traces: bool = False) -> dict[str, Any]:
        segments: list[dict] = []
        for allocator in self.allocators:
            cached = [block for pool in allocator.pools.values() for block in pool.cached]
            blocks: dict[Segment, list[Block]] = {}
            for block in sorted([*allocator.active.values(), *cached], key=lambda block: block.address):
                blocks.setdefault(block.segment, []).append(block)
            segments += [_describe(allocator.device, *item, self.stacks) for item in blocks.items()]
        return {"segments": segments, "device_traces": list(map(list, self.entries)), "simulated": True}


def _stack() -> list[dict]:
    """Innermost first, without this package's frames."""
    frames = []
    frame: FrameType | None = sys._getframe(1)
    while frame:
        if origin_of_frame(frame) > Origin.MACHINERY:
            frames.append(_frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames


@lru_cache(maxsize=4096)
def _frame(file: str, line: int, function: str) -> dict[str, Any]:
    """Shared between stacks, as torch's are, which keeps the pickle small."""
    return {"filename": display_name(file), "line": line, "name": function}


def _handle(stream: Any) -> int:
    return getattr(stream, "cuda_stream", stream)


def _describe(device: int, segment: Segment, blocks: list[Block], stacks: dict) -> dict[str, Any]:
    return {
        "device": device,
        "address": segment.address,
        "total_size": segment.size,
        "stream": _handle(segment.pool.stream),
        "segment_pool_id": segment.pool.id,
        "segment_type": segment.pool.name.removesuffix("_pool"),
        "allocated_size": sum(block.size for block in blocks if block.state == "allocated"),
        "active_size": sum(block.size for block in blocks if block.state != "cached"),
        "blocks": [
            {
                "address": block.address,
                "size": block.size,
                "requested_size": block.requested,
                "state": _STATES[block.state],
                "frames": stacks.get((device, block.address), []),
            }
            for block in blocks
        ],
    }
