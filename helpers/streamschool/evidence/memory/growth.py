"""Which lines keep more memory with every step. A snapshot marks no steps: its stacks tell them."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import groupby, pairwise
from statistics import median
from typing import NamedTuple

from streamschool.trace.lifetimes import BEFORE, Block, Lifetimes
from streamschool.trace.snapshot_stacks import NOWHERE, Part

FEWEST_TRAINING_STEPS = 3  # with a backward pass, or other signs of a whole step, between each two
FEWEST_STEPS = 5  # of any other loop
FEWEST_ENLARGEMENTS = 8
SMALLEST_WEIGHT = 4096


class Growth(NamedTuple):
    source: str
    nbytes: int  # that it holds
    steps: int
    per_step: int
    latest: int  # the moment at which its last step began


class Trend(NamedTuple):
    growths: list[Growth]  # largest first
    doubtful: list[Growth]  # whose steps are few, or may be a model's layers
    repeats: bool  # whether the history is long enough to show growth
    released: int  # the bytes that a plain loop piled up, and that were let go after it


def trend(device: Lifetimes, moment: int) -> Trend:
    return _Steps(device, moment, moment).trend(only_training=False)


def trend_until(device: Lifetimes, peak: int) -> Trend | None:
    """Of a loop that ended at `peak`, and whose function has since let go of what it leaked."""
    later = [block for block in device.blocks if block.born > peak]
    passes = len(_entrances(later)[Part.BACKWARD])
    if passes > 1 or 4 * len(later) > len(device.blocks):
        return None
    steps = _Steps(device, peak, len(device.actions))
    return steps.trend(only_training=passes > 0)  # a backward pass rightly frees a ramp


class _Steps:
    def __init__(self, device: Lifetimes, moment: int, horizon: int) -> None:
        """Frees up to `horizon` may show that what had grown by `moment` was no leak."""
        self.moment, self.horizon = moment, horizon
        self.failed = [device.place(entry) for at, entry in device.failures if at == moment]
        self.old = [block for block in device.blocks if block.born == BEFORE]
        self.new = new = [block for block in device.blocks if BEFORE < block.born <= moment]
        self.births = [block.born for block in new]
        self.live = [block for block in (*self.old, *new) if block.freed > moment]
        self.entered = _entrances(new)
        self.is_training = len(self.entered[Part.BACKWARD]) >= FEWEST_TRAINING_STEPS
        self.lines: dict[Hashable, list[Block]] = defaultdict(list)
        for block in new:
            self.lines[self._line(block)].append(block)
        # For each live block, the most of one size up to it: so many layers could have their weights.
        self.live_births, self.layers, sizes = [block.born for block in self.live], [0], Counter[int]()
        for block in self.live:
            sizes[block.nbytes] += block.nbytes >= SMALLEST_WEIGHT
            self.layers.append(max(self.layers[-1], sizes[block.nbytes]))
        self.earlier = Counter((self._line(b), b.nbytes) for b in self.live if b.born == BEFORE)
        self.old_frees = sorted((block.freed, block.nbytes) for block in self.old)

    def _line(self, block: Block) -> Hashable:
        """A helper that several lines call is no loop. Backward passes tell steps wherever they are made."""
        place = block.place
        if place is NOWHERE:
            return block.nbytes
        return (place.source, place.inner, place.part) if self.is_training else place

    def trend(self, only_training: bool) -> Trend:
        found: dict[bool, dict[str, Growth]] = {True: {}, False: {}}
        for blocks in self.lines.values():
            for growth, is_sure in self._growth(blocks, only_training):
                if other := found[is_sure].get(growth.source):
                    nbytes, per_step = growth.nbytes + other.nbytes, growth.per_step + other.per_step
                    growth = max(growth, other)._replace(nbytes=nbytes, per_step=per_step)
                found[is_sure][growth.source] = growth
        growths, doubtful = (sorted(some.values(), key=lambda g: -g.nbytes) for some in found.values())
        repeats = self.is_training or any(
            len(self._rounds(blocks)) >= FEWEST_STEPS for blocks in self.lines.values()
        )
        released = 0 if self.is_training else sum(map(self._released, self.lines.values()))
        return Trend(growths, doubtful, repeats, released)

    def _released(self, blocks: list[Block]) -> int:
        piled = [block for block in blocks if block.freed > blocks[-1].born]
        is_pile = len(piled) >= FEWEST_STEPS and blocks[0].place.part is Part.LOOP
        return is_pile * _nbytes([block for block in piled if block.freed <= self.moment])

    def _rounds(self, blocks: list[Block]) -> list[list[Block]]:
        """One line's blocks, by the call of the model, optimizer or backward pass that made them."""
        if blocks[0].place.part is Part.LOOP:
            return _repeats(blocks)
        entered = self.entered[blocks[0].place.part]
        return [
            list(same) for _, same in groupby(blocks, key=lambda block: bisect_right(entered, block.born))
        ]

    def _growth(self, blocks: list[Block], only_training: bool) -> Iterator[tuple[Growth, bool]]:
        if not (kept := [block for block in blocks if block.freed > self.moment]):
            return
        place, rounds = kept[0].place, self._rounds(kept)
        passes = self.entered[Part.BACKWARD]
        by_pass = [
            list(same) for _, same in groupby(kept, key=lambda block: bisect_right(passes, block.born))
        ]
        if len(by_pass) >= FEWEST_TRAINING_STEPS:
            rounds, is_sure = by_pass, True
        elif only_training:
            return
        elif len(rounds) + (place in self.failed) >= FEWEST_STEPS or self._are_whole_steps(rounds):
            is_sure = not self._may_be_layers(rounds)
        elif place.part is Part.FORWARD and len(rounds := _repeats(kept)) >= FEWEST_STEPS:
            # Nothing was allocated between the model's calls, or there was only one call.
            is_sure = len(rounds) > 4 * max(4, bisect_left(self.live_births, kept[0].born))
            if not is_sure and self._is_one_call(kept[-1]):
                return
        elif len(rounds) >= FEWEST_TRAINING_STEPS:
            is_sure = False
        else:
            yield from self._enlarging(blocks)
            return
        births = [same[0].born for same in rounds]
        if (
            self._goes_on(births)
            and self._accumulates(rounds, blocks)
            and not self._is_thinned(rounds, blocks)
        ):
            per_step = int(median(_nbytes(same) for same in rounds))
            # The first step also makes workspaces, and the last two may still have their temporaries.
            recent = self.moment - 2 * median(after - before for before, after in pairwise(births))
            ends = (
                same for same in rounds if same is rounds[0] or same is rounds[-1] or same[0].born > recent
            )
            others = sum(max(0, _nbytes(same) - per_step) for same in ends)
            # A history that has wrapped shows only the latest steps of a leak.
            sizes = {block.nbytes for block in rounds[1] if place is not NOWHERE}
            nbytes = (
                _nbytes(kept) - others + sum(size * self.earlier[self._line(kept[0]), size] for size in sizes)
            )
            yield Growth(place.source, nbytes, len(rounds), per_step, births[-1]), is_sure

    def _are_whole_steps(self, rounds: list[list[Block]]) -> bool:
        """Between each two, another line of the loop made something, such as a batch. Little followed."""
        if len(rounds) < FEWEST_TRAINING_STEPS:
            return False
        source, starts = rounds[0][0].place.source, [bisect_left(self.births, r[0].born) for r in rounds]
        between = (
            self.new[bisect_right(self.births, before[-1].born) : start]
            for before, start in zip(rounds, starts[1:], strict=False)
        )
        return len(self.new) - starts[-1] <= 2 * (starts[-1] - starts[-2]) and all(
            any(b.place.part is Part.LOOP and b.place.source != source for b in some) for some in between
        )

    def _is_one_call(self, block: Block) -> bool:
        """The line with which the model began has not come round again."""
        entered = self.entered[Part.FORWARD]
        first = self.new[bisect_left(self.births, entered[bisect_right(entered, block.born) - 1])]
        return sum(one.born >= first.born for one in self.lines[self._line(first)]) < FEWEST_STEPS

    def _may_be_layers(self, rounds: list[list[Block]]) -> bool:
        """Each could have a weight of its own, and none did enough to have used the whole model."""
        first, last = rounds[0][0].born, rounds[-1][0].born
        older = bisect_left(self.live_births, first)
        allocations = bisect_left(self.births, last) - bisect_left(self.births, first)
        calls = bisect_right(self.entered[Part.FORWARD], last) - bisect_right(
            self.entered[Part.FORWARD], first
        )
        if calls >= len(rounds) - 1 and allocations >= (len(rounds) - 1) * self.layers[older]:
            return False
        return len(rounds) <= self.layers[older] + 1 and allocations <= 4 * older

    def _goes_on(self, births: list[int]) -> bool:
        """The next one is not overdue. Weights and a data set are also made one by one, but that ends."""
        counts = [bisect_right(self.births, moment) for moment in (*births, self.moment)]
        *gaps, since = (after - before for before, after in pairwise(counts))
        return since <= 3 * median(gaps) + 2

    def _accumulates(self, rounds: list[list[Block]], blocks: list[Block]) -> bool:
        """The line's earlier blocks did not live as long and then go, as those of a window or an epoch do.

        The first round is left out, as it also makes workspaces, and so is the last, which is still in use.
        """
        since, kept = rounds[1][0].born, sum(map(_nbytes, rounds[1:-1]))
        age = self.moment - since
        gone = sum(b.nbytes for b in blocks if b.freed <= self.moment and 1.25 * (b.freed - b.born) >= age)
        first, last = (bisect_left(self.old_frees, (moment, 0)) for moment in (since, rounds[-1][0].born))
        return 2 * max(gone, sum(nbytes for _, nbytes in self.old_frees[first:last])) < kept

    def _is_thinned(self, rounds: list[list[Block]], blocks: list[Block]) -> bool:
        """Some of the line's blocks outlived the loop and were then let go, while others were kept."""
        first, before_last, last = (rounds[at][0].born for at in (1, -2, -1))
        piled = [block for block in blocks if first <= block.born < before_last and block.freed > last]
        gone = _nbytes([block for block in piled if block.freed <= self.horizon])
        return _nbytes(piled) / 10 <= gone < _nbytes(piled)

    def _enlarging(self, blocks: list[Block]) -> Iterator[tuple[Growth, bool]]:
        """A tensor that is replaced by a slightly larger one every time, as `torch.cat` does it."""
        records = [blocks[0]]
        for block in blocks:
            if block.nbytes > records[-1].nbytes:
                records.append(block)
        if len(records) >= FEWEST_ENLARGEMENTS and records[-1].freed > self.moment:
            rises = [after.nbytes - before.nbytes for before, after in pairwise(records)]
            is_handed_on = all(before.freed > after.born for before, after in pairwise(records[-4:]))
            if is_handed_on and rises[-1] <= 2 * median(rises) and self._goes_on([b.born for b in records]):
                last = records[-1]
                yield (
                    Growth(last.place.source, last.nbytes, len(records), int(median(rises)), last.born),
                    True,
                )


