"""The answer for a hung job, in words."""

from collections.abc import Iterator, Sequence, Sized
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from streamschool.evidence.call_table import name_call
from streamschool.evidence.calls import UNRECORDED, Call, Channel, name_ranks
from streamschool.evidence.diagnosis import Diagnosis, counterpart, first_mismatch, list_waits, root_cause
from streamschool.evidence.explanation import Explanation, Listing, Part
from streamschool.evidence.hung.doubts import doubts_of
from streamschool.evidence.hung.job import Job
from streamschool.evidence.hung.lanes import Lane, lanes
from streamschool.evidence.hung.record import State
from streamschool.evidence.waits import Row, Waits, awaited

MOST_LINES = 4
_ADVICE = {
    "not-called": "Look for a branch, an exception or a shorter loop that kept {who} from the call, or for "
    "what held it up. If the job was still running when it was dumped, the call may only be late.",
    "mismatch": "Calls pair up by their order alone, so the ranks must agree on each one's kind, size and "
    "dtype.",
    "cycle": "Each waits for a call that another can make only after its own. Use one order on all ranks, "
    "and put sends and receives that face each other into one `batch_isend_irecv`. A skipped call can look "
    "the same.",
    "no-record": "A rank that dies leaves no record: read the launcher's log, and the system's, for {who}. "
    "If the file was only lost, add it, as the cause may lie further on.",
}
_UNSURE = (
    "This backend records neither where a `batch_isend_irecv` ends, nor whether it finished. Compare the "
    "order of these ranks' sends and receives, and see where their hosts stand, as with `py-spy dump`."
)
_STOPPED = "made no call after an earlier"


@dataclass(kw_only=True, repr=False, eq=False)
class HangExplanation(Explanation):
    kind = "hang"
    cause: str | None  # "not-called", "mismatch", "cycle" or "no-record"
    culprits: list[int]  # the ranks at the root, without those that only wait for them
    candidates: list[int]  # where the records can't name the culprits, the ranks that may be
    ranks: list[int]  # that left a record
    missing: list[int]  # that left none
    waiting: list[int]  # with an unfinished call
    sources: list[str]  # the lines of the calls at the root that wait or differ
    lanes: list[Lane] = field(default_factory=list)  # for the picture

    def facts(self) -> dict[str, Any]:
        names = ("cause", "culprits", "candidates", "ranks", "missing", "waiting", "sources")
        return {name: getattr(self, name) for name in names}


def report(job: Job) -> HangExplanation:
    waits = job.waits()
    suspected, lacking = _root(job, waits)
    found, candidates = (None, []) if lacking else _weigh(job, waits, suspected)
    cause = "no-record" if lacking else found.cause if found else None
    parts: list[Part]
    if candidates:
        headline, rows, culprits = _unsure(suspected, candidates), list(awaited(waits)), []
        parts = [_UNSURE, *([Listing(list_waits(waits, []))] if waits else [])]
    elif found:
        headline, rows, culprits = _headline(job, waits, found), found.rows, found.culprits
        advice = _ADVICE[found.cause].format(who=name_ranks(culprits))
        if found.cause == "mismatch" and (done := _finished(job, rows[0])):
            advice += f" This one finished on {name_ranks(done)} all the same, so don't trust its result."
        parts = [advice, Listing(found.details.replace(" of this call", ""))]
    else:
        headline, rows, culprits = _no_culprit(job, waits, lacking), list(awaited(waits)), []
        parts = [Listing(list_waits(waits, []))] if waits else []
    if calls := _calls(job, rows, waits, found):
        parts.insert(0, Listing("\n".join(f"{what}{_where(call)}" for what, call in calls)))
    at_root = [call for what, call in calls if _STOPPED not in what]
    backends = sorted({roster.group.backend for roster in job.rosters})
    return HangExplanation(
        headline=headline,
        label=f"recorded by {name_ranks(list(job.ranks))}{', on ' * bool(backends)}{' and '.join(backends)}",
        parts=parts,
        lessons=["08_hangs"] * bool(cause or waits or candidates),
        notes=list(_notes(job, cause, candidates)),
        cause=cause,
        culprits=culprits,
        candidates=candidates,
        ranks=list(job.ranks),
        missing=sorted(job.silent),
        waiting=sorted(waits),
        sources=list(dict.fromkeys(call.site[0] for call in at_root if call.site)),
        lanes=lanes(job, waits, found),
    )


