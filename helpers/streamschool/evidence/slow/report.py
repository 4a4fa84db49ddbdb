"""The causes of all ranks, ranked and put into words."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from streamschool.evidence.calls import name_ranks
from streamschool.evidence.explanation import Explanation, Grid, Part
from streamschool.evidence.slow.holds import Cause
from streamschool.evidence.slow.lateness import Lateness
from streamschool.evidence.slow.summary import RankTime
from streamschool.text import format_seconds

ALARM = 0.05  # of a rank's time: a cause that costs less is not reported
MOST_ROWS, MOST_PLACES = 8, 3


class _Words(NamedTuple):
    name: str
    repair: str
    lesson: str


WORDS = {
    Cause.HOST_WAIT: _Words(
        "host waits",
        "The host waits for the GPU, whose queue then runs dry. Keep the value on the GPU, or read it later.",
        "01_streams_and_events",
    ),
    Cause.PAGEABLE_COPY: _Words(
        "pageable copies",
        "A copy of pageable memory is slow and holds the host. Pin the memory, and pass `non_blocking=True`.",
        "02_tensor_lifetime",
    ),
    Cause.LAUNCHES: _Words(
        "launches",
        "Kernels end sooner than the host launches them. Make them fewer and larger, or replay a CUDA graph.",
        "11_cuda_graphs",
    ),
    Cause.HOST_WORK: _Words(
        "host work",
        "The host is busy, and launches nothing. Shorten that work, or let it run while the GPU is busy.",
        "10_idle_gpu",
    ),
    Cause.COMMUNICATION: _Words(
        "communication",
        "Nothing computes during these collectives. Start them earlier, wait for them later, or send less.",
        "12_fsdp_overlap",
    ),
    Cause.LATE_RANK: _Words(
        "a late rank",
        "Its peers' collectives are long because they wait for it. Mend this rank, and not the network.",
        "10_idle_gpu",
    ),
}


class Loss(NamedTuple):
    cause: Cause
    seconds: float  # on `rank`, or for a late rank on the peer that waits longest
    rank: int  # the one at fault, or the worst of `ranks`
    source: str  # the costliest of `places`
    share: float
    ranks: list[int]
    places: dict[str, float]


@dataclass(kw_only=True, repr=False, eq=False)
class ProfileExplanation(Explanation):
    kind: ClassVar[str] = "profile"
    ranks: list[RankTime]
    causes: list[Loss]
    lateness: Lateness

    @property
    def culprits(self) -> list[int]:
        return [loss.rank for loss in self.causes if loss.cause is Cause.LATE_RANK]

    @property
    def notable(self) -> list[RankTime]:
        """Few enough ranks to show: those that are blamed, then from the most and the least busy inwards."""
        by_work = sorted(self.ranks, key=lambda one: one.computing / (one.seconds or 1))
        extremes = [one.rank for pair in zip(by_work, reversed(by_work), strict=True) for one in pair]
        chosen = list(dict.fromkeys([*(loss.rank for loss in self.causes), *extremes]))[:MOST_ROWS]
        return [one for one in self.ranks if one.rank in chosen]

    def division(self, one: RankTime) -> dict[str, float]:
        """Seconds that add up to the rank's time."""
        lost = dict.fromkeys(Cause, 0.0) | one.lost
        lost[Cause.LATE_RANK] = self.lateness.waited[one.rank] if self.culprits else 0.0
        lost[Cause.COMMUNICATION] -= lost[Cause.LATE_RANK]
        return {"computing": one.computing, **{str(cause): lost[cause] for cause in Cause}, **one.other}

    def facts(self) -> dict[str, Any]:
        ranks = [
            {
                "rank": r.rank,
                "idle": r.idle,
                "overlap": r.overlap,
                "seconds": r.seconds,
                "division": self.division(r),
            }
            for r in self.ranks
        ]
        return {"ranks": ranks, "causes": [loss._asdict() for loss in self.causes]}


