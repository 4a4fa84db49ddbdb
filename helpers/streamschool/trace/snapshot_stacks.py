"""From a stack in a memory snapshot, made on any machine, to the line that matters."""

import re
from collections.abc import Sequence
from enum import Enum, auto
from functools import lru_cache
from pathlib import PureWindowsPath
from typing import Any, NamedTuple

from streamschool.trace.cells import display_name
from streamschool.trace.frames import Origin, origin_of

UNKNOWN = "(not recorded)"


class Part(Enum):
    """Of a training step. All but `LOOP` go over layers or parameters, so one line runs often in a step."""

    LOOP = auto()  # none of the others, such as the body of the training loop
    FORWARD = auto()
    BACKWARD = auto()
    UPDATE = auto()  # an optimizer, or the building, moving or loading of a model


class Place(NamedTuple):
    source: str  # the innermost line of the user's own, or failing that `inner`
    inner: str  # the innermost outside torch, or failing that inside it
    part: Part
    callers: tuple[str, ...] = ()  # the user's lines that led to `source`, from the innermost outwards


NOWHERE = Place(UNKNOWN, UNKNOWN, Part.LOOP)
NO_PYTHON = "(no Python frames, as in the backward pass)"
_PYTHON = re.compile(r".*\.py$|<|Cell In\[")
_TORCH = re.compile(  # a checkout of torch, and the code that it generates
    r"/torch/(_\w+|amp|autograd|cuda|distributed|functional|fx|nn|optim|utils)\b|/torchinductor_|<eval_with_key>"
)
_METHODS = ("forward", "backward", "from_pretrained")
_PARTS = {  # the first that any frame matches: checkpointing runs a forward inside the backward pass
    Part.BACKWARD: re.compile(
        r":(\w*_)?backward(_\w+)?$|/torch/autograd/graph\.py|checkpoint\.py:unpack_hook$"
    ),
    Part.FORWARD: re.compile(r":(forward|_call_impl)$"),
    Part.UPDATE: re.compile(r"/torch/(optim/|nn/modules/|serialization\.py)|:(from_pretrained|fully_shard)$"),
}


def place_of(frames: Sequence[dict[str, Any]] | None) -> Place:
    """`frames` go from the innermost outwards, and may mix C++ with Python."""
    if frames is None:
        return NOWHERE
    python = [(f["filename"], f["line"], f["name"]) for f in frames if _is_python(f["filename"])]
    if python:
        return _place(tuple(python))
    nodes = (re.search(r"(\w+Backward\d*|AccumulateGrad)::apply", frame["name"]) for frame in frames)
    return Place(NO_PYTHON, next((node[1] for node in nodes if node), NO_PYTHON), Part.BACKWARD)


@lru_cache(maxsize=1 << 14)
def _is_python(file: str) -> bool:
    return bool(_PYTHON.match(file))


@lru_cache(maxsize=1 << 14)
def _place(stack: tuple[tuple[str, int, str], ...]) -> Place:
    origins, parts = zip(*(_classify(file, function) for file, _, function in stack), strict=True)
    nearest = max(origins)
    inner = next(at for at, origin in enumerate(origins) if origin >= min(nearest, Origin.LIBRARY))
    part = next((part for part in _PARTS if part in parts), Part.LOOP)
    own = [frame for frame, origin in zip(stack, origins, strict=True) if origin == nearest]
    callers = tuple(_spell(*frame) for frame in own if frame[:2] != own[0][:2])
    return Place(_spell(*own[0]), _spell(*stack[inner]), part, callers)


@lru_cache(maxsize=1 << 14)
def _classify(file: str, function: str) -> tuple[Origin, Part | None]:
    file = file.replace("\\", "/")
    origin = min(origin_of(file), Origin.TORCH) if _TORCH.search(file) else origin_of(file)
    # Other names say nothing outside torch: a `forward_backward` is a whole step.
    name = f"{file}:{function}" if origin <= Origin.TORCH or function in _METHODS else file
    return origin, next((part for part, pattern in _PARTS.items() if pattern.search(name)), None)


@lru_cache(maxsize=1 << 14)
def _spell(file: str, line: int, function: str) -> str:
    name = PureWindowsPath(display_name(file)).name  # it takes either kind of slash
    return f"{name}:{line} in {function}" if function else f"{name}:{line}"