def _root(job: Job, waits: Waits) -> tuple[Diagnosis | None, Channel | None]:
    """The cause, or else the group in which the trail ends for want of its list of members."""
    if mismatch := first_mismatch(job.pairing):
        return mismatch, None
    found = root_cause(job.pairing, waits, job.silent)
    # The hook hears late of a call's end, and a rank's death can end one for some ranks only.
    if job.early or (job.lagging and not job.is_hooked and not (found and found.cause == "no-record")):
        return None, None  # the dumps are of different moments, so their waits prove nothing
    return (found, None) if found else (None, next(iter(job.open), None))


def _weigh(job: Job, waits: Waits, found: Diagnosis | None) -> tuple[Diagnosis | None, list[int]]:
    """Without the culprits that may only be waiting in a batch. If none is left, the candidates."""
    if (found and found.cause != "not-called") or job.early:
        return found, []
    if not (waits or any(record.has_sites for mine in job.ranks.values() for record in mine)):
        return None, []
    held, ends, tangled, apart = doubts_of(job)
    if not found:  # taken apart, every sound exchange is a deadlock
        return None, sorted(tangled) if waits or tangled.isdisjoint(apart) else []
    if not (unsure := held.intersection(found.culprits) - waits.keys()):
        return found, []
    if unsure != set(found.culprits):
        return root_cause(job.pairing, waits, job.silent | unsure), []
    return None, sorted(unsure | ends | tangled)


def _unsure(suspected: Diagnosis | None, candidates: list[int]) -> str:
    who = name_ranks(candidates)
    if suspected:
        return (
            f"The records can't tell which of {who} is at fault: one that seems to have stopped may only be "
            "waiting in a batch of messages."
        )
    return (
        f"The records can't tell whether {who} wait for each other. They do if each batch of messages held "
        "up the next."
    )


def _finished(job: Job, at: Row) -> list[int]:
    channel, row = at
    return [
        rank for rank, one in job.states[channel].items() if row < len(one) and one[row] == State.FINISHED
    ]


def _headline(job: Job, waits: Waits, found: Diagnosis) -> str:
    who, at = name_ranks(found.culprits), found.rows[0]
    if found.cause == "cycle":
        places = [*dict.fromkeys(_name(job, row) for row in found.rows)]
        more = f"; and {len(places) - MOST_LINES:,} more" if len(places) > MOST_LINES else ""
        return f"Deadlock: {who} wait for each other, in {'; '.join(places[:MOST_LINES])}{more}."
    if found.cause == "mismatch":
        present = sum(at[1] < len(calls) for calls in job.pairing.columns[at[0]].values())
        is_odd = len(found.culprits) < present or present == 1
        odd = f"{_verb(found.culprits, 'differ')} from the rest" if is_odd else "disagree"
        call = "call" if at[0].tag is None else "the message"
        return f"Mismatch: {found.headline} in {call} {_place(job, at)}, where {who} {odd}."
    stuck = {rank: one for rank, mine in waits.items() for one in mine if one[:2] == at}
    waiters = f"{name_ranks(list(stuck))} {_verb(stuck, 'wait')}"
    if found.cause == "no-record":
        return f"{who.capitalize()} left no record, and {waiters} for that in {_name(job, at)}."
    culprits, absent = set(found.culprits), set(stuck[min(stuck)].absent)
    here, others = sorted(culprits & absent), sorted(culprits - absent)
    what = f"{counterpart(job.pairing, *at, here)} {_place(job, at)}"
    also = f" Other calls wait for {name_ranks(others)}." if others else ""
    return f"{name_ranks(here).capitalize()} never called {what}, for which {waiters}.{also}"


def _no_culprit(job: Job, waits: Waits, lacking: Channel | None) -> str:
    if lacking:
        return (
            f"The last call of {name_ranks(sorted(lacking.members))}, in {lacking.group}, seems to lack a "
            "rank, and the records don't list that group's members."
        )
    if job.early:
        return (
            f"These records can't show a hang: others went on past the last call of "
            f"{name_ranks(sorted(job.early))}, so the dumps seem to be of different moments. If they are "
            "not, start there."
        )
    if job.lagging:
        behind, at = sorted(job.lagging), next(iter(job.lagging.values()))
        return (
            f"The calls match, but {_name(job, at)} has finished on some ranks only. Either the job was "
            f"still running, or the GPU or network of {name_ranks(behind)} has stalled."
        )
    if waits:
        return (
            f"The calls match, but those of {name_ranks(sorted(waits))} have not finished. Either the job "
            "was still running, or the cause is not in the records: a kernel that never ends, the network, "
            "or a different root, reduction or split."
        )
    if job.silent:
        return (
            f"No recorded call waits, but there is no record of {name_ranks(sorted(job.silent))}, so the job "
            "may have stopped there."
        )
    if job.unpaired or any(State.RETIRED in one for ranks in job.states.values() for one in ranks.values()):
        return "The recorded calls match, and none is known to wait. Yet they can't rule a hang out."
    return "No call waits: the recorded calls match, and all have finished."


