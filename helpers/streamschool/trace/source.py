"""Find the user's code on the call stack: the line that is running, and what it calls an object."""

import inspect
import linecache
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType

from streamschool.cells import display_name
from streamschool.trace.model import Source

_LIBRARIES = {"torch", "numpy", "typing_extensions"}  # the last wraps torch's deprecated functions
_MACHINERY = frozenset({*_LIBRARIES, "streamschool", "IPython", "ipykernel", *sys.stdlib_module_names})
_PLAIN_NAMES = frozenset({"s", "self", "stream", "other"})

# By id, because hashing a code object is slow. Each entry holds its code, so that the id stays taken.
_lines: dict[int, tuple[CodeType, dict[int, Source] | None]] = {}


def _lines_of(frame: FrameType) -> dict[int, Source] | None:
    """The sources met so far in the frame's code, by instruction; None if it is not the user's code."""
    code, names = frame.f_code, frame.f_globals
    package = str(names.get("__name__")).partition(".")[0]
    is_users = package not in _MACHINERY or names.get("__traced__", False)
    return _lines.setdefault(id(code), (code, {} if is_users else None))[1]


def source_at(file: str, line: int) -> Source:
    return Source(display_name(file), line, linecache.getline(file, line).strip())


def user_source(frame: FrameType | None = None) -> Source | None:
    """The innermost running line outside torch, NumPy, this package and the standard library.

    A module of this package whose lines should count as the user's sets `__traced__ = True`.
    """
    frame = frame or sys._getframe(1)
    while frame is not None:
        known = _lines.get(id(frame.f_code))
        lines = known[1] if known else _lines_of(frame)
        if lines is not None:
            source = lines.get(frame.f_lasti)
            if source is None:
                line = frame.f_lineno or _line_before(frame)
                source = lines[frame.f_lasti] = source_at(frame.f_code.co_filename, line)
            return source
        frame = frame.f_back
    return None


def _line_before(frame: FrameType) -> int:
    """Some instructions, such as a loop's jump back, belong to no line."""
    lines = [line for start, _, line in frame.f_code.co_lines() if line and start <= frame.f_lasti]
    return lines[-1] if lines else frame.f_code.co_firstlineno


def variable_name(matches: Callable[[object], bool]) -> str | None:
    """The user's name for the object that `matches`, preferring the innermost one that says something."""
    names = [name for name, value in _variables() if not name.startswith("_") and matches(value)]
    return next((name for name in names if name not in _PLAIN_NAMES), next(iter(names), None))


def _variables() -> Iterator[tuple[str, object]]:
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if _lines_of(frame) is not None:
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
