"""Flight records that the jobs of cuda_jobs/hung.py wrote, as four NCCL ranks on an H100."""

from pathlib import Path

import pytest

from streamschool import explain

HERE = Path(__file__).parent
RECORDED = HERE / "recorded/hung"


def line(text, function):
    """The last line with `text`."""
    lines = (HERE / "cuda_jobs/hung.py").read_text().splitlines()
    return f"{function} (hung.py, line {max(at for at, code in enumerate(lines, 1) if text in code)})"


TP, RING = line("group=tp", "step"), line("batch_isend_irecv", "exchange")
TRUTH = {  # the cause, the culprits, the ranks that wait, and the lines at the root
    "healthy": (None, [], [], []),
    "stops": ("not-called", [2], [0, 1, 3], [TP]),
    "skips": ("not-called", [3], [0, 1, 2, 3], [TP, RING]),
    "crosses": ("cycle", [0, 1, 2, 3], [0, 1, 2, 3], [line("group=group", "crosses")]),
    "other_size": ("mismatch", [1], [0, 1, 2, 3], [line("x[:4]", "other_size")]),
    "other_kind": ("mismatch", [2], [0, 1, 3], [line("dist.broadcast", "other_kind")]),
    "facing_receives": ("cycle", [0, 1], [0, 1], [line("recv(x, 1 - rank)", "facing_receives")]),
    "leaves_the_ring": ("not-called", [1], [2], [RING]),
    "times_out": ("not-called", [3], [0, 1, 2], [line("dist.all_reduce(x)", "times_out")]),
}
FOLDERS = sorted({path.parent.relative_to(RECORDED).as_posix() for path in RECORDED.rglob("*.gz")})


@pytest.mark.parametrize("folder", FOLDERS)
def test_the_cause_the_culprits_and_the_users_line(folder):
    name, _, form = folder.partition("/")
    cause, culprits, waiting, sources = TRUTH[name]
    found = explain(RECORDED / folder)
    assert (found.cause, found.culprits, found.candidates) == (cause, culprits, [])
    assert found.ranks == [0, 1, 2, 3] and found.waiting == waiting
    assert found.sources == ([] if form == "json" else sources)


def test_the_last_call_of_a_rank_that_stopped_is_told_from_the_awaited_one():
    assert "rank 3 made no call after an earlier all_reduce" in repr(explain(RECORDED / "times_out"))


def test_a_mismatch_says_whether_it_finished():
    for name, has_finished in ("other_kind", True), ("other_size", False):
        assert (
            "finished on rank 2 all the same" in str(explain(RECORDED / name / "pickle").parts)
        ) == has_finished


def test_a_call_that_is_queued_on_the_gpu_is_told_from_one_that_was_never_made():
    assert "not reached by rank 1: issued, but queued" in repr(explain(RECORDED / "crosses/pickle"))
