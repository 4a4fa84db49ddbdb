"""A fault is planted in a generated pipeline. Its ranks are blamed, and never those that only wait."""

import os

import pytest
from evidence import flights
from evidence.pipelines import ORDERS, RECEIVE_FIRST, SEND_FIRST, Pipeline

from streamschool import explain
from streamschool.evidence.calls import Call, Group, RankLog
from streamschool.evidence.diagnosis import diagnose

SEEDS = range(int(os.environ.get("SEEDS", 40)))
LARGE = 1 << 26
CAUSES = {None: None, "stop": "not-called", SEND_FIRST: "cycle", RECEIVE_FIRST: "cycle"}


def live_log(pipeline, steps):
    calls, lasts = [], {}
    for verb, launch in steps:
        if verb == "start":
            for at, (kind, peer, group) in enumerate(launch.messages):
                is_batch = launch.is_batch and pipeline.backend == "nccl"
                call = Call(kind, Group(group, pipeline.backend, tuple(range(pipeline.stages))), peer=peer)
                call = call._replace(
                    batched=is_batch, continues_batch=is_batch and at > 0, apart=pipeline.is_lazy
                )
                calls.append(call._replace(buffered=pipeline.buffers and kind == "send", waited_after=None))
            lasts[launch] = len(calls) - 1
        elif verb == "wait":  # Gloo's batch has a work for each message
            for at in range(lasts[launch] + 1 - len(launch.messages), lasts[launch] + 1):
                calls[at] = calls[at]._replace(waited_after=len(calls) - 1 - at)
    return RankLog(calls)


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_live_logs(backend, fault):
    hangs = 0
    for seed in SEEDS:
        pipeline = Pipeline(seed, backend, fault)
        logs = {rank: live_log(pipeline, steps) for rank, steps in enumerate(pipeline.run())}
        found = diagnose(logs, hung=True)
        if pipeline.hangs:
            hangs += 1
            assert found and (found.cause, found.culprits) == (CAUSES[fault], pipeline.culprits), seed
        elif not fault:
            assert found is None, seed
    assert not fault or hangs >= len(SEEDS) / 5  # buffers and waits that are put off forgive some faults


def explained(pipeline, layout, folder, form="pickle"):
    world = tuple(range(pipeline.stages))
    groups = {"0": flights.Group("0", "default_pg", world), "1": flights.Group("1", "back", world)}
    dumps = {}
    for rank, steps in enumerate(pipeline.run()):
        launches = [launch for verb, launch in steps if verb == "start"]
        program = [
            [
                flights.Op(
                    kind,
                    groups[group],
                    launch.line * (form != "one line"),
                    LARGE,
                    peer,
                    batched=launch.is_batch,
                )
                for kind, peer, group in launch.messages
            ]
            for launch in launches
        ]
        done = sum(map(pipeline.has_ended, launches))
        dumps[rank] = flights.dump(rank, groups, program, done, layout, stacks=form != "json")
    return explain(flights.write(folder, dumps, as_json=form == "json"))


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("layout", ["gloo", "nccl"])  # the old Gloo records no messages
def test_flight_records(layout, fault, tmp_path):
    for seed in SEEDS[: len(SEEDS) // 4]:
        pipeline = Pipeline(seed, layout, fault, is_plain=True)
        found = explained(pipeline, layout, tmp_path / str(seed))
        assert pipeline.hangs == bool(fault)
        assert (found.cause, found.culprits, found.candidates) == (CAUSES[fault], pipeline.culprits, []), seed


@pytest.mark.parametrize("fault", CAUSES)
@pytest.mark.parametrize("form", ["pickle", "one line", "json"])
def test_the_new_nccl_names_the_culprits_or_says_that_it_cannot_tell(form, fault, tmp_path):
    """Its records don't tell where a batch ends, or whether it held up those of another group."""
    sure = 0
    for seed in SEEDS:
        pipeline = Pipeline(seed, "nccl", fault, is_plain=True)
        found = explained(pipeline, "nccl2", tmp_path / str(seed), form)
        if found.candidates:
            assert fault and (found.cause, found.culprits) == (None, []), seed
            assert len(found.candidates) > 1 and {*pipeline.culprits} <= {*found.candidates}, seed
            assert "can't tell" in found.headline and found.as_dict()["candidates"] == found.candidates
        elif fault and not found.waiting:  # it reads like a sound job
            assert not found.culprits and "can't rule a hang out" in found.headline, seed
        else:
            sure += 1
            assert (found.cause, found.culprits) == (CAUSES[fault], pipeline.culprits), seed
    share = (0.4 if form == "pickle" else 0.1) if fault in ORDERS else 0.8 if fault else 1
    assert sure >= share * len(SEEDS)
