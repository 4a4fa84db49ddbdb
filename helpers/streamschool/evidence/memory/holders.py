"""Who holds a device's reserved bytes at one moment."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from streamschool.trace.history import EFFECTS
from streamschool.trace.lifetimes import BEFORE, Block, Lifetimes
from streamschool.trace.snapshot_stacks import NO_PYTHON, NOWHERE, UNKNOWN, Part, Place, place_of

State = Literal["allocated", "pending", "cached"]
EARLIER = "(allocated before the history begins)"


class Pool(NamedTuple):
    """A cached block serves only allocations of its own pool."""

    stream: int
    private: bool  # of a CUDA graph or a MemPool

    @classmethod
    def of(cls, record: dict[str, Any]) -> "Pool":
        """Of a segment or an entry."""
        return cls(int(record["stream"]), any(record.get("segment_pool_id") or record.get("pool_id") or ()))

    def __str__(self) -> str:
        if self.private:
            return "CUDA graphs or MemPools"
        return f"stream {self.stream:#x}" if self.stream else "the default stream"


class Piece(NamedTuple):
    """A block, or a stretch of cache."""

    state: State
    nbytes: int
    source: str
    detail: str
    pool: Pool
    is_gap: bool = False  # cache that can't go back to CUDA, as its segment is partly in use


class Holder(NamedTuple):
    """The bytes of one line in one state.

    Cached bytes belong to the line whose block keeps their segment in use, or else to the one that took it.
    """

    state: State
    nbytes: int
    source: str
    blocks: int
    detail: str  # of most of the bytes: the library's line or a helper's caller, the freeing line, the pool


class _Span(NamedTuple):
    start: int
    end: int
    pool: Pool
    place: Place


def holders_of(pieces: list[Piece]) -> list[Holder]:
    """Largest first. On a tie, the bytes that no tensor uses."""
    groups: dict[tuple[State, str], Counter[str]] = {}
    blocks = Counter((piece.state, piece.source) for piece in pieces)
    for piece in pieces:
        groups.setdefault((piece.state, piece.source), Counter())[piece.detail] += piece.nbytes
    holders = []
    for (state, source), details in groups.items():
        detail = details.most_common(1)[0][0]
        detail = f"{detail} (mostly)" if detail and len(details) > 1 else detail
        holders.append(Holder(state, details.total(), source, blocks[state, source], detail))
    return sorted(holders, key=lambda holder: (-holder.nbytes, holder.state == "allocated"))


class Lines:
    """Where a device's blocks came from, in words."""

    def __init__(self, device: Lifetimes) -> None:
        self.has_stacks = device.has_stacks
        places = {block.place for block in device.blocks} | {device.place(e) for _, e in device.failures}
        calls = Counter(source for source, _ in {(place.source, place.callers[:1]) for place in places})
        self.helpers = {source for source, callers in calls.items() if callers > 1}
        # `backward()` makes the first gradient itself, before a thread without Python frames takes over.
        self.seeds = [
            b for b in device.blocks if b.place.part is Part.BACKWARD and b.place.source != NO_PYTHON
        ]

    def source(self, place: Place, born: int) -> str:
        return EARLIER if place.source == UNKNOWN and born == BEFORE and self.has_stacks else place.source

    def context(self, place: Place, born: int) -> str:
        """The line further out, where the source alone says little."""
        if place.source == NO_PYTHON:
            at = bisect_left(self.seeds, born, key=lambda block: block.born)
            return f"after {self.seeds[at - 1].place.source}" if at else ""
        return f"called from {place.callers[0]}" if place.source in self.helpers and place.callers else ""


def pieces_at(device: Lifetimes, moment: int) -> list[Piece]:
    """They add up to the reserved bytes."""
    blocks = sorted((b for b in device.blocks if b.born <= moment < b.reusable), key=lambda b: b.address)
    starts = [block.address for block in blocks]
    pieces, lines = [], Lines(device)
    for block in blocks:
        place, pool = block.place, Pool(block.stream, False)
        source, context = lines.source(place, block.born), lines.context(place, block.born)
        if block.freed > moment:
            detail = f"in {place.inner}" if place.inner != place.source else ""
            pieces.append(Piece("allocated", block.nbytes, source, _joined(detail, context), pool))
        else:
            detail = f"freed at {block.freed_at.source}" if block.freed_at is not NOWHERE else ""
            pieces.append(Piece("pending", block.nbytes, source, _joined(context, detail), pool))
    for span in _spans(device, moment):
        inside = blocks[bisect_left(starts, span.start) : bisect_left(starts, span.end)]
        pieces += _cache(span, inside, lines)
    return pieces


def _joined(*details: str) -> str:
    return "; ".join(filter(None, details))


def _cache(span: _Span, blocks: list[Block], lines: Lines) -> Iterator[Piece]:
    if not blocks:
        source = lines.source(span.place, BEFORE)
        yield Piece("cached", span.end - span.start, source, f"idle, for {span.pool}", span.pool)
        return
    for before, after in zip([None, *blocks], [*blocks, None], strict=True):
        start = before.address + before.nbytes if before else span.start
        if (nbytes := (after.address if after else span.end) - start) > 0:
            older = min(filter(None, (before, after)), key=lambda block: block.born)
            source = lines.source(older.place, older.born)
            yield Piece("cached", nbytes, source, f"gaps, for {span.pool}", span.pool, is_gap=True)


def _spans(device: Lifetimes, moment: int) -> list[_Span]:
    """The reserved addresses: the final ones, with every later action undone."""
    changes = [(at, entry) for at, (entry, _) in enumerate(device.actions) if EFFECTS[entry["action"]][2]]
    takers = {e["addr"]: e for at, e in changes if at <= moment and EFFECTS[e["action"]][2] > 0}

    def span(start: int, nbytes: int, record: dict[str, Any], frames: Any) -> _Span:
        place = device.place(takers[start]) if start in takers else NOWHERE
        place = place_of(frames or None) if place is NOWHERE else place
        return _Span(int(start), int(start + nbytes), Pool.of(record), place)

    def start_of(span: _Span) -> int:
        return span.start

    spans = sorted(
        (span(s["address"], s["total_size"], s, s.get("frames")) for s in device.segments), key=start_of
    )
    for at, entry in reversed(changes):
        if at <= moment:
            break
        undone = span(entry["addr"], entry["size"], entry, None)
        first = last = bisect_left(spans, undone.start, key=start_of)
        first -= first > 0 and spans[first - 1].end >= undone.start
        while last < len(spans) and spans[last].start <= undone.end:
            last += 1
        spans[first:last] = _undo(entry["action"], undone, spans[first:last])
    return spans


def _undo(action: str, undone: _Span, touching: list[_Span]) -> list[_Span]:
    """An expandable segment grows and shrinks by pages, so its spans join and split."""
    before = [s._replace(end=min(s.end, undone.start)) for s in touching if s.start < undone.start]
    after = [s._replace(start=max(s.start, undone.end)) for s in touching if s.end > undone.end]
    if action == "segment_unmap":
        joined = [*before, undone, *after]
        return [joined[0]._replace(end=joined[-1].end)]
    return [*before, undone, *after] if action == "segment_free" else [*before, *after]
