"""Thin out a trace for a picture that is about who waits for whom."""

from dataclasses import replace

from streamschool.trace.model import Mark, Op, Trace, Wait


def ordering_only(trace: Trace, *, without: str | None = None) -> Trace:
    """The operators and waits, with nothing about memory, and without the waits made via `without`."""
    steps = [step for step in trace.steps if isinstance(step, Op | Mark | Wait)]
    hidden = {"allocator", without}
    return replace(trace, steps=[s for s in steps if isinstance(s, Op) or s.via not in hidden], memory=[])
