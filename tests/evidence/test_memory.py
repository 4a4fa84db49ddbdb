"""Jobs on virtual GPUs, whose snapshots are then given the forms that real ones have."""

import copy
import gzip
import json
import pickle
import random
from collections import deque
from contextlib import suppress
from functools import cache

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from streamschool import explain, virtual_gpus
from streamschool.course.kit import busy
from streamschool.evidence.memory.holders import EARLIER, pieces_at
from streamschool.trace.files import FileError
from streamschool.trace.lifetimes import Lifetimes, devices_of
from streamschool.trace.snapshot_stacks import Part, place_of

MiB = 1 << 20


def block(mib):
    return torch.empty(int(mib * MiB), dtype=torch.uint8, device="cuda")


def model_of(depth=2):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(32, 32), nn.Tanh()))).cuda()


def train(steps=8, keep=lambda out: None, rows=lambda step: 8192, call=lambda model, x: model(x), every=1):
    model = model_of()
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(steps):
        out = call(model, torch.zeros(rows(step), 32, device="cuda"))
        loss = out.sum()
        loss.backward()
        keep(out.detach())
        if (step + 1) % every == 0:
            optimizer.step()
            optimizer.zero_grad()
    return model, optimizer, loss


def kept_outputs(steps=100):
    kept = []
    return train(steps, lambda out: kept.append(out.repeat(3, 1))), kept


def kept_graphs():
    model, kept = model_of(6), []
    while True:
        kept.append(model(torch.zeros(4096, 32, device="cuda")).sum())


def kept_results_of_one_input():
    model, x, kept = model_of(2), torch.zeros(4096, 32, device="cuda"), []
    with torch.no_grad():
        while True:
            kept.append(model(x))


def kept_of_any_size():
    kept, rng = [], random.Random(0)
    while True:
        block(1)
        kept.append(block(rng.uniform(2, 4)))


def concatenated():
    seen = block(1)
    for _ in range(12):
        seen = torch.cat([seen, block(1)])
    return seen


def leak_that_is_gone_by_the_dump():
    kept_outputs(6)


def small_leak_and_a_huge_batch():
    kept = []
    train(keep=lambda out: kept.append(out), rows=lambda step: 8192 if step < 5 else 200_000)


def first_step_too_large():
    model_of(40)(torch.zeros(16384, 32, device="cuda"))


def layers_without_modules():
    weights = [torch.zeros(32, 32, device="cuda", requires_grad=True) for _ in range(40)]
    x = torch.zeros(16384, 32, device="cuda")
    for weight in weights:
        x = (x @ weight).tanh()


def optimizer_too_large():
    model = nn.Sequential(*(nn.Linear(512, 512) for _ in range(24))).cuda()
    model(torch.zeros(1, 512, device="cuda")).sum().backward()
    torch.optim.Adam(model.parameters()).step()


def model_too_large():
    nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(20))).cuda()


def pins(streams=(None,) * 3):
    kept = []
    for stream in streams:
        with torch.cuda.stream(stream):
            block(20)
            kept.append(block(2))
            kept.append(block(18))
    del kept[1::2]
    block(19)


def thinned(every=2, mib=4, count=60, then=lambda: block(24)):
    parts = [block(mib) for _ in range(count)]
    del parts[::every]
    return parts, then()


def thinned_then_larger():
    return thinned(then=lambda: [block(16) for _ in range(7)])


def filled_until_the_error():
    parts = []
    with suppress(torch.OutOfMemoryError):
        while True:
            parts.append(block(4))
    del parts[1::2]
    block(16)


def interleaved():
    kept, temporary = [], []
    for _ in range(12):
        temporary.append(block(5))
        kept.append(block(5))
    temporary.clear()
    block(16)


def kept_until_the_error(mib):
    kept = []
    while True:
        kept.append(block(mib))


def few_evaluations(steps, depth=2):
    model, kept = model_of(depth), []
    for _ in range(steps):
        batch = torch.zeros(8192, 32, device="cuda")
        kept.append(model(batch).sum())
    return model, kept


