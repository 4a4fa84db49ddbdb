"""Notes in the sequences that real CUDA gives, turned into steps and judged by the checker."""

import pytest

from streamschool.checker import analyse
from streamschool.evidence.profile import Activity
from streamschool.recording.cuda.blocks import SAME_CALL_US, entries_by_address
from streamschool.recording.cuda.notes import Launch, OperatorNote, Signal
from streamschool.recording.cuda.times import add_times
from streamschool.recording.cuda.translate import translate
from streamschool.trace.history import replay, with_delays
from streamschool.trace.log import Log
from streamschool.trace.model import Provenance
from streamschool.trace.steps import HOST, Access, Lane, Memory, Op, Role, Site, Source, Sync, Wait

MAIN, SIDE, COMM = (
    Lane("default stream", "cuda:0", Role.DEFAULT),
    Lane("side", "cuda:0"),
    Lane("comm", "cuda:0"),
)
WORKER = Lane("worker thread", "cpu")
STREAMS = [MAIN, SIDE, COMM]
X = 4096


def signal(what, subject=None, lane=HOST, via="wait", host=HOST):
    return Signal(what, subject, lane, Sync(via), host, Site(), 0.0)


def write(lane, name="fill_", kind="compute", inside=(), **options):
    accesses = (Access("cuda:0", X, (8,), (1,), 4, True),)
    op = Op(
        lane=lane,
        host=HOST,
        site=Site(Source("f.py", 1, name)),
        issued=0.0,
        name=name,
        kind=kind,
        accesses=accesses,
    )
    return OperatorNote(op, [X], list(inside), **options)


def order(first, then, via="wait_stream"):
    event = object()
    return [signal("record", event, first, via), signal("wait", event, then, via)]


def action(name, time_us=0, stream=MAIN, size=32):
    return {"action": name, "addr": X, "size": size, "stream": STREAMS.index(stream), "time_us": time_us}


def findings(notes, history=()):
    log = Log(Provenance.MEASURED, "")
    translate(notes, entries_by_address([with_delays(history)], lambda _, handle: STREAMS[handle]), log)
    assert not log.trace.unseen
    return [finding.kind for finding in analyse(log.trace).findings]


def nccl():
    return write(MAIN, "all_reduce", "collective", [*order(MAIN, COMM), signal("record", "end", COMM)])


def test_an_nccl_collective_runs_on_the_stream_that_waited():
    assert findings([write(MAIN), nccl(), write(MAIN)]) == ["race"]
    assert findings([write(MAIN), nccl(), signal("wait", "end", MAIN, "work.wait"), write(MAIN)]) == []


def test_a_completed_work_orders_the_host():
    call = nccl()
    assert findings([call, signal("join", call, via="query"), write(SIDE)]) == []


def test_a_blocking_copy_is_over_when_it_returns():
    copy = write(SIDE, "copy_", "copy", [signal("stream_sync", lane=SIDE)])
    assert findings([copy, write(MAIN)]) == []


def reuse(between, completed_after_us=0, release=(), owner=MAIN, reused_after_us=51):
    """Allocate, do `between`, free, and write the same block again."""
    notes = [signal("alloc", X), *between, signal("free", X), signal("alloc", X), write(owner)]
    freed = [action("free_requested"), action("free_completed", completed_after_us)]
    return findings(notes, [action("alloc"), *freed, *release, action("alloc", reused_after_us, owner)])


@pytest.mark.parametrize(
    ("via", "completed_after_us", "expected"),
    [
        ("future.wait", 50, []),
        ("future.wait", 0, ["use-after-free"]),
        ("wait_stream", 50, ["use-after-free"]),
    ],
)
def test_a_deferred_free_reveals_a_record_stream_made_in_cpp(via, completed_after_us, expected):
    assert reuse([*order(MAIN, SIDE, via), write(SIDE)], completed_after_us) == expected


def test_a_free_that_is_merely_slow_hides_no_use_after_free():
    between = [*order(MAIN, SIDE, "future.wait"), write(SIDE)]
    assert reuse(between, completed_after_us=12, reused_after_us=80) == ["use-after-free"]


def test_nccl_holds_a_tensor_until_its_work_is_waited_for():
    assert reuse([nccl()]) == []
    assert reuse([nccl(), signal("wait", "end", MAIN, "work.wait")]) == []
    assert reuse([nccl(), signal("wait", "end", SIDE, "work.wait")]) == ["use-after-free"]


def test_memory_that_went_back_to_cuda_is_safe_on_any_stream():
    assert reuse([write(MAIN)], release=[action("segment_free")], owner=SIDE) == []


