"""Correct programs: every legitimate way of synchronising, and real training code."""

import threading

import torch
import torch.distributed as dist
from checker.cases import N, ones
from torch import nn
from torch.cuda import Event, Stream, current_stream, stream
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader, TensorDataset


def poll(done):
    while not done():
        pass


def through_a_third_stream(side, x):
    relay = Stream()
    relay.wait_stream(side)
    current_stream().wait_stream(relay)


def on_the_side(action):
    def wait(side, x):
        with stream(side):
            action(x)

    return wait


def through_a_future(side, x):
    fut = torch.futures.Future(devices=[x.device])
    with stream(side):
        fut.set_result(x)
    fut.wait()


def in_another_thread(side, x):
    thread = threading.Thread(target=side.synchronize)
    thread.start()
    thread.join()


# Each makes the current stream follow what `side` has done to `x`.
WAITS = {
    "wait_stream": lambda side, x: current_stream().wait_stream(side),
    "wait_event": lambda side, x: current_stream().wait_event(side.record_event()),
    "event.wait": lambda side, x: side.record_event().wait(),
    "event.synchronize": lambda side, x: side.record_event().synchronize(),
    "stream.synchronize": lambda side, x: side.synchronize(),
    "cuda.synchronize": lambda side, x: torch.cuda.synchronize(),
    "accelerator.synchronize": lambda side, x: torch.accelerator.synchronize(),
    "event.query": lambda side, x: poll(side.record_event().query),
    "stream.query": lambda side, x: poll(side.query),
    "item": on_the_side(lambda x: x[0].item()),
    "cpu": on_the_side(lambda x: x.cpu()),
    "tolist": on_the_side(lambda x: x.tolist()),
    "print": on_the_side(repr),
    "bool": on_the_side(lambda x: bool(x.any())),
    "nonzero": on_the_side(lambda x: x.nonzero()),
    "mask": on_the_side(lambda x: x[x > 0]),
    "equal": on_the_side(lambda x: torch.equal(x, x + 0)),
    "blocking upload": on_the_side(lambda x: torch.ones(4).cuda()),
    "tensor from a list": on_the_side(lambda x: torch.tensor([1.0], device="cuda")),
    "a third stream": through_a_third_stream,
    "a future": through_a_future,
    "another thread": in_another_thread,
}


def hand_over(wait):
    side, x = Stream(), ones()
    side.wait_stream(current_stream())
    with stream(side):
        x.mul_(2)
    wait(side, x)
    return x.add_(1)


def wait_after_the_free():
    main, side, outputs = current_stream(), Stream(), []
    for _ in range(3):
        side.wait_stream(main)
        with stream(side):
            x = ones()
        main.wait_stream(side)
        outputs.append(x * 2)
        del x
    return outputs


def wait_between_allocation_and_use():
    main, side, x = current_stream(), Stream(), ones()
    side.wait_stream(main)
    with stream(side):
        y = x + 1
    del x
    z = torch.empty(N, device="cuda")
    main.wait_stream(side)
    return z.copy_(y), y


def shared_reads_and_separate_writes():
    main, weight, out = current_stream(), ones(64), ones(64, 64)
    sides = [Stream() for _ in range(4)]
    for number, side in enumerate(sides):
        side.wait_stream(main)
        with stream(side):
            out[:, number::4].copy_(weight[:, None])
            torch.zeros_like(out)  # reads only its shape
    for side in sides:
        main.wait_stream(side)
    return out.sum()


def pinned_buffers_dropped_in_flight():
    return [torch.full((N,), float(step)).pin_memory().cuda(non_blocking=True) for step in range(4)]


def pageable_buffer_refilled():
    source = torch.empty(N)
    return [source.fill_(step).cuda(non_blocking=True) for step in range(4)]


def two_staging_buffers():
    staging, copied, batches = torch.empty(2, N, pin_memory=True), [Event(), Event()], []
    for step in range(6):
        copied[step % 2].synchronize()
        batches.append(staging[step % 2].fill_(step).cuda(non_blocking=True))
        copied[step % 2].record()
    return batches


def backward_across_streams():
    main, side = current_stream(), Stream()
    first, second = nn.Linear(64, 64).cuda(), nn.Linear(64, 64).cuda()
    optimizer = torch.optim.Adam([*first.parameters(), *second.parameters()])
    for _ in range(3):
        hidden = first(ones(8, 64))
        side.wait_stream(main)
        with stream(side):
            out = second(hidden)
        hidden.record_stream(side)
        main.wait_stream(side)
        out.record_stream(main)
        out.sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def model():
    return nn.Sequential(
        *(nn.Sequential(nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU()) for _ in range(4))
    ).cuda()


def train(net, batches=None):
    optimizer = torch.optim.AdamW(net.parameters())
    for batch in batches or (torch.randn(8, 256, device="cuda") for _ in range(3)):
        net(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def prefetching_input_pipeline():
    main, copy = current_stream(), Stream()
    loader = DataLoader(TensorDataset(torch.randn(48, 256)), batch_size=8, pin_memory=True)

    def prefetched():
        ready = None
        for (batch,) in loader:
            with stream(copy):
                upcoming = batch.cuda(non_blocking=True).sub_(0.5)
            if ready is not None:
                yield ready
            main.wait_stream(copy)
            upcoming.record_stream(main)
            ready = upcoming
        yield ready

    train(model(), prefetched())


SINGLE_PROCESS = [
    wait_after_the_free,
    wait_between_allocation_and_use,
    shared_reads_and_separate_writes,
    pinned_buffers_dropped_in_flight,
    pageable_buffer_refilled,
    two_staging_buffers,
    backward_across_streams,
    prefetching_input_pipeline,
]


def polled_collective():
    grad = ones()
    poll(dist.all_reduce(grad, async_op=True).is_completed)
    return grad + 1


def collective_input_dropped_in_flight():
    outputs = [ones() for _ in range(dist.get_world_size())]
    work = dist.all_gather(outputs, ones(), async_op=True)
    scratch = ones()
    work.wait()
    return outputs[0] + scratch


def chained_callbacks():
    fut = dist.all_reduce(ones(), async_op=True).get_future()
    fut = fut.then(lambda done: done.value()[0] / 2).then(lambda done: done.value() + 1)
    with stream(Stream()):
        total = fut.wait().sum()
    del fut
    return total, ones()


def ddp():
    train(nn.parallel.DistributedDataParallel(model(), bucket_cap_mb=0.25))


def ddp_with_a_hook_on_a_side_stream():
    with stream(Stream()):
        net = nn.parallel.DistributedDataParallel(model(), bucket_cap_mb=0.25, gradient_as_bucket_view=True)
        net.register_comm_hook(None, default_hooks.fp16_compress_hook)
        train(net)


def fsdp1():
    train(FullyShardedDataParallel(nn.Sequential(*map(FullyShardedDataParallel, model()))))


def fsdp2():
    net, mesh = model(), init_device_mesh("cuda", (dist.get_world_size(),))
    for module in *net, net:
        fully_shard(module, mesh=mesh)
    train(net)


COLLECTIVES = [collective_input_dropped_in_flight, chained_callbacks]
TRAINING = [ddp, ddp_with_a_hook_on_a_side_stream, fsdp1, fsdp2]