def layers_called_one_by_one():
    layers = [nn.Linear(32, 32).cuda() for _ in range(6)]
    x = torch.zeros(65536, 32, device="cuda")
    for layer in layers:
        x = layer(x)
        x = x.tanh()


def weights_then_steps():
    weights = []
    for _ in range(4):
        noise = block(4)
        weights.append(noise * 2)
    return weights, [block(1).numel() for _ in range(6)]


def one_helper_for_several_buffers():
    a = block(2)
    b = block(2)
    c = block(2)
    d = block(2)
    e = block(2)
    return a, b, c, d, e


def one_stream_after_another():
    for _ in range(4):
        with torch.cuda.stream(torch.cuda.Stream()):
            block(40)


def pile(blocks=12):
    consumer = torch.cuda.Stream()
    with torch.cuda.stream(consumer):
        busy(500)
    for _ in range(blocks):
        block(2).record_stream(consumer)
    consumer.synchronize()
    for _ in range(5):
        block(1)


def data_set_then_steps():
    return [block(2) for _ in range(10)], train()


def window():
    recent = deque(maxlen=5)
    return train(14, recent.append), recent


def epochs():
    kept = []
    return train(18, lambda out: kept.append(out) if len(kept) < 6 else kept.clear()), kept


def scalars():
    kept = []
    return train(keep=lambda out: kept.append(out.sum())), kept


def scalars_beside_a_workspace():
    workspace, kept = [], []
    for step in range(10):
        (kept if step else workspace).append(block(1 / 2048 if step else 32))
    return workspace, kept


