"""Whose code a frame is, which lines are running, and what the program calls an object."""

import inspect
import linecache
import re
import sys
import sysconfig
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum, auto
from functools import cached_property, lru_cache
from importlib.util import find_spec
from itertools import chain
from types import CodeType, FrameType

from streamschool.trace.cells import display_name
from streamschool.trace.steps import Phase, Site, Source


class Origin(IntEnum):
    """Whose a file is, from the furthest from the user to the nearest."""

    MACHINERY = auto()  # this package, Jupyter, the standard library, and what only passes torch's calls on
    TORCH = auto()  # with NumPy, and the wrapper of its deprecated functions
    LIBRARY = auto()  # any other installed package
    OWN = auto()


_PACKAGES = dict.fromkeys(["torch", "numpy", "typing_extensions"], Origin.TORCH)
_PACKAGES |= dict.fromkeys(["streamschool", "IPython", "ipykernel"], Origin.MACHINERY)
_PACKAGES |= dict.fromkeys(
    ["jupyter_client", "tornado", "zmq"], Origin.LIBRARY
)  # a kernel's threads run them
_ROOTS = {  # for those that are not in site-packages
    re.sub(r"__init__\.py$", "", spec.origin): name
    for name in _PACKAGES
    if (spec := find_spec(name)) and spec.origin
}
_STANDARD = re.compile(rf"<frozen |{re.escape(sysconfig.get_path('stdlib'))}/|.*/lib/python3\.\d+t?/")
_PASSES_ON = ("/torch/_ops.py", "/torch/_tensor.py", "/torch/overrides.py", "/torch/utils/_device.py")
_STRATEGIES = re.compile(r"/(torch/(?:distributed/(?!tensor/_)\w+|nn/parallel|optim)/.*)")
_PASSING = re.compile(
    r"_*(s|stream|\w*prev_stream|current\w*)"
)  # attributes that hold any stream for a while
_MANGLING = re.compile(r"^_[A-Z]\w*?(?=__\w)")  # Python stores `self.__name` as `_Class__name`
_PLAIN_NAMES = frozenset({"s", "self", "stream", "other"})


@lru_cache(maxsize=4096)
def origin_of(file: str) -> Origin:
    """By the path alone, so that it also serves stacks from other processes and other machines."""
    file = file.replace("\\", "/")
    if file.endswith(_PASSES_ON):
        return Origin.MACHINERY
    if installed := re.findall(r"(?:site|dist)-packages/(\w+)", file):
        return _PACKAGES.get(installed[-1], Origin.LIBRARY)
    package = next((name for root, name in _ROOTS.items() if file.startswith(root)), "")
    return _PACKAGES.get(package, Origin.MACHINERY if _STANDARD.match(file) else Origin.OWN)


def origin_of_frame(frame: FrameType) -> Origin:
    """Generated code, such as a dataclass's, belongs to the module that it runs in, else to its caller."""
    if (file := frame.f_code.co_filename) == "<string>" and frame.f_globals.get("__name__") != "__main__":
        file = frame.f_globals.get("__file__", "")
    return origin_of(str(file)) if file or not frame.f_back else origin_of_frame(frame.f_back)


@dataclass(slots=True, eq=False)
class _Line:
    source: Source
    origin: Origin
    module: str | None


# By id, because hashing a code object is slow. Each entry holds its code, so that the id stays taken.
_lines: dict[int, tuple[CodeType, dict[int, _Line] | None]] = {}


class _Stack:
    """Running lines, as a node in the tree of all that have been seen."""

    def __init__(self, *lines: _Line) -> None:
        self.lines = lines  # innermost first
        self.inner: dict[_Line, _Stack] = {}
        self.root: _Stack = self
        self.in_phase: dict[Phase, Site] = {}

    def within(self, line: _Line) -> "_Stack":
        self.inner[line] = stack = _Stack(line, *self.lines)
        stack.root = self.root
        return stack

    @cached_property
    def site(self) -> Site:
        calls = tuple(line.source for line in self.lines if line.origin >= Origin.LIBRARY)
        return Site(
            source=calls[0] if calls else None,
            innermost=self.lines[0].source if self.lines else None,
            own=next((line.source for line in self.lines if line.origin is Origin.OWN), None),
            module=next((line.module for line in self.lines if line.module), None),
            calls=calls,
            strategy=self._strategy(),
        )

    def _strategy(self) -> Source | None:
        """Not one that merely called the module whose operator this is."""
        for line in self.lines:
            if line.origin is not Origin.TORCH or line.source.file.endswith("/nn/modules/module.py"):
                break
            if found := _STRATEGIES.search(line.source.file):
                return line.source._replace(file=found[1])
        return None

    def __call__(self, *event: object) -> None:
        """Does nothing, should a debugger find it in `f_trace`."""


