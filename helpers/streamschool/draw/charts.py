"""Bars and lines for results, with their spread."""

from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from streamschool.draw import theme
from streamschool.draw.picture import Picture, themed
from streamschool.draw.sheet import MARGIN, NORMAL, SMALL, Rect, Sheet, legend_height, ticks

Values = Mapping[str, ArrayLike]
_SPREAD = ", median and middle half"


class Scale(NamedTuple):
    """Maps the values from `low` to `high` to the pixels from `near` to `far`."""

    low: float
    high: float
    near: float
    far: float
    log: bool
    unit: str

    @classmethod
    def around(cls, values: np.ndarray, near: float, far: float, log: bool, unit: str, zero: bool) -> "Scale":
        values = values[np.isfinite(values)]
        low, high = (values.min(), values.max()) if len(values) else (1.0, 1.0)
        if log and low <= 0:
            raise ValueError(f"a logarithmic axis needs positive values, but {unit!r} has {low:g}")
        if log:
            pad = max((high / low) ** 0.04, 1.5 if high < 2 * low else 1)
            return cls(low / (max(pad, 2) if zero else pad), high * pad, near, far, log, unit)
        low, high = (min(low, 0), max(high, 0)) if zero else (low, high)
        pad = (high - low) * 0.04 or 1
        return cls(low - pad * bool(low), high + pad, near, far, log, unit)

    def __call__(self, values: ArrayLike) -> np.ndarray:
        low, high, at = (np.log(v) if self.log else np.asarray(v) for v in (self.low, self.high, values))
        return self.near + (at - low) / (high - low) * (self.far - self.near)

    def ticks(self, most: int, base: int = 10) -> list[tuple[float, str]]:
        in_bytes = self.unit == "bytes"
        if not self.log or self.high < 5 * self.low:
            return ticks(self.low, self.high, theme.byte_unit(self.high) if in_bytes else (1, ""), most)
        base = 2 if in_bytes else base
        first, last = np.log([self.low, self.high]) / np.log(base)
        steps = (1, 2, 5) if base == 10 and last - first < most / 3 else (1,)
        values = [
            step * float(base) ** n for n in range(int(np.floor(first)), int(last) + 1) for step in steps
        ]
        values = [value for value in values if self.low <= value <= self.high]
        return [(value, _format(value, self.unit)) for value in values[:: -(-len(values) // most) or 1]]


def _format(value: float, unit: str) -> str:
    return theme.format_bytes(value) if unit == "bytes" else theme.format_number(value)


def _quartiles(samples: ArrayLike) -> np.ndarray:
    """The first quartile, median and third quartile; NaN where there are no samples."""
    values = np.asarray(samples, float).ravel()
    values = values[np.isfinite(values)]
    return np.percentile(values, [25, 50, 75]) if len(values) else np.full(3, np.nan)


def _draw_x_axis(sheet: Sheet, rect: Rect, scale: Scale, name: str, base: int = 10) -> None:
    for value, text in scale.ticks(9, base):
        x = float(scale(value))
        sheet.line([(x, rect.top), (x, rect.bottom)], theme.BAND, layer=0)
        sheet.text(x, rect.bottom + 12, text, align="center", font=SMALL, colour=theme.MUTED)
    sheet.line([(rect.left, rect.bottom), (rect.right, rect.bottom)], theme.MUTED, 0.8)
    name += " (log scale)" * scale.log
    sheet.text(
        (rect.left + rect.right) / 2, rect.bottom + 30, name, align="center", colour=theme.MUTED, room=600
    )


@themed()
def bars(
    data: Mapping[str, Values] | Values, *, title: str, unit: str, label: object, log: bool = False
) -> Picture:
    """Horizontal bars from `{group: value}` or `{series: {group: value}}`.

    A list of samples in place of a value shows as its median, with a whisker over the middle half.
    """
    grouped = any(isinstance(values, Mapping) for values in data.values())
    series: Mapping[str, Values] = data if grouped else {"": data}  # type: ignore[assignment,dict-item]
    stats = {(name, group): _quartiles(v) for name, values in series.items() for group, v in values.items()}
    if not stats:
        raise ValueError("bars() was given no values to draw")
    groups = list(dict.fromkeys(group for _, group in stats))
    stats = {key: quartiles for key, quartiles in stats.items() if np.isfinite(quartiles[1])}
    colours = {name: theme.SERIES[i % len(theme.SERIES)] for i, name in enumerate(series)}
    thickness = 16 if grouped else 20
    legend = {str(name): colours[name] for name in series if grouped}
    pitch, top = thickness * len(series) + 12, 4 + legend_height(legend)
    left = MARGIN + 12 + min(280, max(NORMAL.width(str(group)[:80]) for group in groups))
    rect = Rect(left, top, theme.WIDTH - MARGIN - 64, top + pitch * len(groups))
    scale = Scale.around(np.ravel(list(stats.values())), rect.left, rect.right, log, unit, zero=True)
    origin = rect.left if log else float(scale(0))

    sheet = Sheet(title, label, rect.bottom + 46)
    sheet.legend(12, legend)
    has_spread = any(low < high for low, _, high in stats.values())
    _draw_x_axis(sheet, rect, scale, unit + _SPREAD * has_spread)
    sheet.line([(origin, rect.top), (origin, rect.bottom)], theme.MUTED, 0.8)
    for row, group in enumerate(groups):
        sheet.text(left - 9, top + pitch * (row + 0.5), str(group), align="right", room=left - MARGIN - 9)
        for i, name in enumerate(series):
            y = top + pitch * row + 6 + thickness * (i + 0.5)
            if (quartiles := stats.get((name, group))) is None:
                continue
            low, median, high = scale(quartiles)
            tip = origin + 2 if 0 < median - origin < 2 else median  # a tiny bar still shows its colour
            sheet.box(Rect(origin, y - thickness / 2 + 1, tip, y + thickness / 2 - 1), colours[name])
            if high - low > 1:
                for points in ([(low, y), (high, y)], *([(x, y - 3), (x, y + 3)] for x in (low, high))):
                    sheet.line(points, theme.INK, 1.2)
            sheet.text(max(high, origin) + 6, y, _format(quartiles[1], unit), font=SMALL)
    values = (
        f"{group} {name}".strip() + f": {_format(stats[name, group][1], unit)}" for name, group in stats
    )
    return sheet.render(f"Bar chart in {unit}. {'; '.join(values)}.")


@themed()
def lines(
    data: Mapping[str, tuple[Sequence[float], Sequence[ArrayLike]]],
    *,
    title: str,
    x: str,
    y: str,
    label: object,
    log: Literal["", "x", "y", "xy"] = "",
    dashed: Collection[str] = (),
    dots: Collection[str] = (),
    guides: Mapping[str, float] | None = None,
) -> Picture:
    """Lines from `{series: (xs, ys)}`, each named at its end.

    A list of samples in place of a y shows as its median, in a band over the middle half. A `dashed` series
    whose name begins with another's takes its colour, which suits a fit; `dots` are not joined. `guides`
    names values of x. An axis called "bytes" counts in KiB, MiB and so on.
    """
    curves = {name: _curve(name, xs, ys) for name, (xs, ys) in data.items()}
    if not curves:
        raise ValueError("lines() was given no series to draw")
    guides = guides or {}
    room = min(210, max(NORMAL.width(str(name)[:80]) for name in curves))
    rect = Rect(MARGIN + 52, 26, theme.WIDTH - MARGIN - room - 30, 26 + max(230, 17 * len(curves)))
    xs = np.concatenate([*(curve[0] for curve in curves.values()), list(guides.values())])
    ys = np.concatenate([curve[1:].ravel() for curve in curves.values()])
    across = Scale.around(xs, rect.left, rect.right, "x" in log, x, zero=False)
    up = Scale.around(ys, rect.bottom, rect.top, "y" in log, y, zero="y" not in log)

    sheet = Sheet(title, label, rect.bottom + 46)
    has_spread = any((curve[1] < curve[3]).any() for curve in curves.values())
    sheet.text(MARGIN, 11, y + " (log scale)" * up.log + _SPREAD * has_spread, colour=theme.MUTED)
    doubling = across.log and len(xs) > 0 and bool(np.all(np.log2(xs[: len(xs) - len(guides)]) % 1 == 0))
    _draw_x_axis(sheet, rect, across, x, base=2 if doubling else 10)
    for value, text in up.ticks(7):
        level = float(up(value))
        sheet.line([(rect.left, level), (rect.right, level)], theme.BAND, layer=0)
        sheet.text(rect.left - 7, level, text, align="right", font=SMALL, colour=theme.MUTED)
    for text, value in guides.items():
        sheet.guide(rect, float(across(value)), text)

    colours, ends, words = _colours(list(curves), dashed), {}, []
    for name, curve in curves.items():
        if not curve.size:
            continue
        at, (low, median, high), colour = across(curve[0]), up(curve[1:]), colours[name]
        if (low != high).any():
            band = np.column_stack([np.r_[at, at[::-1]], np.r_[low, high[::-1]]])
            sheet.shape(band, theme.tint(colour, 0.22), layer=0)
        if name not in dots:
            sheet.line(_outline(at, median), colour, *((1.5, "dashed") if name in dashed else (2,)))
        if name in dots or (name not in dashed and len(at) <= 24):
            for point in zip(at, median, strict=True):
                sheet.dot(*point, 3.2, colour)
        ends[name] = float(median[-1])
        first, last = (f"{_format(curve[2, i], y)} at {_format(curve[0, i], x)}" for i in (0, -1))
        words.append(f"{name}: from {first} to {last}")
    for name, level in _spread(ends, rect).items():
        style = "dashed" if name in dashed else "solid"
        sheet.line([(rect.right + 6, level), (rect.right + 22, level)], colours[name], 2, style)
        sheet.text(rect.right + 28, level, str(name))
    return sheet.render(f"Line chart of {y} against {x}. {'; '.join(words)}.")


def _curve(name: str, xs: Sequence[float], ys: Sequence[ArrayLike]) -> np.ndarray:
    """Rows of x and of y's quartiles, in order of x, without the points that have no value."""
    if len(xs) != len(ys):
        raise ValueError(f"series {name!r} has {len(xs)} values of x but {len(ys)} of y")
    plain = all(isinstance(value, int | float | np.number) for value in ys)
    quartiles = np.array([ys] * 3, float).T if plain else np.array([_quartiles(samples) for samples in ys])
    curve = np.column_stack([xs, quartiles])
    curve = curve[np.isfinite(curve).all(axis=1)]
    return curve[np.argsort(curve[:, 0], kind="stable")].T


def _outline(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """The points of a line; of a very long one, only the lowest and highest in each column of pixels."""
    if len(x) > 4 * theme.WIDTH:
        first = np.unique(x.round(), return_index=True)[1]
        x, y = (
            x[first].repeat(2),
            np.ravel([np.minimum.reduceat(y, first), np.maximum.reduceat(y, first)], "F"),
        )
    return np.column_stack([x, y])


def _colours(names: Sequence[str], dashed: Collection[str]) -> dict[str, str]:
    def leader(name: str) -> str:
        others = [other for other in names if other not in dashed and str(name).startswith(str(other))]
        return max(others, key=len, default=name) if name in dashed else name

    leaders = list(dict.fromkeys(map(leader, names)))
    return {name: theme.SERIES[leaders.index(leader(name)) % len(theme.SERIES)] for name in names}


def _spread(levels: Mapping[str, float], rect: Rect) -> dict[str, float]:
    """Move labels apart, keeping their order and staying beside `rect`."""
    names, gap = sorted(levels, key=levels.__getitem__), 16
    steps = gap * np.arange(len(names))
    pushed = np.maximum.accumulate([levels[name] for name in names] - steps) + steps
    return dict(zip(names, np.minimum(pushed, rect.bottom - steps[::-1]), strict=True))
