"""Each cost shows on the virtual clock, which is the same in every run."""

import threading
import time
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from streamschool import Ranks
from streamschool.virtual import H100, SLOW_GPU, using_costs, virtual_gpus
from streamschool.virtual.machine.costs import CALL, STAGING_BYTES
from streamschool.virtual.machine.machine import current_machine

MIB = 1 << 20


def times(program):
    """Until the host returns, and until the GPU has finished."""
    torch.cuda.synchronize()
    host = current_machine().host
    start = host.time
    program()
    returned = host.time
    torch.cuda.synchronize()
    return returned - start, host.time - start


def tiny_kernels(x):
    for _ in range(100):
        x.add_(1)


def test_the_gpu_is_the_bottleneck_by_default_and_the_host_on_an_h100():
    with virtual_gpus():
        x = torch.zeros(1, device="cuda")
        with virtual_gpus(costs=H100):
            assert times(lambda: tiny_kernels(x)) == pytest.approx((1.1e-3, 1.1e-3))
        assert times(lambda: tiny_kernels(x)) == pytest.approx((0.5e-3, 5e-3), rel=0.01)


def test_a_replay_is_one_launch():
    with virtual_gpus(costs=H100):
        x = torch.zeros(1, device="cuda")
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tiny_kernels(x)
        assert times(graph.replay) == pytest.approx((CALL, 100 * H100.kernel_time), rel=0.01)


def test_autograd_costs_the_host_more_in_both_directions():
    plain = H100.operator_time + CALL
    with virtual_gpus(costs=H100):
        x = torch.ones(1, device="cuda", requires_grad=True)
        y, gradient = x.neg(), x.detach()
        assert times(gradient.neg)[0] == pytest.approx(plain)
        assert times(x.neg)[0] == pytest.approx(plain + H100.autograd_time)
        assert times(torch.no_grad()(x.neg))[0] == pytest.approx(plain)
        assert times(lambda: torch.autograd.grad(y, x, gradient))[0] == pytest.approx(
            plain + H100.autograd_time
        )


@pytest.mark.parametrize("nbytes", [2 * MIB, 8 * MIB])
def test_a_pageable_upload_is_slow_and_holds_the_host(nbytes):
    with virtual_gpus(costs=H100):
        pageable = torch.zeros(nbytes, dtype=torch.uint8)
        pinned = pageable.pin_memory()
        host, gpu = times(lambda: pinned.cuda(non_blocking=True))
        assert host < 20e-6 and gpu == pytest.approx(nbytes / H100.pinned_rate, abs=20e-6)
        slow = pytest.approx(nbytes / H100.pageable_rate, abs=20e-6)
        copied = pytest.approx(nbytes / H100.host_copy_rate, abs=20e-6)
        host, gpu = times(lambda: pageable.cuda(non_blocking=True))
        assert host == (slow if nbytes >= STAGING_BYTES else copied) and gpu >= nbytes / H100.pageable_rate
        assert times(pageable.pin_memory)[0] == copied
        thread = threading.Thread(target=pageable.pin_memory)
        assert times(lambda: (thread.start(), thread.join()))[0] == 0


def test_a_sleep_takes_just_its_time_and_half_precision_is_faster():
    with virtual_gpus(
        costs=replace(H100, operator_time=0, kernel_time=0, arithmetic_rate=1e6, half_arithmetic_rate=4e6)
    ):
        assert times(lambda: time.sleep(0.003))[0] == pytest.approx(0.003)
        full, half = (
            torch.ones(10, 10, device="cuda", dtype=dtype) for dtype in (torch.float32, torch.bfloat16)
        )
        assert [times(lambda x=x: x @ x)[1] for x in (full, half)] == pytest.approx([2e-3, 0.5e-3])


def all_reduce_time(rank, world_size, link_rate):
    with using_costs(replace(H100, link_rate=link_rate)):
        x = torch.ones(250, device="cuda")
        dist.barrier()
        return times(lambda: dist.all_reduce(x))[1]


def test_virtual_ranks_take_costs():
    with Ranks(2, device="virtual") as ranks:
        assert ranks.run(all_reduce_time, 1e4) == pytest.approx([0.1, 0.1], rel=0.01)


def test_bad_costs_are_refused_and_real_gpus_ignore_good_ones():
    with using_costs(SLOW_GPU):
        pass
    with pytest.raises(TypeError, match="H100"), virtual_gpus(costs="H100"):
        pass
    for change in {"link_rate": 0}, {"kernel_time": -1}, {"memory_rate": float("nan")}:
        with pytest.raises(ValueError, match=next(iter(change))):
            replace(H100, **change)
