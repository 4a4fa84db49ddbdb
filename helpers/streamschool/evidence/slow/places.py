"""What a host thread was inside at a given time: an operator, a label and a Python function."""

import os
import re
import sys
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from pathlib import PureWindowsPath

import numpy as np
from msgspec.structs import replace

from streamschool.evidence.slow.trace_file import STEP, RawEvent, TraceFile
from streamschool.trace.cells import display_name
from streamschool.trace.frames import Origin, origin_of
from streamschool.trace.steps import Phase, Site, Source, Step

Query = tuple[int, float, float]  # a thread, and a span of its time
_LONG_CALL = 100  # microseconds; a shorter one is never half of a pause
_FUNCTION = re.compile(r"(.+)(?:\((\d+)\): (.+)|:(\d+))")
_BACKWARD = "autograd::engine::evaluate_function: "


class Nest:
    """One thread's events, which lie inside one another. Each is searched for in all queries at once."""

    def __init__(self, events: list[RawEvent]) -> None:
        starts = np.array([event.ts for event in events])
        ends = starts + np.array([event.dur for event in events])
        order = np.lexsort((-ends, starts))
        # At index 0 is an event without a name, around all the others.
        self.names = np.array(["", *(events[at].name for at in order.tolist())], object)
        self.starts, self.ends = np.r_[-np.inf, starts[order]], np.r_[np.inf, ends[order]]

    def outermost(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """The name of the event that holds each span's middle and half of its length."""
        middles = (starts + ends) / 2
        found = np.maximum.accumulate(self.ends[1:]).searchsorted(middles).clip(max=len(self.ends) - 2) + 1
        return self.names[found * self._holds(found, middles, ends - middles)]

    def innermost(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        middles, parents = (starts + ends) / 2, np.arange(-1, len(self.starts) - 1).clip(0)
        while (wrong := self.ends[parents] < self.ends).any():
            parents[wrong] = parents[parents[wrong]]
        found = self.starts.searchsorted(middles, "right") - 1
        while (wrong := (found > 0) & ~self._holds(found, middles, ends - middles)).any():
            found[wrong] = parents[found[wrong]]
        return self.names[found]

    def _holds(self, found: np.ndarray, middles: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        starts, ends = self.starts[found], self.ends[found]
        return (starts <= middles) & (middles <= ends) & (ends - starts >= lengths)


def _nests(events: Iterable[RawEvent]) -> dict[int, Nest]:
    threads = defaultdict(list)
    for event in events:
        threads[event.tid].append(event)
    return {thread: Nest(own) for thread, own in threads.items()}


class Places:
    def __init__(self, file: TraceFile) -> None:
        operators, labels, functions = file.raw["operators"], file.raw["labels"], file.raw["functions"]
        self._zero = file.zero
        self._aten = _nests([event for event in operators if event.name.startswith("aten::")])
        others = [event for event in operators if not event.name.startswith(("aten::", STEP))]
        self._others = _nests([*others, *(event for event in labels if event.name.startswith("nccl"))])
        self._labels = _nests(event for event in labels if not event.name.startswith((STEP, "nccl")))
        self._functions = _nests(filter(None, map(_in_users_code, functions)))
        natives = [*file.raw["calls"], *(event for event in functions if event.name.startswith("<built-in"))]
        self._natives = _nests([event for event in natives if event.dur >= _LONG_CALL])
        if self._functions:  # autograd's threads have no Python stack of their own
            main = max(self._functions.values(), key=lambda nest: len(nest.names))
            self._functions = dict.fromkeys(self._aten, main) | self._functions

    def of(self, queries: Sequence[Query], natives: bool = False) -> list[tuple[str, Site]]:
        """An operator, or with `natives` any native function, and a site for each query."""
        asked = defaultdict(list)
        for index, query in enumerate(queries):
            asked[query[0]].append(index)
        starts, ends = (np.array([query[at] for query in queries]) * 1e6 + self._zero for at in (1, 2))

        def names(nests: dict[int, Nest], search: Callable[..., np.ndarray] = Nest.innermost) -> list[str]:
            found = np.full(len(queries), "", object)
            for thread in asked.keys() & nests.keys():
                indices = np.array(asked[thread])
                found[indices] = search(nests[thread], starts[indices], ends[indices])
            return found.tolist()

        operators = [
            names(self._aten, Nest.outermost),
            names(self._others),
            names(self._natives if natives else {}),
        ]
        sites = map(cache(_site), names(self._functions), names(self._labels))
        return list(zip(map(cache(_operator), *operators), sites, strict=True))


def _site(function: str, label: str) -> Site:
    return Site(_source(function), phase=Phase("", "", label) if label else None)


def _operator(*names: str) -> str:
    name = next(filter(None, names), "").removeprefix(_BACKWARD)
    return re.sub(r"<built-in \w+ (\w+).*", r"\1", name)


def _in_users_code(call: RawEvent) -> RawEvent | None:
    """A function's name has the line at which it begins. A recent torch also tells the calling line."""
    if _source(call.name):
        return call
    return replace(call, name=call.args.caller) if _source(call.args.caller) else None


@lru_cache(maxsize=1 << 16)
def _source(function: str) -> Source | None:
    """From "train.py(12): step" or "train.py:14". The profiler cuts `sys.path` off the file's name."""
    if not (found := _FUNCTION.fullmatch(function)):
        return None
    file = found[1]
    is_standard = re.split(r"[/\\.]", file)[0] in sys.stdlib_module_names - {"code", "profile", "trace"}
    if (
        is_standard
        or origin_of(file if PureWindowsPath(file).root else f"site-packages/{file}") < Origin.LIBRARY
    ):
        return None
    if cell := re.search(r"ipykernel_\d+/\d+\.py$", file):
        file = display_name(os.path.join(tempfile.gettempdir(), cell[0]))
    return Source(file, int(found[2] or found[4]), f"in {found[3]}" if found[3] else "")


def place(step: Step, name: str) -> str:
    """Such as "aten::item, train.py:14", or "aten::item, in step (begins at train.py:12)"."""
    source, phase = step.site.source, step.site.phase
    line = source and f"{PureWindowsPath(source.file).name}:{source.line}"
    if source and source.text.startswith("in "):
        line = f"{source.text} (begins at {line})"
    return ", ".join(dict.fromkeys(filter(None, [name, phase and phase.label, line])))
