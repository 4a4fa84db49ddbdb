"""The trace that `torch.profiler` exports from virtual GPUs."""

import gzip
import json
import time

import pytest
import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function, schedule

from streamschool import Ranks, check
from streamschool.virtual import H100, virtual_gpus

pytestmark = pytest.mark.filterwarnings("ignore:.*Profiler clears events")
BOTH = [ProfilerActivity.CPU, ProfilerActivity.CUDA]


def exported(profiler, folder, name="trace.json"):
    profiler.export_chrome_trace(str(folder / name))
    with (gzip.open if name.endswith(".gz") else open)(folder / name) as file:
        return json.load(file)


def of(document, *categories):
    return [event for event in document["traceEvents"] if event.get("cat") in categories]


def names(document, *categories):
    return [event["name"] for event in of(document, *categories)]


def end(event):
    return event["ts"] + event["dur"]


def load():
    with record_function("load"):
        time.sleep(0.002)
        return torch.ones(2 << 20)


def step():
    batch = load().cuda()
    torch.cuda._sleep(2_000_000)
    return batch.sum().item()


def test_steps_have_their_labels_functions_calls_and_kernels(tmp_path):
    plan = schedule(wait=0, warmup=1, active=2, repeat=1)
    with virtual_gpus(costs=H100), profile(activities=BOTH, schedule=plan, with_stack=True) as profiler:
        for _ in range(3):
            step()
            profiler.step()
    document = exported(profiler, tmp_path, "trace.json.gz")
    assert document["simulated"] is True and "distributedInfo" not in document
    assert names(document, "user_annotation") == ["ProfilerStep#1", "load", "ProfilerStep#2", "load"]
    loads = [event for event in of(document, "python_function") if event["name"].endswith(": load")]
    assert [event["dur"] for event in loads] == pytest.approx([2000, 2000])
    assert loads[0]["name"] == f"{__file__}({load.__code__.co_firstlineno}): load"
    assert names(document, "gpu_memcpy") == 2 * [
        "Memcpy HtoD (Pageable -> Device)",
        "Memcpy DtoH (Device -> Pinned)",
    ]
    calls = {event["args"]["correlation"]: event for event in of(document, "cuda_runtime")}
    for work in of(document, "kernel", "gpu_memcpy"):
        call = calls[work["args"]["correlation"]]
        assert call["name"] == ("cudaLaunchKernel" if work["cat"] == "kernel" else "cudaMemcpyAsync")
        assert call["ts"] <= work["ts"] and (work["args"]["device"], work["args"]["stream"]) == (0, 7)
        if "Pageable" in work["name"]:
            assert end(call) == pytest.approx(end(work)) and work["args"]["bytes"] == 8 << 20
    wait = max((c for c in calls.values() if "Synchronize" in c["name"]), key=lambda call: call["dur"])
    around = [op["name"] for op in of(document, "cpu_op") if op["ts"] <= wait["ts"] < end(op)]
    assert (wait["name"], around) == ("cudaStreamSynchronize", ["aten::_local_scalar_dense"])


def test_streams_events_and_graphs(tmp_path):
    with virtual_gpus(costs=H100):
        x, side = torch.zeros(1, device="cuda"), torch.cuda.Stream()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            x.add_(1).mul_(2)
        with profile(activities=BOTH) as profiler:
            graph.replay()
            side.wait_event(torch.cuda.current_stream().record_event())
            with torch.cuda.stream(side):
                x.double()
                side.record_event().synchronize()
    document = exported(profiler, tmp_path)
    calls = "GraphLaunch EventRecord StreamWaitEvent LaunchKernel EventRecord EventSynchronize"
    assert names(document, "cuda_runtime") == [
        f"cuda{call}" for call in [*calls.split(), "DeviceSynchronize"]
    ]
    assert names(document, "kernel") == ["add_", "mul_", "_to_copy"] and not of(document, "python_function")
    first, second, third = (event["args"] for event in of(document, "kernel"))
    assert first == second and first["stream"] != third["stream"]


def test_a_wait_is_no_part_of_the_operator_before_it(tmp_path):
    with virtual_gpus(), profile(activities=BOTH) as profiler:
        torch.ones(1, device="cuda")
    document = exported(profiler, tmp_path)
    assert end(of(document, "cpu_op")[-1]) < of(document, "cuda_runtime")[-1]["ts"]


def test_without_the_gpu_among_its_activities_it_has_only_the_host(tmp_path):
    with virtual_gpus(), profile(activities=[ProfilerActivity.CPU]) as profiler:
        step()
    document = exported(profiler, tmp_path)
    assert "aten::sum" in names(document, "cpu_op") and not of(document, "kernel", "cuda_runtime")


def test_profiling_changes_neither_values_nor_times(tmp_path):
    def run(is_profiled):
        def program():
            if not is_profiled:
                return step()
            with profile(activities=BOTH, with_stack=True):
                return step()

        with virtual_gpus(costs=H100):
            report = check(program)
        return report.result, [(op.name, op.start, op.end) for op in report.ops()]

    assert run(True) == run(False)


def late_all_reduce(rank, world_size, folder):
    x = torch.ones(4, device="cuda")
    dist.barrier()
    with profile(activities=BOTH) as profiler:
        time.sleep(0.01 * rank)
        dist.all_reduce(x, async_op=True).wait()
    return exported(profiler, folder, f"{rank}.json")


def test_a_collective_lasts_until_the_late_rank_has_joined(tmp_path):
    with Ranks(2, device="virtual") as ranks:
        documents = ranks.run(late_all_reduce, tmp_path)
    assert [document["distributedInfo"]["rank"] for document in documents] == [0, 1]
    [early], [late] = (of(document, "kernel") for document in documents)
    assert early["name"] == "ncclDevKernel_AllReduce"
    assert (early["args"]["Collective name"], early["args"]["Process Group Name"]) == ("allreduce", "0")
    assert end(early) == pytest.approx(end(late)) and early["dur"] - late["dur"] == pytest.approx(10_000)


def test_the_gpu_is_profiled_by_default(tmp_path):
    with virtual_gpus():
        with profile() as profiler:
            torch.ones(1, device="cuda").neg()
        assert names(exported(profiler, tmp_path), "kernel") == ["ones", "neg"]
