"""An account of one device's memory, in words."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from streamschool.evidence.explanation import Explanation, Grid, Part
from streamschool.evidence.memory.causes import (
    SMALLEST_PILE,
    SMALLEST_WASTE,
    Account,
    Cause,
    Request,
    When,
    total,
)
from streamschool.evidence.memory.growth import Growth
from streamschool.evidence.memory.holders import EARLIER, Holder, Piece, holders_of
from streamschool.text import format_bytes as size
from streamschool.trace.lifetimes import RECORD, Lifetimes
from streamschool.trace.snapshot_stacks import NO_PYTHON, UNKNOWN
from streamschool.trace.steps import Memory

MOST_ROWS = 10
_EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True"
_ADVICE: dict[Cause | None, str] = {
    "leak": "Something still refers to the tensors of earlier steps. Look for a list, a cache or a running "
    "total that outlives the step. A loss or an output that is kept without `.detach()` or `.item()` also "
    "keeps what its graph saved, so the lines above made the tensors, and another may be the one that keeps "
    "them.",
    "pending-frees": "`memory_allocated()` does not count these blocks. Each waits for a stream that "
    "`record_stream` named, which torch does not log: between the allocation and the free, look for that "
    "call, a CUDA future, or a send or receive. Limit the work in flight, or keep each tensor alive until "
    "its own stream has waited for its last user.",
    "fragmentation": "A request needs one unbroken piece, and a segment goes back to CUDA only when all of "
    "it is free. The lines of the cached rows own the blocks between the gaps: allocate what lives long "
    "before the temporary tensors.",
    "stranded-cache": "A cached block serves only the stream, and the private pool, that it was allocated "
    "for. Allocate on one stream and let the others only use the tensors, and reuse a few streams.",
    "large-step": "The tensors that are needed at once do not fit. Make the largest lines smaller: a smaller "
    "batch, activation checkpointing, lower precision, or sharding.",
}
_PRIVATE = (
    "A CUDA graph or a `MemPool` keeps a private pool for as long as it lives, and `empty_cache()` can't "
    "take that back. Delete those that are no longer needed, and let graphs that never run at once share "
    "one: `torch.cuda.graph(second, pool=first.pool())`."
)
_OUTGROWN = (
    "Sizes grew, and a segment can't serve a request that is larger than itself. Idle ones go back to CUDA "
    "when it runs out, which stalls the job, and until then nothing else can have them. Run the largest "
    f"batch first, pad to a few sizes, or set `{_EXPANDABLE}`."
)
_LATE = (
    "If the job ran out of memory, its tensors were freed before the dump, as they are when the exception "
    "has been handled. Dump inside the `except` block, where they still live, and record the history with "
    "a `max_entries` that holds several steps."
)
_WHEN: dict[When, str] = {
    "out of memory": "At that moment",
    "peak": "At its peak",
    "dump": "When the snapshot was taken",
    "start": "When the history begins",
}


@dataclass(kw_only=True, repr=False, eq=False)
class MemoryExplanation(Explanation):
    """Of the one file and device that is worst off."""

    kind: ClassVar[str] = "memory"
    cause: Cause | None
    file: str
    device: str
    holders: list[Holder]  # largest first; they add up to the reserved bytes
    growth: list[Growth]  # the lines that keep more with every step
    request: Request | None  # that failed
    when: When  # the moment that is explained
    totals: Memory  # at that moment
    memory: list[Memory]  # over the whole history

    def facts(self) -> dict[str, Any]:
        failed = self.request and {
            key: getattr(self.request, key) for key in ("nbytes", "source", "device_free")
        }
        return {
            **{name: getattr(self, name) for name in ("cause", "file", "device")},
            **{name: getattr(self.totals, name) for name in ("allocated", "pending", "reserved")},
            "request": failed,
            "holders": [holder._asdict() for holder in self.holders],
            "growth": [dict(zip(one._fields[:4], one, strict=False)) for one in self.growth],
        }


def report(file: str, label: str, device: Lifetimes, account: Account) -> MemoryExplanation:
    holders = holders_of(account.pieces)
    parts: list[Part] = [" ".join(_situation(device, account)), _table(holders)]
    if account.leaks:
        rows = [
            (size(g.per_step), f"{g.steps:,}", size(g.nbytes), g.source) for g in account.leaks[:MOST_ROWS]
        ]
        heads = "Kept each step", "Steps", "In all", "Line"
        parts += ["These lines hold more with every step:", Grid([heads, *rows], (0, 1, 2))]
    if advice := _advice(device, account):
        parts.append(advice)
    parts.append("For every block's whole stack, open the snapshot at https://pytorch.org/memory_viz.")
    return MemoryExplanation(
        headline=_headline(device, account, holders),
        label=label,
        parts=parts,
        lessons=["03_allocator_stall"] * bool(account.cause),
        notes=list(_notes(device, account, holders)),
        cause=account.cause,
        file=file,
        device=device.device,
        holders=holders,
        growth=account.leaks,
        request=account.request,
        when=account.when,
        totals=account.totals,
        memory=list(device.memory.values()),
    )


def _advice(device: Lifetimes, account: Account) -> str:
    if account.is_late:
        return _LATE
    others = account.cache(own=False)
    if account.cause == "stranded-cache" and 2 * total(p for p in others if p.pool.private) > total(others):
        return _PRIVATE
    if account.cause == "fragmentation" and not _is_mostly_gaps(account):
        return _OUTGROWN
    if account.cause == "fragmentation" and not _is_expandable(device):
        return f"{_ADVICE[account.cause]} Or set `{_EXPANDABLE}`, which gives back the gaps' pages."
    return _ADVICE.get(account.cause, "")


def _is_mostly_gaps(account: Account) -> bool:
    own = account.cache(own=True)
    return 2 * total(piece for piece in own if piece.is_gap) >= total(own)


def _is_expandable(device: Lifetimes) -> bool:
    return any(segment.get("is_expandable") for segment in device.segments)


def _headline(device: Lifetimes, account: Account, holders: list[Holder]) -> str:
    totals, request = account.totals, account.request
    top = {holder.state: holder for holder in reversed(holders)}
    active = (one for one in holders if one.state != "cached")
    most = next((f", with {size(one.nbytes)} from {one.source}" for one in active), "")
    used = f"{size(account.active)} of {size(totals.reserved)} reserved"
    match account.cause:
        case "leak":
            leak = account.leaks[0]
            what = (
                f"a leak. Each step keeps another {size(sum(one.per_step for one in account.leaks))}, "
                f"{'most of all ' * (len(account.leaks) > 1)}from {leak.source}, "
                f"which holds {size(leak.nbytes)} after {leak.steps:,} steps"
            )
        case "pending-frees":
            what = (
                f"pending frees. {size(totals.pending)} is freed but still waits for another stream, "
                f"with {size(top['pending'].nbytes)} from {top['pending'].source}"
            )
        case "fragmentation":
            own = account.cache(own=True)
            where = "beside blocks" if _is_mostly_gaps(account) else "in idle segments"
            what = (
                f"fragmentation. {size(total(own))} is cached, but in pieces of at most "
                f"{size(max(piece.nbytes for piece in own))}, most of all {where} from "
                f"{_largest(own, 'source')}"
            )
        case "stranded-cache":
            others = account.cache(own=False)
            what = (
                f"stranded cache. {size(total(others))} is cached in other pools than that of "
                f"{account.pool}, most of all for {_largest(others, 'pool')}, because of "
                f"{_largest(others, 'source')}"
            )
        case "large-step" if request and request.nbytes > totals.allocated:
            what = f"one large request. {request.source} asked for {size(request.nbytes)} at once"
        case "large-step":
            what = f"one large step. {size(totals.allocated)} is allocated at once{most}"
        case _ if account.is_late:
            since = "its history begins" if device.actions else "it was taken"
            return (
                f"The snapshot can't tell what filled the memory: {since} after the peak, with {used} in use."
            )
        case _:
            if account.trend.repeats and not _doubt(account):
                return f"No sign of a leak or of a pile of pending frees. At the peak, {used} is in use."
            return f"{used} is in use{most}. The snapshot can't tell whether that grows."
    return f"Out of memory: {what}." if request else f"Memory is lost to {what}."


def _largest(pieces: list[Piece], field: str) -> str:
    sums = Counter[str]()
    for piece in pieces:
        sums[str(getattr(piece, field))] += piece.nbytes
    return sums.most_common(1)[0][0]


def _situation(device: Lifetimes, account: Account) -> Iterator[str]:
    _, name, allocated, pending, reserved = account.totals
    if request := account.request:
        asker = "The backward pass" if request.source == NO_PYTHON else request.source
        yield f"{asker}, {request.context}," if request.context else asker
        yield f"asked for {size(request.nbytes)}, and CUDA had {size(request.device_free)} free."
    elif device.failures:
        yield "The job caught its out-of-memory errors and went on."
    elif device.actions and account.is_late:
        yield "An out-of-memory error may have dropped out of the history, which keeps the latest entries."
    elif device.actions:
        yield "The history has no out-of-memory error."
    cached = size(reserved - allocated - pending)
    yield f"{_WHEN[account.when]}, {name} had {size(reserved)} reserved:"
    yield f"{size(allocated)} allocated, {size(pending)} pending and {cached} cached."


def _table(holders: list[Holder]) -> Grid:
    firsts = {holder.state: holder for holder in reversed(holders)}.values()
    shown = [holder for at, holder in enumerate(holders) if at < MOST_ROWS or holder in firsts]
    rows: list[tuple[str, ...]]
    rows = [(size(one.nbytes), one.state, f"{one.blocks:,}", one.source, one.detail) for one in shown]
    if rest := len(holders) - len(shown):
        nbytes = sum(one.nbytes for one in holders) - sum(one.nbytes for one in shown)
        rows.append((size(nbytes), "", "", f"{rest:,} more", ""))
    return Grid([("Size", "State", "Blocks", "Line", ""), *rows], (0, 2))


def _doubt(account: Account) -> Growth | None:
    least = account.totals.allocated / (5 if account.request else 20)
    large = (one for one in account.trend.doubtful if one.nbytes >= least)
    return next(large, None) if account.cause in (None, "large-step") else None


def _notes(device: Lifetimes, account: Account, holders: list[Holder]) -> Iterator[str]:
    if request := account.request:
        if request.errors > 1:
            yield f"The history has {request.errors:,} out-of-memory errors. This is the last."
        if request.later:
            yield (
                f"The error was caught, perhaps by a library that had another way: {request.later:,} "
                "allocations followed."
            )
        if request.device_free >= request.nbytes + (20 << 20):  # a new segment is at most so much larger
            yield (
                "CUDA had room, so look for a limit on the process, such as "
                "`set_per_process_memory_fraction`."
            )
        else:
            yield (
                f"The allocator could have had {size(account.totals.reserved + request.device_free)} in "
                "all. If the GPU is much larger, other processes or libraries such as NCCL hold the rest, "
                "which no snapshot shows."
            )
        cached = account.totals.reserved - account.totals.allocated - account.totals.pending
        if account.cause == "large-step" and cached >= max(request.nbytes, account.totals.reserved / 20):
            remedy = "" if _is_expandable(device) else f" `{_EXPANDABLE}` may win that back."
            yield f"{size(cached)} is cached in gaps that the request can't use.{remedy}"
    if not account.cause and account.totals.pending >= max(SMALLEST_PILE, account.active / 5):
        yield (
            f"{size(account.totals.pending)} is pending: freed, but waiting for another stream. It is a few "
            "blocks, as in a prefetch, and no pile."
        )
    most = max(sample.reserved for sample in device.memory.values())
    if not account.cause and most - account.totals.reserved >= max(SMALLEST_WASTE, most / 3):
        yield f"At another time {size(most)} was reserved, though no more was in use. The rest was cache."
    if doubt := _doubt(account):
        yield (
            f"{doubt.source} ran {doubt.steps:,} times, and {size(doubt.nbytes)} of its tensors are still "
            "alive. That is normal for the layers of one step. If they were steps, it is a leak."
        )
    unnamed = Counter[str]()
    for holder in holders:
        unnamed[holder.source] += holder.nbytes * (holder.state != "cached")
    is_cut = unnamed[EARLIER] > account.totals.allocated / 5
    if not device.actions:
        yield (
            f"There is no history, so an earlier error, peak or growth can't be seen. Call `{RECORD}` "
            "first, and dump before you stop it."
        )
    elif not (account.trend.repeats or account.is_late) and (is_cut or not account.cause):
        yield (
            "The history has too few steps to show growth. Record at least five, with a `max_entries` that "
            "holds them."
        )
    if is_cut:
        yield (
            f"{size(unnamed[EARLIER])} is older than the history, and has no line. Begin to record earlier, "
            "or raise `max_entries`."
        )
    if unnamed[UNKNOWN] > account.totals.allocated / 5:
        yield (
            f"{size(unnamed[UNKNOWN])} has no stack. Call `{RECORD}` before it is allocated, with "
            '`context="all"`.'
        )
