"""One trace's lanes: bars for work and for waits, arrows for who waits for whom, and their labels."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from streamschool.draw import theme
from streamschool.draw.layout import Layout, kind_of, name_of
from streamschool.draw.sheet import NORMAL, SMALL, Align, Font, Rect, Sheet
from streamschool.trace.model import Alloc, Lane, Mark, Step, Trace, Wait

ROW, BAR = 39, 21  # a row is a strip for labels, then the bars
MOST_ROWS, MOST_ARROWS, MOST_POINTS, MOST_LABELS = 12, 24, 24, 10
THINNEST = 2  # pixels; narrower bars are summed into columns this wide
FILLS = {
    "waiting": theme.tint(theme.BLOCKED, 0.3),
    "blocked": theme.BLOCKED,
    "sleep": theme.SLEEP,
    "compute": theme.COMPUTE,
    "copy": theme.COPY,
    "collective": theme.COLLECTIVE,
}
WORK = ("compute", "copy", "collective", "sleep")
KEY = {**{kind: kind for kind in WORK}, "blocked": "host blocked", "waiting": "stream waits"}


class Lanes:
    """A laid-out trace, sorted into rows. It can be drawn many times."""

    def __init__(
        self, trace: Trace, layout: Layout, marked: Sequence[Step], lane_order: Sequence[Lane]
    ) -> None:
        self.steps, self.layout = trace.steps, layout
        self.index = {step: i for i, step in enumerate(trace.steps)}
        self.kind = np.array([kind_of(step) for step in trace.steps], "U10")
        self.is_work = np.isin(self.kind, WORK)
        self.names, self.row_of = _rows(trace, [step for step in marked if step in self.index], lane_order)
        self.row = np.array([self.row_of.get(step.lane, -1) for step in trace.steps], int)
        self.host_row = np.array([self.row_of.get(step.host, -1) for step in trace.steps], int)
        self.waits = self._waits_worth_an_arrow()
        self.height = ROW * len(self.names)

    def _waits_worth_an_arrow(self) -> np.ndarray:
        """Pairs of (mark, wait), without the waits for a stream that has had nothing to do."""
        busy: set[Lane] = set()
        after_work: set[Step] = set()
        pairs = []
        for i, step in enumerate(self.steps):
            if isinstance(step, Mark) and (step.lane in busy or step.lane.is_host):
                after_work.add(step)
            elif isinstance(step, Wait) and step.mark in after_work:
                pairs.append((self.index[step.mark], i))
                busy.add(step.lane)
            elif self.is_work[i]:
                busy.add(step.lane)
        marks, waits = np.array(pairs, int).reshape(-1, 2).T
        between_rows = (self.row[marks] != self.row[waits]) & (self.row[marks] >= 0) & (self.row[waits] >= 0)
        return np.column_stack([marks, waits])[between_rows]


def lanes_in(traces: Sequence[Trace]) -> list[Lane]:
    """Hosts first, then each device's streams in order of appearance, the same for all the traces."""
    lanes = dict.fromkeys(lane for trace in traces for lane in trace.lanes)
    return sorted(lanes, key=lambda lane: (not lane.is_host, len(lane.device), lane.device))


def _rows(trace: Trace, marked: Sequence[Step], order: Sequence[Lane]) -> tuple[list[str], dict[Lane, int]]:
    """The rows' names, and each lane's row. The least busy of too many lanes share the last row."""
    load = Counter(step.lane for step in trace.steps if not isinstance(step, Mark | Alloc))
    essential = {step.lane for step in marked} | {step.host for step in trace.steps}
    lanes = [lane for lane in order if load[lane] or lane in essential]
    rest = []
    if len(lanes) > MOST_ROWS:
        rest = sorted(lanes, key=lambda lane: (lane not in essential, -load[lane]))[MOST_ROWS - 1 :]
        lanes = [lane for lane in lanes if lane not in set(rest)]
    several_gpus = len({lane.device for lane in lanes if not lane.is_host}) > 1
    names = [
        f"{lane.device} {lane.name}"
        if several_gpus and not lane.is_host and lane.device not in lane.name
        else lane.name
        for lane in lanes
    ]
    row_of = {lane: row for row, lane in enumerate(lanes)} | dict.fromkeys(rest, len(lanes))
    return names + [f"{len(rest)} more"] * bool(rest), row_of


