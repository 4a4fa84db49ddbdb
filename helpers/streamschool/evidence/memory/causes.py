"""From one device's blocks to the moment that matters, and what filled the memory then."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

from streamschool.evidence.memory.growth import Growth, Trend, trend, trend_until
from streamschool.evidence.memory.holders import Lines, Piece, Pool, pieces_at
from streamschool.trace.lifetimes import BEFORE, Lifetimes
from streamschool.trace.steps import Memory

Cause = Literal["leak", "fragmentation", "stranded-cache", "pending-frees", "large-step"]
When = Literal["out of memory", "peak", "dump", "start"]  # the last, if the history begins after the peak
MiB = 1 << 20
SMALLEST_PILE = 4 * MiB
SMALLEST_WASTE = 64 * MiB  # every stream's pool begins with 22 MiB
MOST_IDLE = 3  # times the bytes that were ever in use at once
MOST_IN_FLIGHT = 3  # a prefetch rightly keeps so many blocks pending


class Request(NamedTuple):
    """The allocation that failed."""

    nbytes: int
    source: str
    pool: Pool
    device_free: int
    errors: int  # in the whole history; this is the last
    later: int  # allocations that followed it
    context: str  # such as the caller of a helper


@dataclass
class Account:
    """One device at its last failure, or else at its peak."""

    cause: Cause | None
    moment: int
    totals: Memory
    pieces: list[Piece]
    trend: Trend
    leaks: list[Growth]  # the growths that are large enough to matter
    pool: Pool  # that was in need of memory, or else the largest
    request: Request | None = None
    when: When = "peak"
    is_late: bool = False  # the snapshot shows only what was left after the job's peak

    @property
    def active(self) -> int:
        return self.totals.allocated + self.totals.pending

    def cache(self, *, own: bool) -> list[Piece]:
        """That which `pool` can use, or that which it can't."""
        return [p for p in self.pieces if p.state == "cached" and (p.pool == self.pool) == own]

    def is_riddled(self, enough: float) -> bool:
        """A loop filled the memory, some of its blocks were let go, and those that stay part the gaps."""
        gaps = [piece.nbytes for piece in self.pieces if piece.is_gap and not piece.pool.private]
        return 2 * self.trend.released >= sum(gaps) >= max(enough, 3 * max(gaps, default=1))


def total(items: Iterable[Piece | Growth]) -> int:
    return sum(item.nbytes for item in items)


def account_of(device: Lifetimes) -> Account:
    if not device.failures:
        return _at_peak(device)
    account = _at_failure(device)
    # cuDNN asks for workspaces that may not fit. Such an error must not hide a fault of the steps after it.
    if account.cause == "large-step" and account.request and account.request.later:
        peak = _at_peak(device)
        return peak if peak.cause and peak.moment > account.moment else account
    return account


def _at(device: Lifetimes, moment: int, growth: Trend, pool: Pool | None = None) -> Account:
    totals, pieces = device.memory.get(moment) or device.memory[moment + 1], pieces_at(device, moment)
    leaks = _that_matter(growth.growths, totals.allocated)
    return Account(None, moment, totals, pieces, growth, leaks, pool or Pool(0, False))


def _that_matter(growths: list[Growth], allocated: int) -> list[Growth]:
    if total(growths) < max(MiB, allocated / 20) and sum(one.per_step for one in growths) < MiB:
        return []  # such as a list of losses without their graphs
    least = total(growths) / 100
    return [one for one in growths if one.nbytes >= least]


def _at_failure(device: Lifetimes) -> Account:
    """The allocator has by now waited for pending blocks, and given back every segment that it could."""
    moment, entry = device.failures[-1]
    account = _at(device, moment, trend(device, moment), Pool.of(entry))
    nbytes, free = int(entry["size"]), int(entry.get("device_free", 0))
    later = sum(block.born > moment for block in device.blocks)
    place = device.place(entry)
    context = Lines(device).context(place, moment + 1)
    account.request = Request(nbytes, place.source, account.pool, free, len(device.failures), later, context)
    account.when = "out of memory"
    # If CUDA had room, a limit on the process refused the request, and the room below that is not recorded.
    missing = nbytes - free if free < nbytes else nbytes / 2
    own, others = total(account.cache(own=True)), total(account.cache(own=False))
    _, _, allocated, pending, reserved = account.totals
    enough = max(missing, reserved / 4)
    wasted: Cause = "stranded-cache" if others > own else "fragmentation"
    if account.is_riddled(max(missing, reserved / 10)):
        account.cause, account.leaks = wasted, []
    elif total(account.leaks) >= enough and allocated >= own + others:
        account.cause = "leak"
    elif pending >= max(enough, own + others):  # only during a graph's capture, when nothing may wait
        account.cause = "pending-frees"
    elif own + others >= enough:
        account.cause = wasted
    else:
        account.cause = "leak" if _is_crowded_out(device, account, nbytes) else "large-step"
    return account


