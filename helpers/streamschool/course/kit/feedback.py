"""Say what went wrong with an attempt by the reader's own lines, and never by those of its hidden check."""

import linecache
import os
import re
import traceback
from collections.abc import Iterable

from streamschool.ranks import RankError
from streamschool.trace.cells import display_name
from streamschool.trace.steps import Source

check_cells: set[str] = set()
answer_cells: set[str] = set()  # of the attempt that is being checked

_FRAME = re.compile(r'^  File "(.*)", line \d+.*\n?(?:    .*\n?)*', re.MULTILINE)


def visible_line(lines: Iterable[Source]) -> Source | None:
    """Of a stack, innermost first: the answer's own line, else one of the lesson that the reader can see."""
    hidden = {*check_cells, "<string>"}  # the last is the command that starts a rank
    visible = [line for line in lines if line.file not in hidden]
    return next((line for line in visible if line.file in answer_cells), next(iter(visible), None))


def explain(error: BaseException) -> str:
    """A failed assert's own words; for any other error, also the reader's line that led to it."""
    cause = error.__cause__ if isinstance(error, RankError) and error.__cause__ else error
    if isinstance(cause, AssertionError) and str(cause):
        return str(cause)
    if isinstance(cause, NotImplementedError) and not str(cause):
        return "Nothing is written yet."
    if re.search(r"completed\(\) INTERNAL ASSERT", str(error)):  # torch's words ask for a bug report
        return f"`value()` was called on a future that is not complete yet.{where(error)}"
    if isinstance(error, RankError):
        report = re.sub(r"^\S+ (?=timed out|returned, but)", "your code ", _without_checks(str(error)))
        return "RankError: " + "\n\n".join(filter(None, map(_own_frames, report.split("\n\n"))))
    return f"{type(error).__name__}: {error}{where(error)}"


def where(error: BaseException) -> str:
    files = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__))
    own = [
        linecache.getline(file, line).strip() for file, line in files if display_name(file) in answer_cells
    ]
    return f"\nat: {own[-1]}" if own else ""


def _without_checks(report: str) -> str:
    """A table of collectives names every caller, the check too."""
    for cell in check_cells:
        caller = rf"(?:in|from) \S+ \({re.escape(os.path.basename(cell))}, line \d+\)"
        report = re.sub(rf"^(?: *{caller})+ *\n?", "", report, flags=re.MULTILINE)
        report = re.sub(caller, lambda found: " " * len(found[0]), report)
    return report


def _own_frames(paragraph: str) -> str:
    """A stack keeps only the answer's frames, and goes if it has none."""
    kept = _FRAME.sub(lambda frame: frame[0] * (frame[1] in answer_cells), paragraph)
    return kept.rstrip() if kept == paragraph or _FRAME.search(kept) else ""