class Painter:
    """Draws `lanes` into `rect`. Steps from index `upto` on are only outlined."""

    def __init__(self, sheet: Sheet, lanes: Lanes, rect: Rect, upto: int | None = None) -> None:
        self.sheet, self.lanes, self.rect = sheet, lanes, rect
        layout = lanes.layout
        issued, start, end = (x + rect.left for x in (layout.issued, layout.start, layout.end))
        in_view = (end >= rect.left) & (start <= rect.right) & (lanes.row >= 0)
        reached = np.arange(len(start)) < (len(start) if upto is None else upto)
        self.shown, self.to_come = in_view & reached, in_view & ~reached & lanes.is_work
        self.enqueued = reached & (issued >= rect.left) & (issued <= rect.right) & (lanes.host_row >= 0)
        self.enqueued &= lanes.is_work & (lanes.row != lanes.host_row)
        self.issued, self.start, self.end = issued, *np.clip([start, end], rect.left, rect.right)
        self.named = np.zeros(len(start), bool)  # whether a step's name has been written
        self.kinds: set[str] = set()  # what was drawn, for the legend
        self.arrows_left_out = 0

    def draw(self, notes: Mapping[Step, str], launches: bool, points: bool) -> None:
        """Labels go on in order of importance, since each takes only space that is still free."""
        for row in range(len(self.lanes.names)):
            self._draw_row(row)
        for step, note in notes.items():
            if step in self.lanes.index and self.shown[i := self.lanes.index[step]]:
                self._draw_note(i, note)
        arrows = self._draw_arrows()
        for row in range(len(self.lanes.names)):
            self._label_short_work(row)
        for i in arrows:
            if not self.named[i]:
                self._label(i, i, name_of(self.lanes.steps[i]), font=SMALL, colour=theme.MUTED)
        if points:
            self._draw_points()
        if launches:
            self.draw_launches(np.flatnonzero(self.enqueued & self.shown))

    def bar(self, i: int) -> Rect:
        top = self._top(self.lanes.row[i])
        return Rect(self.start[i], top, self.end[i], top + BAR)

    def highlight(self, i: int, colour: str) -> None:
        left, top, right, bottom = self.bar(i)
        self.sheet.outline(Rect(left - 2.5, top - 1.5, right + 2.5, bottom + 1.5), colour)

    def draw_launches(self, ops: np.ndarray) -> None:
        """Join the moment at which the host enqueued each operator to the moment at which it started."""
        for i in _thin_out(ops, MOST_ARROWS):
            tail = (self.issued[i], self._top(self.lanes.host_row[i]) + BAR - 4)
            self.sheet.line([tail, self.bar(i)[:2]], theme.MUTED, 0.9, "dotted")

    def _top(self, row: int) -> float:
        return self.rect.top + (row + 1) * ROW - BAR - 1

    def _draw_row(self, row: int) -> None:
        sheet, lanes, top = self.sheet, self.lanes, self._top(row)
        middle, here = top + BAR / 2, lanes.row == row
        sheet.text(self.rect.left - 12, middle, lanes.names[row], align="right", room=self.rect.left - 24)
        sheet.line([(self.rect.left, middle), (self.rect.right, middle)], theme.RULE, layer=0)
        for x in np.unique(np.round(self.issued[self.enqueued & (lanes.host_row == row)] * 2) / 2):
            sheet.line([(x, top + 4), (x, top + BAR - 4)], theme.INK, 1.2)
            self.kinds.add("enqueue")
        self._draw_bars(np.flatnonzero(here & self.to_come), top, theme.BAND)
        for kind, fill in FILLS.items():
            bars = np.flatnonzero(here & self.shown & (lanes.kind == kind) & (self.end > self.start))
            if kind == "blocked":
                bars = self._join_blocks(bars)
            if len(bars):
                self.kinds.add(kind)
            for i in self._draw_bars(bars, top, fill):
                self._label_inside(i, fill)

    def _join_blocks(self, waits: np.ndarray) -> np.ndarray:
        """One call can wait for several streams. Draw it as one bar."""
        joined: list[int] = []
        for i in waits if len(waits) < theme.WIDTH else ():
            step = self.lanes.steps[i]
            last = self.lanes.steps[joined[-1]] if joined else None
            if last and (name_of(last), last.source) == (name_of(step), step.source):
                if self.start[i] <= self.end[joined[-1]] + 0.5:
                    self.start[i], self.end[i] = (
                        self.start[joined[-1]],
                        max(self.end[i], self.end[joined[-1]]),
                    )
                    self.named[joined.pop()] = True
            joined.append(i)
        return np.array(joined) if joined else waits

    def _draw_bars(self, bars: np.ndarray, top: float, fill: str) -> np.ndarray:
        """Draw the bars, and return those that are wide enough to stand alone."""
        wide = self.end[bars] - self.start[bars] >= THINNEST - 1e-6
        alone = _thin_out(bars[wide], theme.WIDTH)
        for i in alone:
            gap = min(1, (self.end[i] - self.start[i]) / 6)
            self.sheet.box(Rect(self.start[i], top, self.end[i] - gap, top + BAR), fill)
        if not wide.all():
            self._draw_crowd(np.sort(self.start[bars[~wide]]), np.sort(self.end[bars[~wide]]), top, fill)
        return alone

    def _draw_crowd(self, starts: np.ndarray, ends: np.ndarray, top: float, fill: str) -> None:
        """A pale column wherever anything ran, filled up to the share of the time that it took."""
        edges = np.arange(self.rect.left, self.rect.right + 2 * THINNEST, THINNEST)
        share = np.diff(_total_before(starts, edges) - _total_before(ends, edges)) / THINNEST
        used = (share > 1e-6) | (np.histogram(starts, edges)[0] > 0)
        for heights, colour, layer in [
            (used, theme.tint(fill, 0.45), 0),
            (share.clip(0.15, 1) * used, fill, 1),
        ]:
            self.sheet.columns(edges, top + BAR, heights * BAR, colour, layer)
        self.kinds.add("crowd")

    def _label_inside(self, i: int, fill: str) -> None:
        left, top, right, _ = self.bar(i)
        room, name = right - left - 7, name_of(self.lanes.steps[i])
        if room < 14:
            return
        wording = {"blocked": [f"blocked in {name}", name], "waiting": [f"waits: {name}", name]}
        texts = [
            text for text in wording.get(self.lanes.kind[i], [name]) if NORMAL.shorten(text, room) == text
        ]
        if texts or room > 110:
            x, y, text = (left + right) / 2, top + BAR / 2, texts[0] if texts else name
            self.named[i] = bool(
                self.sheet.text(x, y, text, align="center", colour=theme.ink_on(fill), room=room)
            )

    def _label_short_work(self, row: int) -> None:
        """Name the bars that are too short to hold their names. Neighbours share one label."""
        ops = np.flatnonzero((self.lanes.row == row) & self.shown & self.lanes.is_work & ~self.named)
        groups = np.split(ops, np.flatnonzero(self.start[ops[1:]] - self.end[ops[:-1]] > 24) + 1)
        for group in _thin_out(groups if len(ops) else [], MOST_LABELS):
            counts = Counter(name_of(self.lanes.steps[i]) for i in group)
            names = [SMALL.shorten(name, 150) + f" ×{n:,}" * (n > 1) for name, n in list(counts.items())[:4]]  # noqa: RUF001
            summary = f"{len(group):,} operators" if len(group) > 1 else SMALL.shorten(names[0], 60)
            if len(counts) > 4 or not self._label(group[0], group[-1], ", ".join(names), font=SMALL):
                self._label(group[0], group[-1], summary, font=SMALL)

    def _label(self, first: int, last: int, text: str, font: Font, colour: str = theme.INK) -> Rect | None:
        """Write in the strip above the bars from `first` to `last`."""
        spots = self._spots(self.start[first], self.end[last], self.bar(first).top - 8.5, font.width(text))
        return self.sheet.first_fit(spots, text, font=font, colour=colour, backing=theme.PAPER)

    def _spots(
        self, left: float, right: float, y: float, width: float
    ) -> Iterator[tuple[float, float, Align]]:
        centred = [(left + right - width) / 2] if right - left > width else []
        for x in (*centred, left, right - width, right + 6, left - width - 6):
            if self.rect.left - 4 <= x and x + width <= theme.WIDTH - 8:
                yield x, y, "left"

    def _draw_note(self, i: int, note: str) -> None:
        self.highlight(i, theme.ALERT)
        left, top, right, bottom = self.bar(i)
        name, font = name_of(self.lanes.steps[i]), Font(10, bold=True)
        parts = [note] if self.named[i] or note.startswith(name) else [font.shorten(name, 150), note]
        for room in (400, 200, 80):
            text = font.shorten(": ".join(filter(None, parts)), room)
            spots = [
                spot
                for y in (top - 9, bottom + 9)
                for spot in self._spots(left + 2, right - 2, y, font.width(text))
            ]
            if self.sheet.first_fit(spots, text, font=font, colour=theme.PAPER, backing=theme.ALERT):
                self.named[i] = True
                return

    def _draw_arrows(self) -> list[int]:
        """An arrow runs from what is waited for to the moment at which the waiter goes on."""
        pairs = self.lanes.waits[self.shown[self.lanes.waits[:, 1]]]
        chosen = _thin_out(pairs, MOST_ARROWS)
        self.arrows_left_out = len(pairs) - len(chosen)
        for mark, wait in chosen:
            source, target = self.bar(mark), self.bar(wait)
            tail = (source.right, (source.top + source.bottom) / 2)
            head = (target.right, target.top if source.top < target.top else target.bottom)
            colour = theme.MUTED if self.arrows_left_out else theme.INK
            self.sheet.dot(*tail, 2.6, colour)
            self.sheet.arrow(tail, head, colour)
            self.sheet.avoid(tail, head)
            self.kinds.add("arrow")
        return [] if self.arrows_left_out else [wait for _, wait in chosen]

    def _draw_points(self) -> None:
        """Frees and `record_stream` calls, at the moment when the host made them."""
        points = np.flatnonzero(self.shown & (self.lanes.kind == "point"))
        for i in points if len(points) <= MOST_POINTS else ():
            if not isinstance(step := self.lanes.steps[i], Alloc):
                x, top, _, _ = self.bar(i)
                self.sheet.shape(
                    [(x - 4, top - 1), (x + 4, top - 1), (x, top + 6)], theme.INK, theme.PAPER, 3
                )
                if not self.named[i]:
                    self._label(i, i, name_of(step), font=SMALL, colour=theme.MUTED)


def _thin_out(items: Sequence | np.ndarray, most: int) -> np.ndarray:
    """At most `most` of the items, evenly spread."""
    return items[:: -(-len(items) // most) or 1]  # type: ignore[return-value]


def _total_before(points: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """For each edge, the summed distance to it from all the sorted `points` on its left."""
    count = np.searchsorted(points, edges)
    return count * edges - np.concatenate([[0], np.cumsum(points)])[count]
