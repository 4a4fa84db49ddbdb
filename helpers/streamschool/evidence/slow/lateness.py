"""Which rank the others wait for inside their collectives.

A collective ends on all its ranks at about the same moment. That pairs the kernels up, even where the
profiles begin at different steps, and shows how far apart the hosts' clocks are.
"""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from streamschool.evidence.slow.spans import Spans

# How far apart the ends of one collective may be, as a share of its length.
SLACK_IN_GROUP, SLACK_WITHOUT_GROUP = 0.5, 0.05
JITTER = 50e-6


class Traffic(NamedTuple):
    """One rank's collectives, by the name of their group. In an old profile that is "" for all."""

    groups: dict[str, np.ndarray]  # a start and an end in each row, in the order of the ends
    exposed: Spans
    bounds: tuple[float, float]  # of all its activity
    origin: float
    clock: str


class Lateness:
    def __init__(self, ranks: Mapping[int, Traffic]) -> None:
        self.ranks = ranks
        members = defaultdict(list)
        for rank, traffic in ranks.items():
            for group in traffic.groups:
                members[group].append(rank)
        self.members = {group: found for group, found in members.items() if len(found) > 1}
        self.shifts = self._shifts()  # from each rank's times to the first rank's
        bounds = np.array([np.add(traffic.bounds, self.shifts[rank]) for rank, traffic in ranks.items()])
        self.common = bounds[:, 0].max(), bounds[:, 1].min()  # the time that every profile covers
        self.waits_for: dict[int, dict[int, float]] = {rank: defaultdict(float) for rank in ranks}
        self.waiting = dict.fromkeys(ranks, Spans())
        self.compared = 0
        for group, found in self.members.items():
            self._compare(group, found)
        self.waited = {rank: (self.waiting[rank] & ranks[rank].exposed).seconds for rank in ranks}

    def transfers(self, rank: int) -> float:
        """The exposed time that is known not to be waiting."""
        rest = self.ranks[rank].exposed - self.waiting[rank]
        return max(float(rest.between(*np.subtract(self.common, self.shifts[rank]))), 0.0)

    def costs(self) -> dict[int, float]:
        """What each rank costs the peer that waits longest for it. Being kept waiting is not being late."""
        worst, waited = dict.fromkeys(self.ranks, 0.0), self.waited
        for rank, waits in self.waits_for.items():
            for late, seconds in waits.items():
                worst[late] = max(worst[late], min(seconds, waited[rank]))
        return {rank: seconds - waited[rank] for rank, seconds in worst.items()}

    def _shifts(self) -> dict[int, float]:
        zero = next(iter(self.ranks.values())).origin
        shifts = {rank: traffic.origin - zero for rank, traffic in self.ranks.items()}
        left = list(self.ranks)
        while left:
            reached = [left.pop(0)]
            for known in reached:
                for rank in list(left):
                    if shared := self.ranks[rank].groups.keys() & self.ranks[known].groups.keys():
                        shifts[rank] = shifts[known] + self._shift(rank, known, sorted(shared))
                        left.remove(rank)
                        reached.append(rank)
        return shifts

    def _shift(self, rank: int, known: int, groups: list[str]) -> float:
        own, other = self.ranks[rank], self.ranks[known]
        by_clock = own.origin - other.origin
        if own.clock and own.clock == other.clock:
            return by_clock
        pairs = [(own.groups[group][:, 1], other.groups[group][:, 1]) for group in groups]

        def misses(shift: float) -> np.ndarray:
            return np.concatenate(
                [theirs[_nearest(theirs, ours + shift)] - ours - shift for ours, theirs in pairs]
            )

        ours, theirs = max(pairs, key=lambda pair: len(pair[0]))
        count = min(len(ours), len(theirs))
        by_order = [np.median(theirs[:count] - ours[:count]), np.median(theirs[-count:] - ours[-count:])]
        guesses = [guess + float(np.median(misses(guess))) for guess in (by_clock, *by_order)]
        errors = [float(np.median(np.abs(misses(guess)))) for guess in guesses]
        # Steps repeat, so another order may fit nearly as well as the clocks do.
        return guesses[0 if errors[0] <= 2 * min(errors) + JITTER else int(np.argmin(errors))]

    def _compare(self, group: str, ranks: list[int]) -> None:
        times = [self.ranks[rank].groups[group] + self.shifts[rank] for rank in ranks]
        reference = max(times, key=len)
        rows = np.array([own[_nearest(own[:, 1], reference[:, 1])] for own in times])
        starts, ends = rows[..., 0], rows[..., 1]
        longer = np.maximum(ends - starts, reference[:, 1] - reference[:, 0])
        slack = SLACK_IN_GROUP if group else SLACK_WITHOUT_GROUP
        paired = np.abs(ends - reference[:, 1]) <= slack * longer + JITTER
        paired &= [_nearest(reference[:, 1], own) == np.arange(len(reference)) for own in ends]
        self.compared += int((paired.sum(axis=0) > 1).sum())
        arrivals = np.where(paired, starts, -np.inf)
        last, arrival = arrivals.argmax(axis=0), arrivals.max(axis=0)
        for row, rank in enumerate(ranks):
            mine, shift = paired[row], self.shifts[rank]
            begin, end = starts[row, mine] - shift, np.minimum(arrival, ends[row])[mine] - shift
            self.waiting[rank] |= Spans(begin, end)
            totals = np.bincount(last[mine], self.ranks[rank].exposed.between(begin, end))
            for late in np.flatnonzero(totals).tolist():
                self.waits_for[rank][ranks[late]] += float(totals[late])


def _nearest(moments: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    return ((moments[1:] + moments[:-1]) / 2).searchsorted(wanted)