def gloo(**options):
    call = write(MAIN, "all_reduce", "collective", order(MAIN, COMM), runs_on="staging", **options)
    by_worker = [
        ("stream_sync", None, COMM),
        ("record", "back", COMM),
        ("wait", "back", MAIN),
        ("record", "future", MAIN),
    ]
    return call, [signal(*each, host=WORKER) for each in by_worker]


@pytest.mark.parametrize(
    ("wait", "reader", "expected"),
    [
        ("nothing", MAIN, ["race"]),  # although the worker happened to be first
        ("host only", MAIN, []),
        ("host only", SIDE, ["race"]),
        ("back", SIDE, []),
        ("future", SIDE, []),
    ],
)
def test_what_orders_gloos_copy_back(wait, reader, expected):
    call, worker = gloo()
    waits = {"nothing": [], "host only": [signal("join", call, via="future.wait")]}
    assert (
        findings([call, *worker, *waits.get(wait, [signal("wait", wait, reader)]), write(reader)]) == expected
    )


def test_an_unseen_wait_for_gloo_counts_on_the_default_stream():
    call, worker = gloo(python_waits=False)
    assert findings([call, *worker, write(MAIN)]) == []


def test_a_gloo_collective_that_outlasts_the_run_is_still_a_write():
    assert findings([gloo()[0], write(MAIN)]) == ["race"]


def test_a_wait_lasts_until_the_kernel_before_its_mark_has_ended():
    log, call = Log(Provenance.MEASURED, ""), write(SIDE, returned=1.0)
    launches = translate([call, signal("stream_sync", lane=SIDE)._replace(time=2.0)], {}, log)
    add_times(log.trace.steps, launches, [Activity("fill", (0, 7), 0.5, 3.0, 5.0)])
    [wait] = [step for step in log.trace.steps if isinstance(step, Wait)]
    assert (call.op.start, call.op.end, wait.start, wait.end) == (3.0, 5.0, 2.0, 5.0)


def test_memory_is_pending_only_after_a_deferred_free():
    names = [
        "segment_alloc",
        "alloc",
        "free_requested",
        "free_completed",
        "alloc",
        "free_requested",
        "free_completed",
        "alloc",
    ]
    actions = [action(name, time) for name, time in zip(names, [0, 1, 2, 2, 3, 4, 90, 91], strict=True)]
    samples = replay(Memory(0.0, "cuda:0", 0, 0, 0), with_delays(actions), 0, SAME_CALL_US, 512)
    assert [(sample.allocated, sample.pending) for sample in samples[1:]] == [
        (512, 0),
        (0, 0),
        (512, 0),
        (0, 512),
        (0, 0),
        (512, 0),
    ]


def test_kernels_go_to_their_own_stream_while_a_worker_is_launching():
    main, worker = write(MAIN).op, write(COMM).op
    launches = [Launch(main, 1.0, 3.0), Launch(worker, 1.5, 9.0)]
    add_times(
        [main, worker],
        launches,
        [Activity("", (0, 7), 2.0, 4.0, 5.0), Activity("", (0, 9), 8.0, 10.0, 11.0)],
    )
    assert (main.start, worker.start) == (4.0, 10.0)


def test_a_free_just_before_the_run_does_not_shift_the_history():
    notes = [signal("alloc", X), *order(MAIN, SIDE, "future.wait"), write(SIDE), signal("free", X)]
    history = [action("free_requested"), action("free_completed"), action("alloc"), action("free_requested")]
    assert findings([*notes, signal("alloc", X), write(MAIN)], [*history, action("alloc")]) == []


def test_a_free_that_lingers_for_no_known_reason_was_recorded_by_an_extension():
    notes = [signal("alloc", X), *order(MAIN, SIDE), write(SIDE), signal("free", X)]
    history = [
        action(name) for name in ("alloc", "free_requested", "segment_alloc", "free_completed", "alloc")
    ]
    assert findings([*notes, signal("alloc", X), write(MAIN)], history) == []


def new_nccl(held):
    """By its source, it records a start and an end, and holds only its inputs."""
    inside = [*order(MAIN, COMM), signal("record", "start", COMM), signal("record", "end", COMM)]
    return write(MAIN, "all_reduce", "collective", inside, held=held)


def test_the_new_nccl_group_holds_an_input_until_the_wait_and_an_output_not_at_all():
    assert reuse([new_nccl([X])]) == []
    assert reuse([new_nccl([X]), signal("wait", "end", SIDE, "work.wait")]) == ["use-after-free"]
    assert reuse([new_nccl([])]) == ["use-after-free"]


def test_a_wait_that_the_new_nccl_group_leaves_out_is_put_back():
    call = new_nccl([X])
    assert findings([call, signal("wait", call, MAIN, "work.wait"), write(MAIN)]) == []
    assert reuse([call, signal("wait", call, SIDE, "work.wait")]) == ["use-after-free"]