def explain_ranks(
    ranks: Mapping[int, RankTime], world_size: int, label: str, notes: list[str]
) -> ProfileExplanation:
    lateness = Lateness({rank: one.traffic for rank, one in ranks.items()})
    causes = sorted(_causes(ranks, lateness), key=lambda loss: -loss.seconds)
    found = ProfileExplanation(
        headline="", label=label, ranks=list(ranks.values()), causes=causes, lateness=lateness, notes=notes
    )
    found.headline = _headline(found)
    for number, loss in enumerate(causes, 1):
        found.parts += _paragraphs(number, loss, ranks, found)
    found.parts += _division(found)
    found.lessons = sorted({"10_idle_gpu", *(WORDS[loss.cause].lesson for loss in causes)}) if causes else []
    found.notes[:0] = _doubts(found, world_size)
    return found


def _doubts(found: ProfileExplanation, world_size: int) -> Iterator[str]:
    if max(one.stalled - ALARM * one.seconds for one in found.ranks) > 0:
        yield (
            "The GPU is idle for long although work is queued. Another process may be using it, or the "
            "profile may lack some kernels."
        )
    if any(one.outside > one.seconds / 10 for one in found.ranks):
        outside = format_seconds(max(one.outside for one in found.ranks))
        yield (
            f"The steps spend another {outside} before the GPU's first activity or after its last. That is "
            "not counted: profile more steps."
        )
    if {Cause.COMMUNICATION, Cause.LATE_RANK} & {loss.cause for loss in found.causes}:
        if len(found.ranks) < max(world_size, 2):
            given = f"{len(found.ranks)} of {world_size} ranks" if world_size else "one rank"
            yield f"A late rank may be among those whose profiles are missing: this is {given}."
        elif not found.lateness.compared:
            yield "No collective could be paired across the ranks, so a late rank would not be seen."


