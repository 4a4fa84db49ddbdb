"""Snapshots that the jobs of cuda_jobs/memory.py wrote on an H100."""

from pathlib import Path

import pytest

from streamschool import explain

HERE = Path(__file__).parent
MiB = 1 << 20


def line(text, function):
    lines = (HERE / "cuda_jobs/memory.py").read_text().splitlines()
    (number,) = (number for number, code in enumerate(lines, 1) if text in code)
    return f"memory.py:{number} in {function}"


BLOCK, FORWARD = line("torch.empty(", "block"), line("= model(", "train")
KEPT, BACKWARD = line("kept.append", "train"), line(".backward()", "train")
TRUTH = {  # the cause; one holder's state, MiB and line; and a line further out that the report must have
    "healthy": (None, ("allocated", 129, FORWARD), f"after {BACKWARD}"),
    "leak": ("leak", ("allocated", 704, KEPT), f"after {BACKWARD}"),
    "large_step": ("large-step", ("allocated", 801, FORWARD), BACKWARD),
    "fragmentation": ("fragmentation", ("cached", 480, BLOCK), line("parts = [", "fragmentation")),
    "stranded_cache": ("stranded-cache", ("cached", 880, BLOCK), line("_kept =", "stranded_cache")),
    "pending_frees": ("pending-frees", ("pending", 480, BLOCK), line(".record_stream(", "pending_frees")),
}


@pytest.mark.parametrize("name", sorted(path.name for path in (HERE / "recorded/memory").iterdir()))
def test_the_cause_and_the_users_line(name):
    cause, holder, further = TRUTH[name]
    found = explain(HERE / "recorded/memory" / name)
    assert found.cause == cause and found.label.startswith("recorded")
    holders = [(one.state, round(one.nbytes / MiB), one.source) for one in found.holders]
    assert holder in holders[: 1 if cause else 2] and further in " ".join(repr(found).split())
    assert holder[2] in found.headline if cause else found.headline.startswith("No sign")
    assert sum(one.nbytes for one in found.holders) == found.totals.reserved
    assert bool(found.request) == (name not in ("healthy", "pending_frees"))
    assert [(one.source, one.per_step) for one in found.growth] == [(KEPT, 32 * MiB)] * (name == "leak")
    assert "too few steps" not in repr(found)
