"""How a report names places, lanes and amounts."""

import re

from streamschool.trace.model import Lane, Source

NUMPY_VIEWS = ("numpy", "array")  # the operators that give a tensor's memory to NumPy


def place(source: Source | None) -> str:
    return f"{source.file}:{source.line}" if source else "a place outside your code"


def line(source: Source | None, near: Source | None) -> str:
    """A place, without its file if that is the file of `near`."""
    return f"line {source.line}" if source and near and source.file == near.file else place(source)


def who(lane: Lane) -> str:
    """A lane in a sentence: a variable's name as code, and a description with its article."""
    if _is_variable(lane):
        return f"`{lane.name}`"
    return lane.name if re.search(r" \d+$", lane.name) else f"the {lane.name}"


def code(lane: Lane, otherwise: str) -> str:
    """An expression for the stream, or the stand-in `otherwise` if the program has no name for it."""
    if lane.name.startswith("default stream"):
        return f"torch.cuda.default_stream({lane.device.removeprefix('cuda:').lstrip('0')})"
    return lane.name if _is_variable(lane) else otherwise


def size(nbytes: int) -> str:
    return f"{nbytes / 2**20:,.1f} MiB" if nbytes >= 2**20 else f"{nbytes:,} bytes"


def _is_variable(lane: Lane) -> bool:
    return not lane.is_host and re.fullmatch(r"\w+(\[\d+\])?", lane.name) is not None