def _is_crowded_out(device: Lifetimes, account: Account, request: int) -> bool:
    """Whether the step, without what has leaked, needed no more than an earlier one had."""
    if not account.leaks:
        return False
    earlier = max(sample.allocated for at, sample in device.memory.items() if at < account.leaks[0].latest)
    return account.totals.allocated + request - total(account.leaks) <= earlier


def _at_peak(device: Lifetimes) -> Account:
    memory = device.memory
    peak = max(reversed(memory), key=lambda moment: memory[moment].allocated + memory[moment].pending)
    growth = trend(device, max(memory))
    if peak < max(memory) and not _that_matter(growth.growths, memory[peak].allocated):
        earlier = trend_until(device, peak) or growth
        growth = growth._replace(growths=earlier.growths, doubtful=growth.doubtful or earlier.doubtful)
    account = _at(device, peak, growth)
    if found := _pile(device, account) or _riddled(device, account):
        return found
    if account.leaks:
        account.cause = "leak"
    elif found := _wasted_cache(device, account):
        return found
    elif not growth.repeats:
        unused = memory[BEFORE].reserved - account.active
        only_frees = peak < max(memory) and all(block.born == BEFORE for block in device.blocks)
        account.is_late = only_frees or unused >= max(SMALLEST_WASTE, account.totals.reserved / 3)
    account.when = "dump" if not device.actions else "start" if peak == BEFORE else "peak"
    return account


def _pile(device: Lifetimes, at_peak: Account) -> Account | None:
    """At the peak, or else at its own."""
    enough = max(SMALLEST_PILE, min(at_peak.active / 5, max(SMALLEST_WASTE, at_peak.active / 20)))
    for moment in at_peak.moment, max(device.memory, key=lambda moment: device.memory[moment].pending):
        if (pending := device.memory[moment].pending) >= enough and pending >= total(at_peak.leaks):
            account = _at(device, moment, at_peak.trend)
            if pending > MOST_IN_FLIGHT * max(p.nbytes for p in account.pieces if p.state == "pending"):
                return replace(account, cause="pending-frees", when="peak" if device.actions else "dump")
    return None


def _riddled(device: Lifetimes, at_peak: Account) -> Account | None:
    """At the dump, or when the allocator last had to take more."""
    end = max(device.memory)
    for moment in (end, *_last_rise(device)) if at_peak.trend.released else ():
        account = _at(device, moment, at_peak.trend if moment == end else trend(device, moment))
        if account.is_riddled(max(SMALLEST_WASTE, account.totals.reserved / 4)):
            when: When = "dump" if moment == end else "peak"
            return replace(account, cause="fragmentation", leaks=[], pool=_largest_pool(account), when=when)
    return None


def _last_rise(device: Lifetimes) -> list[int]:
    """The allocation for which the reserved bytes last rose to their peak, if the history has it."""
    most = max(sample.reserved for sample in device.memory.values())
    rises = [at for (_, a), (at, b) in pairwise(device.memory.items()) if a.reserved < b.reserved == most]
    return [min(at + 1, max(device.memory)) for at in rises[-1:]]


def _largest_pool(account: Account) -> Pool:
    pools = Counter[Pool]()
    for piece in account.pieces:  # a graph's pool looks idle between replays, and is not
        pools[piece.pool] += piece.nbytes * (not piece.pool.private)
    return pools.most_common(1)[0][0]


def _wasted_cache(device: Lifetimes, at_peak: Account) -> Account | None:
    """Cache is an alarm only if the allocator took far more from CUDA than the job ever used at once."""
    reserved = max(sample.reserved for sample in device.memory.values())
    enough = max(SMALLEST_WASTE, reserved / 3)
    if reserved - at_peak.active < enough or not device.actions:
        return None
    rise = _last_rise(device)
    account = _at(device, rise[0], at_peak.trend) if rise else replace(at_peak)
    account.pool = _largest_pool(account)
    taken = device.actions[rise[0] - 1][0] if rise else None
    gaps = total(piece for piece in account.cache(own=True) if piece.is_gap)
    if total(piece for piece in account.cache(own=False) if not piece.pool.private) >= enough:
        account.cause = "stranded-cache"
    elif taken and Pool.of(taken) == account.pool:
        # Idle segments go back to CUDA when it runs out, so it takes far more of them.
        outgrown = total(account.cache(own=True)) - device.memory[BEFORE].reserved
        if gaps >= max(enough, taken["size"]) or outgrown >= max(enough, MOST_IDLE * at_peak.active):
            account.cause = "fragmentation"
    return account if account.cause else None
