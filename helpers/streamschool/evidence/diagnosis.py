"""From the ranks' logs to the root cause of a hang or a wrong result."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Set
from itertools import pairwise, zip_longest
from typing import Literal, NamedTuple

from streamschool.evidence.call_table import call_table
from streamschool.evidence.calls import NEW_GROUP, UNRECORDED, Call, Channel, Pairing, RankLog, name_ranks
from streamschool.evidence.replay import replay
from streamschool.evidence.skips import overdue, skippers
from streamschool.evidence.waits import Row, Stuck, Waits, awaited, on_cycles

Columns = Mapping[int, list[Call]]
_ITSELF = -1  # the other side of what a rank gives to itself
MOST_WAITS, MOST_TABLES = 10, 4


class Diagnosis(NamedTuple):
    cause: Literal["mismatch", "not-called", "cycle", "no-record"]
    headline: str
    details: str
    culprits: list[int]  # the ranks at the root, without those that only wait for them
    rows: list[Row]  # the calls that it is about


def diagnose(logs: Mapping[int, RankLog], hung: bool) -> Diagnosis | None:
    """The order between groups is judged only if the ranks are `hung`, as many orders are harmless."""
    pairing = Pairing(logs)
    if mismatch := first_mismatch(pairing):
        return mismatch
    if hung:
        return root_cause(pairing, replay(pairing) or replay(pairing, at_worst=True))
    abandoned = frozenset[str]().union(*(log.abandoned for log in logs.values()))
    for channel, columns in pairing.columns.items():
        if channel.group.name in abandoned or len(set(map(len, columns.values()))) == 1:
            continue
        row = min(map(len, columns.values()))
        absent = [rank for rank, calls in columns.items() if len(calls) == row]
        return _not_called(pairing, channel, row, absent, "")
    return None


def first_mismatch(pairing: Pairing) -> Diagnosis | None:
    """Of several, that of `new_group` or else the oldest, since one leads to others."""

    def precedence(found: tuple[Channel, int, str, list[int]]) -> tuple[bool, int]:
        channel, row, *_ = found
        places = pairing.places[channel].items()
        ages = [pairing.last[rank][0] - at[row] for rank, at in places if row < len(at) and at[row] >= 0]
        return not channel.group.backend, min(ages)

    mismatches = [
        (channel, *found)
        for channel, columns in pairing.columns.items()
        if (found := _differ(channel, columns))
    ]
    if not mismatches:
        return None
    channel, row, what, culprits = max(mismatches, key=precedence)
    table = call_table(pairing, channel, _notes(pairing, channel, row, what), set(culprits))
    return Diagnosis("mismatch", what, table, culprits, [(channel, row)])


def _differ(channel: Channel, columns: Columns) -> tuple[int, str, list[int]] | None:
    agreed = set()
    for row, cells in enumerate(zip_longest(*columns.values(), fillvalue=UNRECORDED)):
        if (key := tuple(map(id, cells))) not in agreed:
            calls = {rank: call for rank, call in zip(columns, cells, strict=True) if call is not UNRECORDED}
            for what, values in _aspects(channel, calls):
                if len(set(values.values())) > 1:
                    return row, what, _at_fault(columns, row, values)
            agreed.add(key)
    return None


def _aspects(channel: Channel, calls: Mapping[int, Call]) -> Iterator[tuple[str, dict[int, object]]]:
    """What must be the same on every rank, each with the words for its being different."""
    if channel.tag is None:
        yield "different collectives", {rank: call.kind for rank, call in calls.items()}
    rule = f"different {NEW_GROUP} calls (every rank must make each of them, in the same order)"
    yield rule, {rank: call.ranks for rank, call in calls.items()}
    yield "different roots", {rank: call.root for rank, call in calls.items() if call.root is not None}
    yield "different reductions", {rank: call.reduction for rank, call in calls.items() if call.reduction}
    yield "different dtypes", {rank: frozenset(call.dtypes) for rank, call in calls.items() if call.dtypes}
    size = len(channel.members) if channel.group.is_exact else -1
    place = {r: at for at, r in enumerate(channel.members) if r in calls and len(calls[r].gives) == size}
    even = {rank: call for rank, call in calls.items() if not place or "coalesced" in call.kind}
    sized = {rank: call.shapes for rank, call in even.items() if call.shapes and not call.totals}
    yield "different sizes", {rank: tuple(map(math.prod, shapes)) for rank, shapes in sized.items()}
    for giver in place:
        for taker in place:
            given, taken = calls[giver].gives[place[taker]], calls[taker].takes[place[giver]]
            if given != taken:
                what = f"rank {giver} gives {given:,} elements, and rank {taker} takes {taken:,}"
                yield (
                    f"different sizes ({what})",
                    {giver: given, (taker if taker != giver else _ITSELF): taken},
                )
    totals: dict[int, object] = {rank: call.totals for rank, call in calls.items() if call.totals}
    if len(totals) == size:
        given, taken = map(sum, zip(*(call.totals for call in calls.values()), strict=True))
        if given != taken:
            is_one_odd = len(set(totals.values())) == 2
            what = f"different sizes (the ranks give {given:,} elements in all, and take {taken:,})"
            yield what, totals if is_one_odd else {rank: rank for rank in totals}


def _at_fault(columns: Columns, row: int, values: Mapping[int, object]) -> list[int]:
    """A tie goes against the ranks that did something new, if the others did as in earlier steps."""
    if len(suspects := _minority(values)) < len(values) or not row:
        return suspects
    turns = {rank: (columns[rank][row - 1], columns[rank][row]) for rank in suspects}
    habits = {rank: [*pairwise(columns[rank][:row])].count(turn) for rank, turn in turns.items()}
    usual = {values[rank] for rank, times in habits.items() if times > 1}
    novel = [rank for rank in suspects if values[rank] not in usual]
    return novel if novel and len(usual) == 1 and not any(habits[rank] for rank in novel) else suspects


def _minority(values: Mapping[int, object]) -> list[int]:
    """The ranks that differ from the largest party; all of them, if there is a tie."""
    (common, most), (_, next_most) = Counter(values.values()).most_common(2)
    return sorted(
        rank for rank, value in values.items() if rank != _ITSELF and (value != common or most == next_most)
    )


def _notes(pairing: Pairing, channel: Channel, row: int, what: str) -> dict[int, str]:
    """Different call sites are often right (`if rank == 0: ... else: ...`), so alone they never count.

    Once the ranks do disagree, they show where the ranks began to be out of step.
    """
    first, columns = row, pairing.columns[channel]
    while first and channel.tag is None and len(_sites(columns, first - 1)) > 1:
        first -= 1
    return {row: what} | {
        first: f"first divergence: {'called from different lines' if first < row else what}"
    }


def _sites(columns: Columns, row: int) -> set[tuple[str, ...]]:
    return {calls[row].site for calls in columns.values() if row < len(calls) and calls[row].site}


def _not_called(pairing: Pairing, channel: Channel, row: int, absent: list[int], waits: str) -> Diagnosis:
    what = f"not called by {name_ranks(absent)}"
    table = call_table(pairing, channel, _notes(pairing, channel, row, what), set(absent))
    headline = f"{counterpart(pairing, channel, row, absent)} {what}"
    return Diagnosis("not-called", headline, f"{waits}\n\n{table}".strip(), absent, [(channel, row)])


def counterpart(pairing: Pairing, channel: Channel, row: int, absent: list[int]) -> str:
    """The kind of call that the other ranks expect from the `absent` ones."""
    others = (calls for rank, calls in pairing.columns[channel].items() if rank not in absent)
    kinds = (calls[row].kind for calls in others if row < len(calls) and calls[row] is not UNRECORDED)
    kind = next(kinds, "collective" if channel.tag is None else "send")
    return {"send": "recv", "recv": "send"}.get(kind, kind)


def root_cause(pairing: Pairing, waits: Waits, silent: Set[int] = frozenset()) -> Diagnosis | None:
    """Where the waits end: at ranks that wait for nobody, on a cycle, or at ranks that left no log."""
    absent = awaited(waits)
    ends = {rank for ranks in absent.values() for rank in ranks} - waits.keys()
    blamed = absent
    if not (culprits := ends - silent) and (cycle := on_cycles(waits)):
        if not (blamed := skippers(pairing, cycle)):
            return _cycle(pairing, waits, cycle)
        culprits = {rank for ranks in blamed.values() for rank in ranks}
    if not (roots := culprits or ends):
        return None
    rows = [row for row, ranks in blamed.items() if not roots.isdisjoint(ranks)]

    def urgency(row: Row) -> tuple[bool, float]:
        """First the calls that wait for no one else, and among them the one that was due next."""
        late = overdue(pairing, row[0], min(roots.intersection(blamed[row])))
        return roots.issuperset(absent[row]), -math.inf if late is None else late

    rows.sort(key=urgency, reverse=True)
    (channel, row), listing = rows[0], list_waits(waits, rows)
    missed = [rank for rank in blamed[rows[0]] if rank in roots]
    if culprits:
        found = _not_called(pairing, channel, row, missed, listing * (len(absent) > 1))
        return found._replace(culprits=sorted(culprits), rows=rows)
    what = f"no record of {name_ranks(sorted(ends))}"
    return Diagnosis("no-record", what, listing, sorted(ends), rows)


def list_waits(waits: Waits, first: list[Row]) -> str:
    parties: dict[Row, list[int]] = {row: [] for row in first}
    for rank, stuck in waits.items():
        for one in stuck:
            parties.setdefault((one.channel, one.row), []).append(rank)
    lines = ["Who waits for whom:"]
    for (channel, row), ranks in list(parties.items())[:MOST_WAITS]:
        _, _, call, absent = next(one for one in waits[ranks[0]] if one[:2] == (channel, row))
        whom = f"for {name_ranks(absent)}" if absent else "which no rank is known to be missing from"
        lines.append(f"  {name_ranks(ranks)} in {call.kind} of {channel.group}, {whom}")
    if rest := sorted({rank for ranks in list(parties.values())[MOST_WAITS:] for rank in ranks}):
        lines.append(f"  {name_ranks(rest)} in {len(parties) - MOST_WAITS:,} other calls")
    return "\n".join(lines)


def _unreached(pairing: Pairing, stuck: Stuck) -> str:
    """On a GPU the host runs on, so the table has the very call that is awaited."""
    is_issued = all(stuck.row < len(pairing.columns[stuck.channel].get(rank, ())) for rank in stuck.absent)
    return (
        f"not reached by {name_ranks(stuck.absent)}{': issued, but queued behind another call' * is_issued}"
    )


def _cycle(pairing: Pairing, waits: Waits, cycle: Waits) -> Diagnosis:
    stuck = {(one.channel, one.row): one for mine in cycle.values() for one in mine}
    shown = list(stuck.values())[:MOST_TABLES]
    tables = [call_table(pairing, one.channel, {one.row: _unreached(pairing, one)}, cycle) for one in shown]
    places = ", and ".join(dict.fromkeys(f"in {one.call.kind} of {one.channel.group}" for one in shown))
    headline = f"{name_ranks(list(cycle))} wait for each other, {places}"
    details = "\n\n".join([list_waits(waits, list(stuck)), *tables])
    return Diagnosis("cycle", headline, details, list(cycle), list(stuck))