def _causes(ranks: Mapping[int, RankTime], lateness: Lateness) -> Iterator[Loss]:
    """No second is counted twice: a late rank's own delays, and its peers' waiting, are its lateness."""
    lost = {rank: dict.fromkeys(Cause, 0.0) | one.lost for rank, one in ranks.items()}
    late = {rank: cost for rank, cost in lateness.costs().items() if cost >= ALARM * ranks[rank].seconds > 0}
    for rank, cost in late.items():
        peers = [other for other in ranks if other not in late] or list(ranks)

        def excess(own: float, theirs: list[float]) -> float:
            return own - sorted(theirs)[len(theirs) // 2]

        reasons = {
            "its kernels take longer": excess(ranks[rank].computing, [ranks[p].computing for p in peers])
        }
        left = cost
        extra = {cause: excess(lost[rank][cause], [lost[peer][cause] for peer in peers]) for cause in Cause}
        for cause in sorted(extra, key=lambda cause: -extra[cause]):
            places, seconds = ranks[rank].places.get(cause, {}), min(extra[cause], left)
            if places and seconds > 0:
                usual = ranks[peers[0]].places.get(cause, {})
                where = max(places, key=lambda place: places[place] - usual.get(place, 0))
                reasons[f"{WORDS[cause].name}: {where}"] = seconds
                lost[rank][cause], left = lost[rank][cause] - seconds, left - seconds
        reasons = {why: min(seconds, cost) for why, seconds in reasons.items() if seconds > cost / 10}
        share = cost / ranks[max(peers, key=lambda peer: lateness.waits_for[peer].get(rank, 0))].seconds
        yield _loss(Cause.LATE_RANK, cost, share, rank, [rank], reasons or {"not seen in its profile": cost})
    for rank in ranks if late else ():
        lost[rank][Cause.COMMUNICATION] = lateness.transfers(rank)
    for cause in Cause:
        if hit := [rank for rank, one in ranks.items() if lost[rank][cause] >= ALARM * one.seconds > 0]:
            worst = ranks[max(hit, key=lambda rank: lost[rank][cause])]
            seconds = lost[worst.rank][cause]
            places = {
                where: part * seconds / worst.lost[cause] for where, part in worst.places[cause].items()
            }
            yield _loss(cause, seconds, seconds / worst.seconds, worst.rank, hit, places)


def _loss(
    cause: Cause, seconds: float, share: float, rank: int, ranks: list[int], places: dict[str, float]
) -> Loss:
    costliest = sorted(places.items(), key=lambda item: -item[1])[:MOST_PLACES]
    shown = {where: part for where, part in costliest if part >= costliest[0][1] / 10}
    return Loss(cause, seconds, rank, costliest[0][0], min(share, 1), ranks, shown)


def _headline(found: ProfileExplanation) -> str:
    total = sum(one.seconds for one in found.ranks) or 1
    if not found.causes and sum(one.outside for one in found.ranks) > total:
        return (
            f"This is too short to judge: the GPU's work spans only {format_seconds(found.ranks[0].seconds)}."
        )
    share = sum(one.computing for one in found.ranks) / total
    computes = (
        f"{'The GPUs compute' if len(found.ranks) > 1 else 'The GPU computes'} for {share:.0%} of the time"
    )
    if found.causes:
        loss = found.causes[0]
        if loss.cause is Cause.LATE_RANK:
            return f"Rank {loss.rank} is late, which costs another rank {loss.share:.0%} of its time."
        worst = f" on rank {loss.rank}" * (len(found.ranks) > 1)
        return f"{computes}. The costliest cause is {WORDS[loss.cause].name}, at {loss.share:.0%}{worst}."
    rest = {name: sum(one.other[name] for one in found.ranks) / total for name in found.ranks[0].other}
    large = "".join(f" Another {part:.0%} is: {name}." for name, part in rest.items() if part >= ALARM)
    return f"{computes}, and none of the usual causes costs {ALARM:.0%}.{large}"


def _paragraphs(
    number: int, loss: Loss, ranks: Mapping[int, RankTime], found: ProfileExplanation
) -> list[Part]:
    one, words, waited = ranks[loss.rank], WORDS[loss.cause], found.lateness.waited[loss.rank]
    title = words.name.capitalize()
    if loss.cause is Cause.LATE_RANK:
        title = f"Rank {loss.rank} is late"
    elif len(ranks) > 1:
        title += f" on {name_ranks(loss.ranks)}" + f", most on rank {loss.rank}" * (len(loss.ranks) > 1)
    steps = f" in {one.steps} steps" * (one.steps > 1)
    text = f"{number}. {title}: {format_seconds(loss.seconds)}{steps}, or {loss.share:.0%}. {words.repair}"
    if loss.cause is Cause.LAUNCHES:
        count, length, distance = one.pace
        text += f" Of {count:,} launches, the median runs for {format_seconds(length)}"
        text += f" and comes {format_seconds(distance)} after the last."
    elif loss.cause is Cause.HOST_WORK and (hidden := sum(one.after_waits.values())) > loss.seconds / 4:
        wait = max(one.after_waits, key=one.after_waits.__getitem__)
        text += f" Without the host's wait just before it ({wait}), queued kernels would hide"
        text += f" {format_seconds(min(hidden, loss.seconds))} of it."
    elif loss.cause is Cause.COMMUNICATION and not found.culprits and waited > loss.seconds / 4:
        text += f" {format_seconds(waited)} of it is waiting, but no one rank is late throughout."
    rows = [(format_seconds(seconds), where) for where, seconds in loss.places.items()]
    if (rest := loss.seconds - sum(loss.places.values())) > loss.seconds / 100:
        rows.append((format_seconds(rest), "elsewhere"))
    return [text, Grid([("lost", "where"), *rows], (0,))]


def _division(found: ProfileExplanation) -> list[Part]:
    shown = found.notable
    columns, heads = [found.division(one) for one in shown], [f"rank {one.rank}" for one in shown]
    parts = [("The GPU's time", *heads), ("in all", *(format_seconds(one.seconds) for one in shown))]
    for name in columns[0]:
        shares = [
            max(column[name], 0) / (one.seconds or 1) for column, one in zip(columns, shown, strict=True)
        ]
        if max(shares) >= 0.0005:
            parts.append((part_name(name), *(f"{share:.1%}" for share in shares)))
    totals = [("Idle and overlap", *heads), ("nothing at all runs", *(f"{one.idle:.1%}" for one in shown))]
    if any(one.overlap is not None for one in shown):
        overlaps = ("-" if one.overlap is None else f"{one.overlap:.1%}" for one in shown)
        totals.append(("collectives hidden by kernels", *overlaps))
    some = [f"These are {len(shown)} of {len(found.ranks)} ranks."] * (len(shown) < len(found.ranks))
    numbers = tuple(range(1, len(shown) + 1))
    return [*some, Grid(parts, numbers), Grid(totals, numbers)]


def part_name(key: str) -> str:
    """The words for a key of `division`."""
    return WORDS[Cause(key)].name if key in WORDS else key
