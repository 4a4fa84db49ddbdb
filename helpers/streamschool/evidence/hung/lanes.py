"""Each rank's calls around the point where it stands, for the picture. Ranks that look alike share a lane."""

from bisect import bisect_left
from collections import defaultdict
from typing import Literal, NamedTuple

from streamschool.evidence.call_table import name_call
from streamschool.evidence.calls import UNRECORDED, Channel, name_ranks
from streamschool.evidence.diagnosis import Diagnosis, counterpart
from streamschool.evidence.hung.job import Job
from streamschool.evidence.hung.record import State
from streamschool.evidence.skips import overdue
from streamschool.evidence.waits import Row, Waits

BEFORE, AFTER = 2, 2
Look = Literal["over", "waits", "queued", "differs", "never called", "no record"]


class Box(NamedTuple):
    kind: str
    detail: str
    look: Look


class Lane(NamedTuple):
    ranks: list[int]
    before: tuple[Box, ...]
    after: tuple[Box, ...]  # from the call in which these ranks stand
    remark: str
    is_at_fault: bool


def lanes(job: Job, waits: Waits, found: Diagnosis | None) -> list[Lane]:
    """Those at fault come first, then those that wait directly for them."""
    culprits = set(found.culprits if found else ())
    channels = defaultdict(list)
    for channel, columns in job.pairing.columns.items():
        for rank in columns:
            channels[rank].append(channel)
    missed = {
        rank: at for at in reversed(found.rows if found else []) for rank in at[0].members if rank in culprits
    }
    alike: dict[tuple[tuple[Box, ...], tuple[Box, ...], str, bool], list[int]] = {}
    before: list[Box]
    for rank in job.world:
        if rank not in job.ranks:
            before, after, remark = [], [Box("no record", "", "no record")], ""
        elif found and found.cause == "mismatch":
            if rank not in job.pairing.columns[found.rows[0][0]]:
                continue
            (before, after), remark = _around(job, rank, found.rows[0], rank in culprits), ""
        else:
            before, after = _standing(job, rank, channels[rank], waits)
            absent = waits[rank][0].absent if rank in waits else []
            remark = f"waits for {name_ranks(absent)}" if absent else ""
            if found and found.cause == "not-called" and rank in missed:
                kind = counterpart(job.pairing, *missed[rank], [rank])
                gap = Box(kind, _detail(job, rank, missed[rank]), "never called")
                if not after:
                    after = [gap]
                else:  # where it was due, as far as earlier steps tell
                    since = job.pairing.last[rank][0] - _now(job, rank, waits) + 1
                    passed = (overdue(job.pairing, missed[rank][0], rank) or 0) - since
                    before.insert(max(len(before) - min(max(passed, 0), BEFORE - 1), 0), gap)
        alike.setdefault(
            (tuple(before[-BEFORE:]), tuple(after[:AFTER]), remark, rank in culprits), []
        ).append(rank)
    near = set(found.rows if found else ())

    def rank_of(lane: Lane) -> tuple[bool, bool, int]:
        is_near = any(one[:2] in near for one in waits.get(lane.ranks[0], ()))
        return not lane.is_at_fault, not is_near, -len(lane.ranks)

    return sorted((Lane(ranks, *look) for look, ranks in alike.items()), key=rank_of)


def _now(job: Job, rank: int, waits: Waits) -> int:
    """The place in the rank's log at which it stands."""
    return min(
        (job.pairing.places[one.channel][rank][one.row] for one in waits.get(rank, ())), default=1 << 62
    )


def _standing(job: Job, rank: int, channels: list[Channel], waits: Waits) -> tuple[list[Box], list[Box]]:
    stuck = {one[:2] for one in waits.get(rank, ())}
    now = _now(job, rank, waits)
    before: list[tuple[int, bool, Box]] = []
    after: list[tuple[int, bool, Box]] = []
    for channel in channels:
        calls, places = job.pairing.columns[channel][rank], job.pairing.places[channel][rank]
        ended, middle = job.ended[channel][rank], bisect_left(places, now)
        for row in range(max(middle - BEFORE, 0), min(middle + AFTER, len(calls))):
            if calls[row] is not UNRECORDED:
                look: Look = "waits" if (channel, row) in stuck else "over" if row < ended else "queued"
                box = Box(calls[row].kind, _detail(job, rank, (channel, row)), look)
                (before if row < middle else after).append((places[row], look != "waits", box))
    return [box for *_, box in sorted(before)], [box for *_, box in sorted(after)]


def _around(job: Job, rank: int, at: Row, is_at_fault: bool) -> tuple[list[Box], list[Box]]:
    channel, middle = at
    calls, states = job.pairing.columns[channel][rank], job.states[channel][rank]
    before: list[Box] = []
    after: list[Box] = []
    for row in range(max(middle - BEFORE, 0), min(middle + AFTER, len(calls))):
        # A call that differs can end on one rank and never on the others.
        is_over = row < job.ended[channel][rank] and (row < middle or states[row] >= State.RETIRED)
        look: Look = "over" if is_over else "waits" if row == middle else "queued"
        tensors = name_call(calls[row]).removeprefix(calls[row].kind).strip()
        box = Box(calls[row].kind, tensors, "differs" if is_at_fault and row == middle else look)
        (before if row < middle else after).append(box)
    return before, after


def _detail(job: Job, rank: int, at: Row) -> str:
    channel, row = at
    if channel.tag is None:
        group = "default" if channel.group.name == "0" else channel.group.description or str(channel.group)
        return f"{group} #{job.pairing.number(channel, row)}"
    sender, receiver = channel.members
    return (
        "from any rank"
        if sender == receiver
        else f"to rank {receiver}"
        if rank == sender
        else f"from rank {sender}"
    )
