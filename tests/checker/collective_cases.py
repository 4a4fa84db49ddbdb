"""Bug reports about collectives, in the form of `cases.py`. Each runs in a rank, on NCCL and on Gloo."""

import time
from functools import partial

import torch
import torch.distributed as dist
from checker.cases import N, case, ones
from torch.cuda import Event, Stream, current_stream, stream

ANY_BACKEND, NCCL_ONLY = [], []
any_backend, nccl_only = partial(case, cases=ANY_BACKEND), partial(case, cases=NCCL_ONLY)


@any_backend("race")
def output_read_without_a_wait(fixed):
    """pytorch/pytorch#125677"""
    outputs = [ones() for _ in range(dist.get_world_size())]
    work = dist.all_gather(outputs, ones(), async_op=True)  # first
    if fixed:
        work.wait()
    total = outputs[-1].sum()  # second
    work.wait()
    return total


@any_backend("race")
def input_overwritten_without_a_wait(fixed):
    grad = ones()
    work = dist.all_reduce(grad, async_op=True)  # first
    if fixed:
        work.wait()
    grad[-1].zero_()  # second
    work.wait()


@any_backend("race")
def sleep_in_place_of_a_wait(fixed):
    """The collective has long finished, so the value is right."""
    grad = ones()
    work = dist.all_reduce(grad, async_op=True)  # first
    work.wait() if fixed else time.sleep(0.2)
    total = grad.sum()  # second
    work.wait()
    return total


@any_backend("race")
def wait_on_another_stream(fixed):
    main, side, grad = current_stream(), Stream(), ones()
    side.wait_stream(main)
    work = dist.all_reduce(grad, async_op=True)  # first
    with stream(side if fixed else main):
        work.wait()
    with stream(side):
        grad.div_(2)  # second
    main.wait_stream(side)


@any_backend("race")
def collective_launched_from_the_wrong_stream(fixed):
    main, side = current_stream(), Stream()
    with stream(side):
        grad = torch.zeros(N, device="cuda")  # first
    with stream(side if fixed else main):
        dist.all_reduce(grad, async_op=True).wait()  # second
    return grad


@any_backend("race")
def result_forwarded_into_a_future_without_devices(fixed):
    """pytorch/pytorch#170812"""
    reader, grad = Stream(priority=-1), ones()
    outer = torch.futures.Future(devices=[grad.device] if fixed else None)
    work = dist.all_reduce(grad, async_op=True)  # first
    work.get_future().add_done_callback(lambda fut: outer.set_result(fut.value()))
    with stream(reader):
        total = outer.wait()[0].sum()  # second
    work.wait()
    return total, grad


@any_backend("race")
def parent_future_waited_instead_of_its_child(fixed):
    grad = ones()
    reduced = dist.all_reduce(grad, async_op=True).get_future()
    averaged = reduced.then(lambda fut: fut.value()[0].div_(2))  # either
    (averaged if fixed else reduced).wait()
    total = grad.sum()  # either
    averaged.wait()
    return total


@nccl_only("race")
def event_recorded_inside_the_group(fixed):
    """pytorch/pytorch#82450"""
    main, comm, done = current_stream(), Stream(), Event()
    a, b = ones(), ones()
    comm.wait_stream(main)
    with stream(comm):
        with dist._coalescing_manager():  # first
            dist.all_reduce(a)
            dist.all_reduce(b)
            done.record()
        if fixed:
            done.record()
    main.wait_event(done)
    return a + b, a, b  # second


@nccl_only("race")
def coalesced_batch_with_no_handle(fixed):
    """pytorch/pytorch#122807"""
    a, b = ones(), ones()
    with dist._coalescing_manager(async_ops=True) as batch:  # first
        dist.all_reduce(a)
        dist.all_reduce(b)
    for work in batch.works if fixed else []:
        work.wait()
    total = a + b  # second
    batch.wait()
    return total


@nccl_only("race")
def receive_read_without_a_wait(fixed):
    inbox, outbox, peer = ones(), ones(), 1 - dist.get_rank()
    requests = [dist.P2POp(dist.isend, outbox, peer), dist.P2POp(dist.irecv, inbox, peer)]
    works = dist.batch_isend_irecv(requests)  # first
    for work in works if fixed else []:
        work.wait()
    total = inbox.sum()  # second
    for work in works:
        work.wait()
    return total
