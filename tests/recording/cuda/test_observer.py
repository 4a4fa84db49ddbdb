"""The parts of the real-CUDA recorder that CPU tensors exercise too."""

import threading
from contextlib import contextmanager

import pytest
import torch
import torch.distributed as dist
from torch._subclasses import FakeTensorMode
from torch.testing._internal.two_tensor import TwoTensor

from streamschool import Ranks
from streamschool.checker import analyse
from streamschool.internals.patches import patched
from streamschool.recording.cuda.observer import Observer
from streamschool.recording.cuda.translate import translate
from streamschool.recording.cuda.wrappers import wrappers
from streamschool.trace.log import Log
from streamschool.trace.model import Provenance
from streamschool.trace.steps import Op


@contextmanager
def observed():
    log = Log(Provenance.MEASURED, "the CPU")
    observer = Observer(log)
    with patched(wrappers(observer)), observer.following():
        yield log.trace
    observer.stop()
    translate(observer.notes.unpacked(), {}, log)


def names(trace):
    return [step.name for step in trace.steps if isinstance(step, Op)]


def test_reads_that_skip_the_dispatcher_are_seen():
    x = torch.ones(3)
    with observed() as trace:
        x.tolist(), x.numpy(), repr(x), x[0].item()
    assert names(trace) == ["tolist", "numpy", "print", "_local_scalar_dense"]
    assert len({op.accesses[0].address for op in trace.steps}) == 1


def test_host_addresses_are_never_reused():
    with observed() as trace:
        for _ in range(10):
            torch.ones(3)
    assert len({op.accesses[0].address for op in trace.steps}) == 10


def test_inference_mode_does_not_hide_a_copy_behind_a_view():
    x = torch.ones(2, 3)
    with observed() as trace, torch.inference_mode():
        x.reshape(6), x.t().reshape(6)
    assert names(trace) == ["clone"]


def test_backward_and_new_threads_are_followed():
    x = torch.ones(3, requires_grad=True)
    with observed() as trace:
        thread = threading.Thread(target=lambda: x.sin().sum().backward())
        thread.start()
        thread.join()
    assert "cos" in names(trace) and [lane.name for lane in trace.lanes] == ["thread 1"]
    assert all("backward()" in step.source.text for step in trace.steps)


def test_torch_is_restored_after_an_error():
    def attributes():
        return [dict(vars(owner)) for owner in (torch.Tensor, dist.Work, torch.cuda.Event, threading.Thread)]

    before = attributes()
    with pytest.raises(RuntimeError, match="size"), observed():
        torch.ones(2) + torch.ones(3)
    assert attributes() == before and torch.autograd.is_multithreading_enabled()


def test_what_cannot_be_seen_is_said():
    with observed() as trace:
        torch.eye(2).to_sparse()
        torch.compile(lambda x: x.sin(), backend="eager")(torch.ones(2))
    assert ["sparse" in trace.unseen[0], "torch.compile" in trace.unseen[1]] == [True, True]
    assert "sin" in names(trace)


def test_compiled_code_is_a_gap_every_time_and_still_compiles_afterwards():
    graphs = []
    compiled = torch.compile(lambda x: x.cos(), backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(2):
        with observed() as trace:
            compiled(torch.ones(2))
        assert "torch.compile" in trace.unseen[0] and "cos" in names(trace)
        compiled(torch.ones(2))
        assert len(graphs) == 1


def halved(work):
    return work.get_future().then(lambda fut: fut.value()[0].div_(2))


def poll(work):
    while not work.is_completed():
        pass


WAITS = {
    "nothing": lambda work: None,
    "work": lambda work: work.wait(),
    "polling": poll,
    "future": lambda work: work.get_future().wait(),
    "child": lambda work: halved(work).wait(),
    "wait_all": lambda work: torch.futures.wait_all([halved(work)]),
}


def races_after_each_wait(rank, world_size):
    races = {}
    for name, wait in WAITS.items():
        x = torch.ones(1 << 16)
        with observed() as trace:
            work = dist.all_reduce(x, async_op=True)
            wait(work)
            x.sum()
        work.wait()
        races[name] = len(analyse(trace).findings)
    with observed() as trace:
        with pytest.raises(RuntimeError, match="invalid"):
            dist.all_gather([x[:1], x[:1]], x, async_op=True)
        x.sum()
    races["refused"] = len(analyse(trace).findings)
    return races


def test_every_way_of_waiting_for_gloo_counts():
    with Ranks(2, device="cpu") as ranks:
        assert (
            ranks.run(races_after_each_wait) == [dict.fromkeys(WAITS, 0) | {"nothing": 1, "refused": 0}] * 2
        )


def test_operators_on_fake_tensors_are_left_alone():
    with observed() as trace, FakeTensorMode():  # as DTensor does, inside FSDP2
        assert (torch.ones(3) + 1).detach().shape == (3,)
    assert names(trace) == []


def test_subclasses_work_with_and_without_a_dispatcher_of_their_own():
    class Tagged(torch.Tensor):
        pass

    x = torch.ones(2)
    tensors = [torch.nn.Parameter(x), x.as_subclass(Tagged), TwoTensor(x, x.clone())]
    with observed() as trace:
        for tensor in tensors:
            tensor.data.neg()
    assert names(trace) == ["neg"] * 4


def test_a_watched_future_keeps_its_value_and_its_error():
    good, bad = torch.futures.Future(), torch.futures.Future()
    with observed():
        good.set_result(7)
        bad.set_exception(KeyError("lost"))
        assert (good.value(), good.value(), good.wait()) == (7, 7, 7)
        with pytest.raises(KeyError, match="lost"):
            bad.value()
