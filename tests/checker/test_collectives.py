"""Collectives and training in two real ranks. Their reports come back by pickle."""

import inspect

import pytest
import torch
import torch.distributed as dist
from checker import correct
from checker.collective_cases import ANY_BACKEND, NCCL_ONLY
from checker.verdicts import assert_found, assert_silent, checked
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.fsdp._fully_shard._fsdp_param_group import FSDPParamGroup

from streamschool import Ranks, check


@pytest.fixture(scope="module", params=["nccl", "gloo"])
def ranks(request, device):
    with Ranks(2, device=device, backend=request.param, timeout=30) as ranks:
        yield ranks


@pytest.mark.parametrize("program", ANY_BACKEND + NCCL_ONLY)
def test_a_bug_is_found_and_its_repair_is_silent(ranks, program):
    if program in NCCL_ONLY and ranks.backend != "nccl":
        pytest.skip("Gloo has no such call for CUDA tensors")
    for report in ranks.run(checked, program, True):
        assert_silent(report)
    for report in ranks.run(checked, program, False):
        assert_found(report, program)


@pytest.mark.parametrize("program", correct.COLLECTIVES)
def test_correct_collectives_are_silent(ranks, program):
    for report in ranks.run(checked, program):
        assert_silent(report)


def test_polling_counts_as_a_wait_on_nccl(ranks):
    if ranks.backend != "nccl":
        pytest.skip("Gloo's work is complete once its copy back is enqueued")
    for report in ranks.run(checked, correct.polled_collective):
        assert_silent(report)


@pytest.mark.parametrize("program", correct.TRAINING)
def test_training_is_silent(ranks, program):
    if program in (correct.fsdp1, correct.fsdp2) and ranks.backend != "nccl":
        pytest.skip("FSDP needs NCCL")
    for report in ranks.run(checked, program):
        assert_silent(report)
        assert report.ops(lambda op: op.kind == "collective")


def test_a_prefetch_that_fsdp2_drops_at_the_end_of_a_step_is_silent_unless_its_wait_is_ignored(ranks):
    if ranks.backend != "nccl":
        pytest.skip("FSDP needs NCCL")

    def program(rank, world_size):
        net = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).cuda()
        mesh, x = init_device_mesh("cuda", (world_size,)), torch.ones(2, 8, device="cuda")
        for module in *net, net:
            fully_shard(module, mesh=mesh)
        with torch.no_grad():
            net(x)  # the next backward will prefetch for this forward too
        return check(lambda: net(x).sum().backward())

    for report in ranks.run(program):
        is_ignored = "torch.accelerator" in inspect.getsource(FSDPParamGroup.finalize_backward)  # 2.11, 2.13
        assert [finding.kind for finding in report.findings] == ["use-after-free"] * is_ignored, report
        assert any("does nothing" in remark for remark in report.remarks) == is_ignored
        assert len(report.ops(lambda op: op.kind == "collective" and op.name == "all_gather")) == 5


@pytest.mark.parametrize("fixed", [False, True])
def test_gloo_on_cpu_tensors(ranks, fixed):
    def program():
        grad = torch.ones(8)
        work = dist.all_reduce(grad, async_op=True)
        if fixed:
            work.wait()
        total = grad.sum()
        work.wait()
        return total

    if ranks.backend != "gloo":
        pytest.skip("NCCL takes no CPU tensors")
    assert [len(report.findings) for report in ranks.run(checked, program)] == [not fixed] * 2
