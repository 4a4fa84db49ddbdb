"""A wait that a recorder invents hides every race around it. On a card, the truth is measured too."""

import pytest
import torch
from torch.nn import functional

from streamschool import check
from streamschool.trace.steps import Wait


def attention(dtype, dropout):
    x = torch.ones(1, 2, 16, 32, device="cuda", dtype=dtype, requires_grad=True)
    return lambda: functional.scaled_dot_product_attention(x, x, x, dropout_p=dropout).sum().backward()


def download(pinned, as_list):
    target, source = torch.ones(4, pin_memory=pinned), torch.ones(4, device="cuda")
    if as_list:
        return lambda: torch._foreach_copy_([target], [source], non_blocking=True)
    return lambda: target.copy_(source, non_blocking=True)


def on_ones(function):
    x = torch.ones(4, device="cuda")
    return lambda: function(x)


CASES = {  # how to make the call, and whether the host waits in it
    "attention": (lambda: attention(torch.float32, 0), False),
    "attention in 16 bits, with dropout": (lambda: attention(torch.bfloat16, 0.1), False),
    "a pinned download": (lambda: download(True, False), False),
    "a list of pinned downloads": (lambda: download(True, True), False),
    "a pageable download": (lambda: download(False, False), True),
    "a list of pageable downloads": (lambda: download(False, True), True),
    "equal shapes": (lambda: on_ones(lambda x: x.equal(x + 1)), True),
    "unequal shapes": (lambda: on_ones(lambda x: x.equal(x[1:])), False),
    "nonzero": (lambda: on_ones(torch.nonzero), True),
    "singular values": (lambda: on_ones(lambda x: torch.linalg.svdvals(x.view(2, 2))), True),
}


@pytest.mark.parametrize("name", CASES)
def test_the_host_waits_only_where_it_does_on_a_card(gpus, name):
    make, waits = CASES[name]
    call = make()
    call()  # a first launch can synchronise
    torch.cuda._sleep(400_000_000)
    slept = torch.cuda.current_stream().record_event()
    call()
    assert slept.query() == waits
    assert any(isinstance(step, Wait) and step.lane.is_host for step in check(call).trace.steps) == waits