def _entrances(blocks: list[Block]) -> dict[Part, list[int]]:
    """When each part began. Hooks interrupt a backward pass, so only a forward pass ends it."""
    entered: dict[Part, list[int]] = {part: [] for part in Part}
    for part, same in groupby(blocks, key=lambda block: block.place.part):
        forward, backward = entered[Part.FORWARD], entered[Part.BACKWARD]
        if part is not Part.BACKWARD or not (forward and backward and forward[-1] < backward[-1]):
            entered[part].append(next(same).born)
    return entered


def _repeats(blocks: list[Block]) -> list[list[Block]]:
    """A line may make several blocks each time that it runs. A size that comes again begins the next time."""
    rounds: list[list[Block]] = [[]]
    counts = Counter(block.nbytes for block in blocks)
    # Where sizes vary with the batch, each block counts as a time of its own.
    mark = min(
        (size for size, count in counts.items() if count >= FEWEST_STEPS), key=counts.__getitem__, default=0
    )
    is_regular = mark and 2 * sum(count >= counts[mark] for count in counts.values()) > len(counts)
    for block in blocks:
        rounds[-1].append(block)
        if block.nbytes == mark or not is_regular:
            rounds.append([])
    return rounds if rounds[-1] else rounds[:-1]


def _nbytes(blocks: list[Block]) -> int:
    return sum(block.nbytes for block in blocks)
