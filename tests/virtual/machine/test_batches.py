"""Small kernels are computed in batches, which no program can tell."""

import time

import pytest
import torch

from streamschool import virtual_gpus
from streamschool.virtual.machine import schedule
from streamschool.virtual.machine.machine import current_machine


def racing():
    """What the host sees, without waiting, of two streams that race for a block."""
    side, pinned, seen = torch.cuda.Stream(), torch.zeros(4, pin_memory=True), []
    array = pinned.numpy()
    torch.manual_seed(0)
    x = torch.zeros(4, device="cuda")
    for step in range(200):
        with torch.cuda.stream(side):
            y = x.clone() + torch.rand(4, device="cuda")
        x = (x + y).sin() + step
        if step % 7 == 0:
            pinned.copy_(x, non_blocking=True)
        seen.append((array.tolist(), x.data_ptr(), current_machine().host.time))
    return seen, x.tolist()


@pytest.mark.parametrize("seed", [None, 1, 2])
def test_races_end_as_they_do_without_batches(seed, monkeypatch):
    with virtual_gpus(seed=seed):
        batched = racing()
    monkeypatch.setattr(schedule, "BATCH", 1)
    with virtual_gpus(seed=seed):
        assert racing() == batched


def test_a_download_arrives_with_earlier_kernels_though_the_host_never_waits():
    with virtual_gpus():
        pinned = torch.zeros(2, pin_memory=True)
        array = pinned.numpy()
        pinned.copy_(torch.ones(2, device="cuda") * 3, non_blocking=True)
        assert array.tolist() == [0, 0]
        time.sleep(0.002)
        assert array.tolist() == [3, 3]


def test_a_kernel_that_failed_long_ago_raises_at_the_next_wait():
    with virtual_gpus():
        x = torch.ones(2, device="cuda")
        x.index_select(0, torch.full((1,), 5, device="cuda"))
        time.sleep(0.002)
        with pytest.raises(torch.AcceleratorError, match="index_select"):
            torch.cuda.synchronize()


def test_a_kernel_that_has_ended_keeps_the_settings_of_its_launch():
    with virtual_gpus():
        third = torch.ones(1, dtype=torch.int64, device="cuda") / 3
        time.sleep(0.002)
        torch.set_default_dtype(torch.bfloat16)
        try:
            assert third.item() == pytest.approx(1 / 3)
        finally:
            torch.set_default_dtype(torch.float32)
