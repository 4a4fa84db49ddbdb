"""The counters behind `torch.cuda.memory_stats`. Few programs ask, so changes are added up in batches."""

from struct import Struct

import numpy as np

POOLS = ("all", "small_pool", "large_pool")
NAMES = (
    *("allocation", "active", "segment", "inactive_split"),
    *("allocated_bytes", "active_bytes", "reserved_bytes", "inactive_split_bytes", "requested_bytes"),
)
FIELDS = ("current", "peak", "allocated", "freed")
COUNTS = "num_alloc_retries", "num_ooms", "num_sync_all_streams", "num_device_alloc", "num_device_free"
_CHANGE = Struct(f"{1 + len(NAMES)}q")
_BATCH = 512 * _CHANGE.size


class Stats:
    def __init__(self) -> None:
        self.counts = dict.fromkeys(COUNTS, 0)
        self._totals = np.zeros((len(POOLS), len(FIELDS), len(NAMES)), np.int64)
        self._changes = bytearray()

    def add(self, *change: int) -> None:
        """Whether it is in a small pool, then an amount for each of `NAMES`."""
        self._changes += _CHANGE.pack(*change)
        if len(self._changes) > _BATCH:
            self._add_up()

    def _add_up(self) -> np.ndarray:
        if self._changes:
            changes, self._changes = self._changes, bytearray()
            table = np.frombuffer(changes, np.int64).reshape(-1, 1 + len(NAMES)).T.copy()
            amounts, small = table[1:], table[1:] * table[0]
            by_pool = np.stack([amounts, small, amounts - small])
            running, growth = by_pool.cumsum(2), by_pool.clip(0).sum(2)
            current, peak, allocated, freed = self._totals.swapaxes(0, 1)
            np.maximum(peak, current + running.max(2), out=peak)
            current += running[..., -1]
            allocated += growth
            freed += growth - running[..., -1]
        return self._totals

    def current(self, name: str) -> int:
        return int(self._add_up()[0, 0, NAMES.index(name)])

    def reset_peaks(self) -> None:
        current, peak, _, _ = self._add_up().swapaxes(0, 1)
        peak[:] = current

    def reset_accumulated(self) -> None:
        self.counts = dict.fromkeys(self.counts, 0)
        _, _, allocated, freed = self._add_up().swapaxes(0, 1)
        allocated[:] = freed[:] = 0

    def nested(self) -> dict:
        """As `torch.cuda.memory_stats_as_nested_dict`."""
        stats = {
            name: {pool: dict(zip(FIELDS, row, strict=True)) for pool, row in zip(POOLS, rows, strict=True)}
            for name, rows in zip(NAMES, self._add_up().transpose(2, 0, 1).tolist(), strict=True)
        }
        # Blocks are oversize only under max_split_size_mb, which is not modelled.
        unused = {name: dict.fromkeys(FIELDS, 0) for name in ("oversize_allocations", "oversize_segments")}
        return stats | self.counts | unused | {"max_split_size": -1}