def scalars_beside_temporaries():
    x, kept = torch.ones(MiB // 2, device="cuda"), []
    for _ in range(10):
        kept.append(x.exp().sin().mean())


def evaluation_of_a_deep_model():
    model, kept = model_of(8), []
    spare = [weight.clone() for weight in model.parameters() if weight.dim() == 1]
    with torch.no_grad():
        for _ in range(5):
            kept.append(model(torch.zeros(8192, 32, device="cuda")))
    return model, spare, kept


def caught_then(job):
    with suppress(torch.OutOfMemoryError):
        block(4096)
    return job()


def lengths(step):
    return random.Random(step).randrange(1000, 16000)


JOBS = {  # the job, the GPU's size in MiB, and the cause
    "kept outputs": (kept_outputs, 64, "leak"),
    "kept outputs, no error yet": (lambda: kept_outputs(6), 999, "leak"),
    "kept graphs": (kept_graphs, 40, "leak"),
    "kept results": (kept_results_of_one_input, 30, "leak"),
    "any size": (kept_of_any_size, 64, "leak"),
    "cat": (concatenated, 999, "leak"),
    "gone": (leak_that_is_gone_by_the_dump, 999, "leak"),
    "caught, then a leak": (lambda: caught_then(lambda: kept_outputs(6)), 999, "leak"),
    "huge batch": (small_leak_and_a_huge_batch, 80, "large-step"),
    "first step": (first_step_too_large, 64, "large-step"),
    "no modules": (layers_without_modules, 64, "large-step"),
    "optimizer": (optimizer_too_large, 80, "large-step"),
    "model": (model_too_large, 64, "large-step"),
    "request": (lambda: block(4096), 64, "large-step"),
    "pins": (pins, 64, "fragmentation"),
    "thinned": (thinned, 256, "fragmentation"),
    "thinned a little": (lambda: thinned(every=5), 256, "fragmentation"),
    "thinned, small pool": (lambda: thinned(mib=0.5, count=120), 64, "fragmentation"),
    "thinned, no error": (lambda: thinned(then=int), 999, "fragmentation"),
    "thinned, then larger": (thinned_then_larger, 999, "fragmentation"),
    "thinned, gone": (lambda: len(thinned()), 999, "fragmentation"),
    "growing sizes": (lambda: [block(12 * step).numel() for step in range(1, 10)], 999, "fragmentation"),
    "filled": (filled_until_the_error, 128, "fragmentation"),
    "interleaved": (interleaved, 128, "fragmentation"),
    "leak that fits badly": (lambda: kept_until_the_error(7), 256, "leak"),
    "leak of four": (lambda: kept_until_the_error(60), 256, "leak"),
    "three evaluations": (lambda: few_evaluations(3), 999, "leak"),
    "error in the third evaluation": (lambda: few_evaluations(9, depth=8), 24, "leak"),
    "layers one by one": (layers_called_one_by_one, 50, "large-step"),
    "pile beside a model": (lambda: (block(900), pile(40)), 2000, "pending-frees"),
    "pile after the peak": (lambda: (block(60).numel(), pile()), 999, "pending-frees"),
    "pins on streams": (lambda: pins([torch.cuda.Stream() for _ in range(3)]), 64, "stranded-cache"),
    "streams": (one_stream_after_another, 999, "stranded-cache"),
    "pile": (pile, 999, "pending-frees"),
    "prefetch": (lambda: pile(2), 999, None),
    "healthy": (train, 999, None),
    "lengths": (lambda: train(rows=lengths), 999, None),
    "accumulation": (lambda: train(every=4), 999, None),
    "checkpoints": (
        lambda: train(call=lambda model, x: checkpoint(model, x, use_reentrant=False)),
        999,
        None,
    ),
    "data set": (data_set_then_steps, 999, None),
    "window": (window, 999, None),
    "epochs": (epochs, 999, None),
    "workspace": (scalars_beside_a_workspace, 999, None),
    "evaluation": (evaluation_of_a_deep_model, 999, "leak"),
    "evaluation, gone": (lambda: len(evaluation_of_a_deep_model()), 999, "leak"),
    "temporaries": (scalars_beside_temporaries, 999, None),
    "scalars": (scalars, 999, None),
}
SHORT = {  # too short to be called healthy
    "helper": (one_helper_for_several_buffers, 999, None),
    "weights": (weights_then_steps, 999, None),
}


@cache
def _snapshot(name):
    job, mib, _ = (JOBS | SHORT)[name]
    with virtual_gpus(1, capacity=mib * MiB):
        torch.cuda.memory._record_memory_history()
        with suppress(torch.OutOfMemoryError):
            _alive = job()
        torch.cuda.empty_cache()  # so that the moment's segments must be worked out
        return pickle.dumps(torch.cuda.memory._snapshot())


def snapshot(name):
    return pickle.loads(_snapshot(name))


def frame(file, name, line=1):
    return {"filename": file, "line": line, "name": name}


def as_on_a_card(content):
    """With C++ frames, a thread for the backward pass, and an entry that marks the dump."""
    native = [frame("??", "torch::unwind::unwind()", 0), frame("CUDACachingAllocator.cpp", "malloc", 0)]
    for entry in content["device_traces"][0]:
        names = [one["name"] for one in entry["frames"]]
        python = entry["frames"][: names.index("backward")] if "backward" in names else entry["frames"]
        python = python if len(python) > 2 or "backward" not in names else []
        entry["frames"] = [*native, *python, frame("", "_start", 0)]
    content["device_traces"][0].append(
        {"action": "snapshot", "addr": 0, "size": 0, "stream": 0, "time_us": 0}
    )
    del content["simulated"]
    return content


@pytest.fixture
def explained(tmp_path):
    def explained(content):
        (tmp_path / "job.pickle").write_bytes(pickle.dumps(content))
        return explain(tmp_path / "job.pickle")

    return explained


def source(text, function):
    with open(__file__) as file:
        line = next(number for number, line in enumerate(file, 1) if text in line)
    return f"test_memory.py:{line} in {function}"


@pytest.mark.parametrize("form", [lambda content: content, as_on_a_card], ids=["virtual", "card"])
@pytest.mark.parametrize("name", JOBS)
def test_the_cause_is_found_and_every_byte_has_a_holder(explained, name, form):
    found = explained(form(snapshot(name)))
    assert found.cause == JOBS[name][2], found
    assert found.cause or found.headline.startswith("No sign")
    _, _, allocated, pending, reserved = found.totals
    held = dict.fromkeys(("allocated", "pending", "cached"), 0)
    for holder in found.holders:
        held[holder.state] += holder.nbytes
    assert list(held.values()) == [allocated, pending, reserved - allocated - pending]


def test_the_usual_leak_is_named_after_the_exception_has_unwound(explained):
    found = explained(snapshot("kept outputs"))
    line = source("out.repeat(3, 1)", "<lambda>")
    facts = json.loads(json.dumps(found.as_dict()))
    assert facts["kind"] == "memory" and facts["request"]["nbytes"]
    assert [facts["holders"][0][key] for key in ("state", "source")] == ["allocated", line]
    assert [(one["source"], one["per_step"]) for one in facts["growth"]] == [(line, 3 * MiB)]
    assert line in found.headline and found.label.startswith("simulated")


def test_cache_belongs_to_the_line_that_pins_it_and_a_pile_to_its_own(explained):
    assert explained(snapshot("pins")).holders[0][:3] == (
        "cached",
        54 * MiB,
        source("torch.empty(int(", "block"),
    )
    assert explained(snapshot("pile")).holders[0][:2] == ("pending", 24 * MiB)


def test_a_helper_that_several_lines_call_is_no_loop_and_its_caller_is_named(explained):
    found = explained(snapshot("helper"))
    held = next(holder for holder in found.holders if holder.state == "allocated")
    assert found.cause is None and held.source == source("torch.empty(int(", "block")
    assert held.detail == f"called from {source('a = block(2)', 'one_helper_for_several_buffers')} (mostly)"


def test_a_few_weights_are_no_leak(explained):
    assert explained(snapshot("weights")).cause is None


def test_what_a_loop_made_and_partly_let_go_is_not_growth(explained):
    assert not explained(snapshot("thinned")).growth and not explained(snapshot("interleaved")).growth


def test_a_dump_after_the_unwinding_says_that_it_came_too_late(explained):
    with virtual_gpus(1, capacity=256 * MiB):
        torch.cuda.memory._record_memory_history()
        with suppress(torch.OutOfMemoryError):
            kept_until_the_error(20)
        content = torch.cuda.memory._snapshot()
    entries = content["device_traces"][0]
    error = [entry["action"] for entry in entries].index("oom")
    for history in entries[error + 3 :], entries[-8:], entries[-1:], []:
        found = explained(content | {"device_traces": [history]})
        assert found.cause is None and "after the peak" in found.headline and "`except`" in repr(found)
        assert ("no history" in repr(found)) == (len(history) <= 1)


def test_one_call_of_a_model_is_not_suspected_of_a_leak(explained):
    class Model(nn.Module):
        def forward(self, x):
            kept = [x + 1]
            while True:
                kept.append(x * 2)

    with virtual_gpus(1, capacity=24 * MiB):
        torch.cuda.memory._record_memory_history()
        with suppress(torch.OutOfMemoryError):
            Model()(block(2))
        found = explained(torch.cuda.memory._snapshot())
    assert found.cause == "large-step" and "leak" not in repr(found)


def test_private_pools_are_named_as_those_of_graphs(explained):
    content = snapshot("pins on streams")
    for segment in content["segments"]:
        segment["segment_pool_id"] = (1, 0)
    for entry in content["device_traces"][0]:
        entry["pool_id"] = (int(entry["action"] != "oom"), 0)
    found = explained(content)
    assert "CUDA graphs or MemPools" in found.headline and "pool=first.pool()" in repr(found)


@pytest.mark.parametrize("name", ["healthy", "lengths", "window", "epochs", "accumulation"])
def test_a_healthy_history_gets_no_alarm_wherever_it_has_wrapped(explained, name):
    content = as_on_a_card(snapshot(name))
    entries = content["device_traces"][0]
    last = len(entries) // 3 if name == "epochs" else len(entries)  # less than an epoch does look like a leak
    for start in range(0, last, last // 12):
        assert explained(content | {"device_traces": [entries[start:]]}).cause is None, start


def test_too_few_steps_are_not_called_healthy(explained):
    content = snapshot("any size")
    entries = [entry for entry in content["device_traces"][0] if entry["action"] != "segment_alloc"][:16]
    found = explained({"segments": [], "device_traces": [entries]})
    assert found.cause is None and "can't tell" in found.headline


def test_hooks_do_not_make_steps_of_one_backward_pass(explained):
    def alloc(at, *frames):
        return {
            "action": "alloc",
            "addr": at * MiB,
            "size": MiB,
            "stream": 0,
            "time_us": at,
            "frames": frames,
        }

    entries = [alloc(0, frame("model.py", "forward"))]
    for at in range(1, 20):  # a gradient, which stays, and then a hook's temporary
        hook = alloc(99, frame("hooks.py", "log_norm"))
        entries += [alloc(at), hook, hook | {"action": "free_requested"}, hook | {"action": "free_completed"}]
    assert explained({"segments": [], "device_traces": [entries]}).cause is None


def test_a_wrapped_history_has_the_same_totals_and_still_shows_the_leak(explained):
    content = snapshot("kept outputs")
    whole, entries = explained(content), content["device_traces"][0]
    found = explained(content | {"device_traces": [entries[len(entries) // 2 :]]})
    assert found.cause == "leak" and found.totals[2:] == whole.totals[2:]
    assert EARLIER in [holder.source for holder in found.holders] and "max_entries" in str(found.notes)


def test_without_a_history_the_blocks_name_the_lines_and_nothing_is_called_healthy(explained):
    found = explained(snapshot("kept outputs, no error yet") | {"device_traces": [[], []]})
    assert ("allocated", 18 * MiB, source("out.repeat(3, 1)", "<lambda>")) in [h[:3] for h in found.holders]
    assert found.cause is None and "can't tell" in found.headline and "no history" in found.notes[0]
    assert "<img" not in found._repr_html_()


@pytest.mark.parametrize(
    "name", ["kept outputs", "kept graphs", "healthy", "window", "pile", "first step", "pins"]
)
def test_without_stacks_the_cause_is_still_found(explained, name):
    content = snapshot(name)
    for record in content["device_traces"][0] + [b for s in content["segments"] for b in s["blocks"]]:
        del record["frames"]
    found = explained(content)
    assert found.cause == JOBS[name][2] and {holder.source for holder in found.holders} == {"(not recorded)"}


@pytest.mark.parametrize("skipped", ["free_requested", "free_completed"])
def test_skipped_frees_change_nothing_but_a_note(explained, skipped):
    content = snapshot("kept outputs")
    found = explained(
        content | {"device_traces": [[e for e in content["device_traces"][0] if e["action"] != skipped]]}
    )
    assert found.holders == explained(content).holders and "skip_actions" in found.notes[0]


@pytest.mark.parametrize("skipped", ["alloc", "free"])
def test_a_history_that_cannot_be_replayed_leaves_the_final_blocks(explained, skipped):
    content = snapshot("kept outputs, no error yet")
    entries = [entry for entry in content["device_traces"][0] if not entry["action"].startswith(skipped)]
    found = explained(content | {"device_traces": [entries]})
    assert (
        found.holders == explained(content | {"device_traces": []}).holders
        and "skip_actions" in found.notes[0]
    )


def test_json_and_gzip_give_the_same_answer(explained, tmp_path):
    content = snapshot("pins on streams")
    (tmp_path / "job.json.gz").write_bytes(gzip.compress(json.dumps(content).encode("utf-8-sig")))
    assert explain(tmp_path / "job.json.gz").holders == explained(content).holders


def test_the_rank_and_device_that_failed_are_the_ones_explained(tmp_path):
    failed = snapshot("kept graphs")
    failed["device_traces"].insert(0, [])
    for segment in failed["segments"]:
        segment["device"] = 1
    for rank, content in enumerate([snapshot("streams"), failed, snapshot("healthy"), {"segments": [3]}]):
        (tmp_path / f"rank{rank}.pickle").write_bytes(pickle.dumps(content))
    found = explain(tmp_path)
    assert (found.file, found.device, found.cause) == ("rank1.pickle", "cuda:1", "leak")
    assert "rank2.pickle" in repr(found) and found.skipped[0].startswith("rank3.pickle is not laid out")


def test_the_last_of_several_errors_is_explained(explained):
    content = snapshot("kept graphs")
    entries = content["device_traces"][0]
    entries.insert(30, next(entry for entry in entries if entry["action"] == "oom") | {"size": 1 << 40})
    found = explained(content)
    assert (found.cause, found.request.errors) == ("leak", 2)


def test_a_graphs_idle_pool_is_no_alarm(explained):
    content = snapshot("streams")
    for entry in content["device_traces"][0]:
        entry["pool_id"] = (0, entry["stream"])
    assert explained(content).cause is None


def test_expandable_segments_are_worked_out_at_every_moment():
    rng, page, mapped, entries, truth = random.Random(0), 2 * MiB, set(), [], []

    def runs():
        starts = sorted(at for at in mapped if at - 1 not in mapped)
        return list(zip(starts, sorted(at + 1 for at in mapped if at + 1 not in mapped), strict=True))

    while len(entries) < 100:
        pages = set(range(start := rng.randrange(20), start + rng.randint(1, 4)))
        if pages <= mapped or not pages & mapped:
            action = "segment_unmap" if pages <= mapped else "segment_map"
            entries.append(
                {"action": action, "addr": start * page, "size": len(pages) * page, "stream": 0, "time_us": 0}
            )
            mapped ^= pages
            truth.append([(end - start) * page for start, end in runs()])
    segments = [
        {"address": a * page, "total_size": (b - a) * page, "stream": 0, "blocks": []} for a, b in runs()
    ]
    device = Lifetimes(*next(devices_of({"segments": segments, "device_traces": [entries]})))
    assert [[piece.nbytes for piece in pieces_at(device, at)] for at in range(100)] == truth


def test_the_users_line_is_named_before_a_librarys_or_a_generated_one():
    stack = [
        frame("CUDACachingAllocator.cpp", "malloc"),
        frame("/tmp/torchinductor_me/ab/cab.py", "call"),
        frame("/src/pytorch/torch/nn/modules/linear.py", "forward"),
        frame("/opt/env/lib/python3.12/site-packages/transformers/llama.py", "forward", 7),
        frame("/job/train.py", "forward_backward", 12),
        frame("/usr/lib/python3.12/runpy.py", "_run_code"),
    ]
    assert place_of(stack)[:3] == ("train.py:12 in forward_backward", "llama.py:7 in forward", Part.FORWARD)
    assert place_of(stack[:4]).source == "llama.py:7 in forward"
    node = frame("??", "torch::autograd::generated::MmBackward0::apply(std::vector<at::Tensor>&&)")
    assert place_of([stack[0], node])[1:3] == ("MmBackward0", Part.BACKWARD)


def test_a_files_text_stays_text(explained):
    content = snapshot("pins")
    for entry in content["device_traces"][0]:
        entry["frames"] = [frame("train.py", "<script>$x$\x1b")]
    found = explained(content)
    assert "<script>" not in (html := found._repr_html_()) and "<img" in html and "\x1b" not in repr(found)


def test_a_field_of_the_wrong_type_is_refused_or_harmless(explained):
    rng, refused, content = random.Random(0), 0, snapshot("pins")
    for _ in range(200):
        damaged = copy.deepcopy(content)
        record = rng.choice(damaged["device_traces"][0] + damaged["segments"])
        record[rng.choice(list(record))] = rng.choice([None, "text", [1], {}])
        try:
            json.dumps(explained(damaged).as_dict())
        except FileError:
            refused += 1
    assert refused
