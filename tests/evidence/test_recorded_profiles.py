"""Profiles from an H100, of the loops in cuda_jobs/slow.py."""

from pathlib import Path

import pytest

from streamschool import explain

RECORDED = Path(__file__).with_name("recorded") / "slow"


@pytest.mark.parametrize("job", ["healthy", "waits_while_busy"])
def test_a_busy_gpu_gets_no_alarm(job):
    found = explain(RECORDED / job)
    assert found.causes == [] and found.ranks[0].idle < 0.02 and "H100" in found.label


@pytest.mark.parametrize(
    ("job", "source"),
    [
        ("host_wait", "aten::item, in step"),
        ("pageable_copy", "aten::to, in step"),
        ("launches", "in step"),
        ("host_work", "sleep, in load"),
        ("communication", "allreduce, in step"),
        ("late_rank", "sleep, in write_log"),
    ],
)
def test_the_planted_cause_comes_first_and_far_ahead(job, source):
    first, *others = explain(RECORDED / job).causes
    assert first.cause == job.replace("_", "-") and source in first.source and "slow.py:" in first.source
    assert sum(other.seconds for other in others) < first.seconds / 2


def test_a_pause_that_begins_the_profile_is_host_work_too():
    [loss] = explain(RECORDED / "host_work").causes
    assert loss.seconds == pytest.approx(3 * 0.018, rel=0.1)


def test_a_late_ranks_share_is_of_the_time_of_the_rank_that_waits():
    found = explain(RECORDED / "late_rank")
    waiter, late = found.as_dict()["ranks"]
    assert found.culprits == [late["rank"]]
    assert found.causes[0].share == pytest.approx(
        waiter["division"]["late-rank"] / waiter["seconds"], abs=0.01
    )
