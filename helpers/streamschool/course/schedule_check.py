"""What the checks of lesson 13's two schedules share."""

import re
from collections.abc import Iterator

from IPython.display import display

from streamschool.checker import analyse
from streamschool.course import checks
from streamschool.course.pipelines import Run, TrainingStep, gradients_in_one_process, run_step
from streamschool.draw import all_ranks
from streamschool.ranks import RankError, Ranks

_WHY_HUNG = (
    "Either two neighbours both send first, or both receive first, or a message has no partner. "
    "A host stops at its next pass, so look at the messages just before these lines."
)


def sound_runs(step: TrainingStep, four: Ranks, two: Ranks) -> Iterator[Run]:
    """Runs with right gradients and no race or loose message. The first is drawn."""
    first = _sound_run(four, step, 5)
    display(all_ranks(first.outline, title=_case(four, 5)))
    yield first
    for ranks, count in (four, 2), (two, 7), (two, 1):
        yield _sound_run(ranks, step, count)
    if first.passes[0] != first.passes[-1]:  # an order that depends on the rank may fit only short pipelines
        with Ranks(6, "virtual", timeout=2 * four.timeout) as six:
            yield _sound_run(six, step, 6)


def assert_least_bubble(run: Run) -> None:
    stages, count = len(run.passes), len(run.passes[0]) // 2
    least = 3 * (count + stages - 1)
    assert run.slots <= least, (
        f"The gradients are right, but {count} microbatches on {stages} stages take {run.slots} slots, "
        f"and {least} would do. Look for a stage that waits for a message that could have come earlier."
    )


def _case(ranks: Ranks, count: int) -> str:
    return f"With {ranks.world_size} stages and {count} microbatch{'es' * (count > 1)}"


def _sound_run(ranks: Ranks, step: TrainingStep, count: int) -> Run:
    case = _case(ranks, count)
    try:
        run = run_step(ranks, step, count)
    except RankError as error:
        if isinstance(error.__cause__, KeyError | IndexError):
            error.args = (f"{case}, rank {error.rank} used a microbatch that it did not have.\n\n{error}",)
        elif "timed out" in str(error):
            parts = str(error).split("\n\n")
            kept = [part for part in parts if re.search("^Who waits| (still at:|returned)", part)]
            error.args = ("\n\n".join([f"{case}, the ranks hang. {_WHY_HUNG}", *kept]),)
        else:
            error.args = (f"{case}, {error}",)
        raise
    _assert_sound(run, count, case)
    return run


def _assert_sound(run: Run, count: int, case: str) -> None:
    expected = gradients_in_one_process(len(run.passes), count)
    for rank, passes in enumerate(run.passes):
        assert sorted(passes) == sorted(f"{kind}{i}" for kind in "FB" for i in range(count)), (
            f"{case}, rank {rank} ran {' '.join(passes) or 'nothing'}. Each needs one pass each way."
        )
    for rank, report in enumerate(map(analyse, run.traces)):
        if report.findings:
            raise AssertionError(f"{case}, on rank {rank}: {checks.first_finding(report)}")
        assert not report.unseen, f"The check cannot follow this: {report.unseen[0]}"
        messages = report.ops(lambda op: bool(op.collective and op.collective.peer is not None))
        assert messages, f"{case}, rank {rank} exchanged nothing. `Stage` only describes its messages."
        for message in messages:
            assert report.order.before(message, report.ops()[-1]), (
                f"{case}, rank {rank} ends its step with a message in flight: {checks.at(message)}. "
                "Nothing waits for its `Work`."
            )
    for rank, (got, right) in enumerate(zip(run.gradients, expected, strict=True)):
        assert right is not None and checks.is_close(got, right.tolist()), (
            f"{case}, rank {rank}'s gradient differs from a single process's. "
            "Messages pair by their order alone: is each received as the microbatch that was sent?"
        )
