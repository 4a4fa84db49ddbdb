"""The new NCCL records neither where a batch of messages ends, nor whether the host waited for it.

`Job` takes the kindest reading, in which a rank may seem idle though it waits. This is the harshest.
"""

import math
from collections import defaultdict, deque
from itertools import groupby
from typing import NamedTuple

from streamschool.evidence.calls import Channel
from streamschool.evidence.hung.batches import is_buffered, unsure
from streamschool.evidence.hung.job import Job
from streamschool.evidence.waits import Row, Stuck, awaited, on_cycles

MOST_READINGS = 64  # past them, every rank that may still wait is a candidate


class Doubts(NamedTuple):
    held: set[int]  # the ranks that may be waiting
    ends: set[int]  # those that they wait for, and that are not known to wait
    tangled: set[int]  # those on a deadlock in some reading
    apart: set[int]  # those whose batches can't be told from each other


def doubts_of(job: Job) -> Doubts:
    if not (worst := _AtWorst(job)).queues:
        return Doubts(set(), set(), set(), set())
    waits = worst.waits()
    held, tangled = set(waits), set[int]()
    ends = {rank for ranks in awaited(waits).values() for rank in ranks} - held
    for _ in range(MOST_READINGS):
        if waits.keys() <= tangled or not (cycle := on_cycles(waits)):
            break
        tangled.update(cycle)
        # Suppose that these ranks had begun one more, to find the deadlocks of the kinder readings too.
        if not sum(map(worst.widen, cycle)):
            break
        waits = worst.waits()
    else:
        tangled.update(waits)
    return Doubts(held, ends, tangled, worst.apart)


class _AtWorst:
    """A launch begins when the one before has ended. Unless stacks part them, every message is a launch."""

    def __init__(self, job: Job) -> None:
        self.job = job
        rows: dict[int, list[Row]] = defaultdict(list)
        for (rank, _), messages in unsure(job.pairing, job.states, job.ended)[1].items():
            rows[rank] += [row for _, row in messages]
        for channel, ended in job.ended.items() if any(rows.values()) else ():
            for rank, count in ended.items() if channel.group.backend == "nccl" else ():
                rows[rank] += [(channel, at) for at in range(count, len(job.pairing.places[channel][rank]))]
        self.apart = {  # without stacks; or with a message twice in one batch, as if a loop had made several
            rank
            for channel, columns in job.pairing.places.items()
            for rank, places in columns.items()
            if channel.tag is not None and places and rank in rows
            if len({*places}) < len(places) or not job.pairing.columns[channel][rank][-1].site
        }
        self.queues = {rank: self._launches(rank, mine) for rank, mine in rows.items() if mine}
        self.begun = dict.fromkeys(self.queues, 1)  # how many at the head of each queue

    def _order(self, rank: int, channel: Channel, row: int) -> tuple[float, int]:
        is_apart = channel.tag is not None and rank in self.apart
        return self.job.pairing.places[channel][rank][row], is_apart and self.job.numbers[channel][rank][row]

    def _launches(self, rank: int, rows: list[Row]) -> deque[list[Row]]:
        def order(row: Row) -> tuple[float, int]:
            return self._order(rank, *row)

        return deque(list(same) for _, same in groupby(sorted(rows, key=order), order))

    def _has_begun(self, rank: int, channel: Channel, row: int) -> bool:
        if row >= len(self.job.pairing.columns[channel].get(rank, ())):
            return False
        queue = self.queues.get(rank)
        front = self._order(rank, *queue[self.begun[rank] - 1][0]) if queue else (math.inf, 0)
        return self._order(rank, channel, row) <= front

    def _stuck(self, rank: int) -> list[Stuck]:
        found = []
        for channel, row in self.queues[rank][0]:
            call = self.job.pairing.columns[channel][rank][row]
            absent = [other for other in channel.members if not self._has_begun(other, channel, row)]
            if row >= self.job.ended[channel][rank] or (absent and not is_buffered(call)):
                found.append(Stuck(channel, row, call, absent))
        return found

    def waits(self) -> dict[int, list[Stuck]]:
        moved = True
        while moved:
            moved = False
            for rank, queue in self.queues.items():
                while queue and not self._stuck(rank):
                    queue.popleft()
                    self.begun[rank], moved = max(self.begun[rank] - 1, 1), True
        return {rank: self._stuck(rank) for rank, queue in self.queues.items() if queue}

    def widen(self, rank: int) -> bool:
        can = self.begun[rank] < len(self.queues[rank])
        self.begun[rank] += can
        return can
