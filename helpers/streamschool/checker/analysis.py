"""From a run to its report."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any
from unittest.mock import patch

from streamschool.checker.findings import race_findings, reuse_findings
from streamschool.checker.held import find_held
from streamschool.checker.lifetime import Lifetimes, Straggler
from streamschool.checker.order import Order
from streamschool.checker.races import find_races
from streamschool.checker.refills import suspect_refills
from streamschool.checker.report import Report
from streamschool.checker.words import place, who
from streamschool.trace import Trace, recording
from streamschool.trace.collector import collector_paused
from streamschool.trace.model import Op


def check(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Run `fn(*args, **kwargs)` and report what any legal schedule could get wrong.

    It runs on the enclosing virtual GPUs, else on real CUDA, else on virtual GPUs of its own.
    """
    if not callable(fn):
        raise TypeError(
            f"check takes a function, not {type(fn).__name__}: write check(fn, x), not check(fn(x))"
        )
    trace = None
    try:
        with observing() as trace:
            trace.result = fn(*args, **kwargs)
    except Exception as error:
        for finding in analyse(trace).findings if trace else ():  # corrupted data may be why it failed
            error.add_note(f"\nBefore this error, the checker found a {finding}")
        raise
    return analyse(trace)


@contextmanager
def observing() -> Iterator[Trace]:
    """Record the block without device times, and note the processes that it starts."""
    start = BaseProcess.start

    def noted_start(process: BaseProcess) -> None:
        if not process.daemon:  # as a DataLoader's workers are, and they don't use the GPU
            trace.unseen.append(
                "Processes that the program started. To check ranks, start them with torchrun."
            )
        start(process)

    with recording(times=False) as trace, patch.object(BaseProcess, "start", noted_start):
        yield trace


@collector_paused()
def analyse(trace: Trace) -> Report:
    """Judge a recorded run by its happens-before order."""
    order = Order(trace)
    lifetimes = Lifetimes(trace, order)
    races = [race for accesses in lifetimes.accesses_by_allocation() for race in find_races(accesses, order)]
    findings = race_findings(races, trace, order) + reuse_findings(lifetimes.reuses, races, order)
    findings.sort(key=lambda finding: order.position[finding.second])
    reported = {finding.first.source for finding in findings}
    unsettled = (_unsettled(late) for late in lifetimes.unsettled if late.op.source not in reported)
    unseen = list(dict.fromkeys([*trace.unseen, *suspect_refills(trace, order, reported), *unsettled]))
    if not any(isinstance(s, Op) and (not s.lane.is_host or s.kind == "collective") for s in trace.steps):
        unseen.append("No stream or collective did any work, so there was nothing to order.")
    return Report(trace, order, findings, find_held(trace, order), unseen)


def _unsettled(straggler: Straggler) -> str:
    owner, user = who(straggler.free.block.lane), who(straggler.op.lane)
    return (
        f"What follows the run. A tensor of {owner} was freed while {user} may still use it at "
        f"{place(straggler.op.source)}. That is safe only if {owner} waits for {user} before it next "
        "allocates."
    )