_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
PhaseNow = Callable[[], Phase | None]
# Where a walk ends, the empty stack, and who knows the phase.
_scopes: list[tuple[FrameType | None, _Stack, PhaseNow]] = [(None, _Stack(), lambda: None)]


@contextmanager
def whole_sites(phase_now: PhaseNow = lambda: None) -> Iterator[None]:
    """Inside, a site goes on past its `source`, as far as the line that entered the block."""
    frame: FrameType | None = sys._getframe()
    while frame and origin_of_frame(frame) < Origin.LIBRARY:
        frame = frame.f_back
    _scopes.append((frame, _Stack(), phase_now))
    try:
        yield
    finally:
        _scopes.pop()


def current_site(frame: FrameType | None = None) -> Site:
    """A frame's callers stand still while it runs, so it remembers them, in the slot that debuggers use."""
    (outermost, root, phase_now), is_whole = _scopes[-1], len(_scopes) > 1
    frame, stack, fresh = frame or sys._getframe(1), root, []
    while frame is not None:
        lines = (_lines.get(id(frame.f_code)) or _meet(frame))[1]
        if lines is not None:
            line = lines.get(frame.f_lasti) or lines.setdefault(frame.f_lasti, _line(frame))
            fresh.append((frame, line))
            if type(callers := frame.f_trace) is _Stack and callers.root is root:
                stack = callers
                break
            if frame is outermost if is_whole else line.origin is not Origin.TORCH:
                break
        frame = frame.f_back
    for frame, line in reversed(fresh):
        if is_whole and frame.f_trace is None and not frame.f_code.co_flags & _RESUMABLE:
            frame.f_trace = stack
        stack = stack.inner.get(line) or stack.within(line)
    if (phase := phase_now()) is None:
        return stack.site
    return stack.in_phase.get(phase) or stack.in_phase.setdefault(phase, stack.site._replace(phase=phase))


def _meet(frame: FrameType) -> tuple[CodeType, dict[int, _Line] | None]:
    is_shown = origin_of_frame(frame) > Origin.MACHINERY
    return _lines.setdefault(id(frame.f_code), (frame.f_code, {} if is_shown else None))


def _line(frame: FrameType) -> _Line:
    file, number = frame.f_code.co_filename, frame.f_lineno or _line_before(frame)
    source = Source(display_name(file), number, linecache.getline(file, number).strip())
    module = re.search(r"(\w+)\.forward$", frame.f_code.co_qualname)
    return _Line(source, origin_of_frame(frame), module[1] if module else None)


def _line_before(frame: FrameType) -> int:
    """Some instructions, such as a loop's jump back, belong to no line."""
    lines = [line for start, _, line in frame.f_code.co_lines() if line and start <= frame.f_lasti]
    return lines[-1] if lines else frame.f_code.co_firstlineno


def variable_name(matches: Callable[[object], bool]) -> str | None:
    """The user's name for the object that `matches`, preferring the innermost one that says something."""
    names = [name for name, value in _variables() if not name.startswith("_") and matches(value)]
    return next((name for name in names if name not in _PLAIN_NAMES), next(iter(names), None))


def attribute_name(matches: Callable[[object], bool]) -> str | None:
    """A library's name for the object that `matches`: an attribute of a running `self`, or of one such."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if origin_of_frame(frame) >= Origin.TORCH and frame.f_code.co_varnames[:1] in [("self",), ("state",)]:
            attributes = _attributes(_locals(frame).get(frame.f_code.co_varnames[0]))
            for name, value in chain(attributes, *(_attributes(value) for _, value in attributes)):
                if not _PASSING.fullmatch(name) and matches(value):
                    return name.lstrip("_")
        frame = frame.f_back
    return None


def _attributes(value: object) -> list[tuple[str, object]]:
    """By the names that its class's source gives them."""
    try:
        items = list(object.__getattribute__(value, "__dict__").items())  # which runs none of its code
    except AttributeError:
        return []
    return [(_MANGLING.sub("", str(name)), item) for name, item in items]


def _variables() -> Iterator[tuple[str, object]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if origin_of_frame(frame) >= Origin.LIBRARY:
            local = _locals(frame)
            attributes = getattr(local.get("self"), "__dict__", {})
            for name, value in [*local.items(), *attributes.items(), *frame.f_globals.items()]:
                yield str(name), value
                if (type(value) is list or type(value) is tuple) and len(value) <= 64:
                    yield from ((f"{name}[{index}]", item) for index, item in enumerate(value))
        frame = frame.f_back


def _locals(frame: FrameType) -> dict[str, object]:
    snapshot = frame.f_locals
    copy = dict(snapshot)
    # Before Python 3.13 the frame keeps the snapshot, which would keep tensors alive past their `del`.
    if isinstance(snapshot, dict) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        snapshot.clear()
    return copy