def _calls(job: Job, rows: Sequence[Row], waits: Waits, found: Diagnosis | None) -> list[tuple[str, Call]]:
    """The calls at the root, each with the ranks that made it."""
    cause, culprits = (found.cause, set(found.culprits)) if found else (None, set())
    parties: dict[tuple[str, Call], list[int]] = {}

    def add(rank: int, verb: str, call: Call) -> None:
        parties.setdefault((verb, call._replace(group=UNRECORDED.group, peer=None)), []).append(rank)

    for channel, row in rows if cause in ("cycle", None) else rows[:1]:
        for rank, calls in job.pairing.columns[channel].items():
            if row < len(calls) and calls[row] is not UNRECORDED:
                if cause == "mismatch":
                    add(rank, "called", calls[row])
                elif any(one[:2] == (channel, row) for one in waits.get(rank, ())):
                    add(rank, "waited in", calls[row])
    kept = sorted(parties, key=lambda party: parties[party][0] not in culprits)[:MOST_LINES]
    parties = {party: parties[party] for party in kept}
    for rank in sorted(culprits) if cause == "not-called" else ():
        if rank in waits:
            add(rank, "went on to", waits[rank][0].call)
        elif rank in job.pairing.last:
            add(rank, _STOPPED, job.pairing.columns[job.pairing.last[rank][1]][rank][-1])
    lines = islice(parties.items(), 2 * MOST_LINES)
    return [
        (f"  {name_ranks(sorted({*ranks}))} {verb} {name_call(call)}", call) for (verb, call), ranks in lines
    ]


def _where(call: Call) -> str:
    return "".join(f"\n      {'from' if depth else 'in'} {line}" for depth, line in enumerate(call.site[:3]))


def _notes(job: Job, cause: str | None, candidates: list[int]) -> Iterator[str]:
    records = [record for mine in job.ranks.values() for record in mine]
    if job.silent and cause not in ("no-record", None):
        yield f"There is no record of {name_ranks(sorted(job.silent))}."
    if (cause or candidates) and not any(record.has_sites for record in records):
        yield "There are no stacks. JSON never has them; a pickle does, unless `TORCH_INCLUDE_STACK_TRACE=0`."
    if any("gloo" in record.backends and not record.hooked for record in records):
        yield (
            "This release of Gloo records no sends or receives, no members of subgroups, and not whether a "
            "call ended well; that of torch 2.16 does. So a rank that seems idle may wait for a message."
        )
    elif not candidates and any(State.RETIRED in one.states for r in records for one in r.tracks.values()):
        yield "Some calls, such as batched sends and receives, were recorded without whether they finished."
        if cause == "not-called":
            yield "So a rank that seems to have stopped after such a call may be waiting in it."
    if job.unpaired:
        yield (
            f"Messages of {name_ranks(sorted(job.unpaired))} could not be paired, so those ranks may be "
            "waiting in one. A buffer that holds a whole step (`TORCH_FR_BUFFER_SIZE`) helps."
        )
    if not cause and any(record.only_active and not record.is_whole for record in records):
        yield "Finished calls were left out of the records, so they were not compared."
    if not (cause or candidates or job.early or job.lagging):
        yield from islice(_unanswered(job), MOST_LINES)


def _unanswered(job: Job) -> Iterator[str]:
    """A send or a broadcast can finish on its own."""
    for channel, columns in job.pairing.columns.items():
        most = max(map(len, columns.values()))
        behind = [rank for rank, calls in columns.items() if len(calls) < most]
        if behind and max(job.ended[channel].values()) >= most:
            what = f"{counterpart(job.pairing, channel, most - 1, behind)} {_place(job, (channel, most - 1))}"
            yield f"Nobody waits for it yet, but {name_ranks(behind)} did not call {what}."


def _name(job: Job, at: Row) -> str:
    kind = "the message" if at[0].tag is not None else counterpart(job.pairing, *at, [])
    return f"{kind} {_place(job, at)}"


def _place(job: Job, at: Row) -> str:
    channel, row = at
    if channel.tag is None:
        return f"#{job.pairing.number(channel, row)} of {channel.group}"
    return "from rank {} to rank {} in {}".format(*channel.members, channel.group)


def _verb(ranks: Sized, verb: str) -> str:
    return verb + "s" * (len(ranks) == 1)
