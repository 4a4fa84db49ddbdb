"""Replace attributes for the length of a block."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

Patch = tuple[Any, str, Any]  # a module or class, the name of an attribute, and its replacement

_ABSENT = object()
_undo: list[Patch] = []  # what every patch in force has replaced, oldest first


def _swap(owner: Any, name: str, value: Any) -> Patch:
    """Apply one patch, and return the patch that undoes it."""
    previous = vars(owner).get(name, _ABSENT)
    if value is _ABSENT:
        delattr(owner, name)
    else:
        setattr(owner, name, value)
    return owner, name, previous


@contextmanager
def patched(patches: Iterable[Patch]) -> Iterator[None]:
    depth = len(_undo)
    try:
        for patch in patches:
            _undo.append(_swap(*patch))
        yield
    finally:
        while len(_undo) > depth:
            _swap(*_undo.pop())


@contextmanager
def unpatched() -> Iterator[None]:
    """Put the originals back for a moment."""
    suspended, _undo[:] = _undo[:], []
    redo = [_swap(*patch) for patch in reversed(suspended)]
    try:
        yield
    finally:
        _undo[:] = [_swap(*patch) for patch in reversed(redo)]
