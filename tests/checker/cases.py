"""Public bug reports about streams, each reduced to ordinary PyTorch. `fixed` switches the repair on.

The two lines that a finding must name end in `# first` and `# second`.
"""

import numpy as np
import torch
from torch import nn
from torch.cuda import Event, Stream, current_stream, stream

N = 4096
CASES = []


def case(kind, cases=CASES):
    def register(program):
        program.kind = kind
        cases.append(program)
        return program

    return register


def ones(*shape):
    return torch.ones(shape or N, device="cuda")


@case("race")
def missing_wait_after_upload(fixed):
    """huggingface/diffusers#13502"""
    main, copy = current_stream(), Stream()
    offloaded = torch.ones(N).pin_memory()
    weight = torch.empty(N, device="cuda")
    copy.wait_stream(main)
    with stream(copy):
        weight.copy_(offloaded, non_blocking=True)  # first
    if fixed:
        main.wait_stream(copy)
    return weight * 2  # second


@case("use-after-free")
def missing_wait_before_upload(fixed):
    """ROCm/pytorch#3194: the new tensor's block still has its last owner's work queued."""
    main, copy = current_stream(), Stream()
    offloaded = torch.ones(N).pin_memory()
    activation = ones()
    activation.relu_()  # first
    del activation
    weight = torch.empty(N, device="cuda")
    if fixed:
        copy.wait_stream(main)
    with stream(copy):
        weight.copy_(offloaded, non_blocking=True)  # second
    main.wait_stream(copy)
    return weight


@case("race")
def one_way_wait_with_a_double_buffer(fixed):
    """deepspeedai/DeepSpeed#5606"""
    main, comm = current_stream(), Stream()
    buckets = ones(2, N)
    for step in range(6):
        buckets[step % 2].fill_(step)  # second
        if fixed:
            main.wait_stream(comm)
        comm.wait_stream(main)
        with stream(comm):
            buckets[step % 2].div_(2)  # first
    main.wait_stream(comm)
    return buckets


@case("race")
def hook_waits_for_the_default_stream(fixed):
    """deepspeedai/DeepSpeed#7898"""
    main, side, comm = current_stream(), Stream(), Stream()
    bucket = ones()

    def reduce(weight):
        comm.wait_stream(current_stream() if fixed else main)
        with stream(comm):
            bucket.copy_(weight.grad)  # second

    side.wait_stream(main)
    with stream(side):
        weight = ones().requires_grad_()
        weight.register_post_accumulate_grad_hook(reduce)
        (weight * 3).sum().backward()  # first
    main.wait_stream(comm)
    return bucket, weight


@case("race")
def end_of_backward_on_the_default_stream(fixed):
    """pytorch/pytorch#37790"""
    main, side, comm = current_stream(), Stream(), Stream()
    with stream(side):
        grad = ones()
        bucket = grad.clone()
        comm.wait_stream(side)
        with stream(comm):
            bucket.div_(2)
        with stream(side if fixed else main):
            current_stream().wait_stream(comm)
            grad.copy_(bucket)  # first
        return grad.norm(), grad, bucket  # second


@case("race")
def event_recorded_before_the_launch(fixed):
    """pytorch/pytorch#8219"""
    main, comm, done = current_stream(), Stream(), Event()
    inbox = ones()
    comm.wait_stream(main)
    group = [lambda: inbox.fill_(2)]  # first
    if not fixed:
        done.record(comm)
    with stream(comm):
        for launch in group:
            launch()
    if fixed:
        done.record(comm)
    main.wait_event(done)
    return inbox.sum(), inbox  # second


@case("race")
def download_read_too_early(fixed):
    """Lightning-AI/pytorch-lightning#11287"""
    predictions = ones().to("cpu", non_blocking=not fixed)  # first
    return predictions.tolist()  # second


@case("use-after-free")
def missing_record_stream(fixed):
    """NVIDIA/TensorRT-LLM#15265"""
    main, side = current_stream(), Stream()
    with stream(side):
        shared = ones()
    main.wait_event(side.record_event())
    out = shared * 2  # first
    if fixed:
        shared.record_stream(main)
    del shared
    with stream(side):
        return out, torch.zeros(N, device="cuda")  # second


# Further programs of the same kinds, as people write them.


@case("use-after-free")
def prefetcher_without_record_stream(fixed):
    main, copy = current_stream(), Stream()
    model = nn.Linear(64, 8).cuda()
    loader = [torch.randn(16, 64).pin_memory() for _ in range(5)]

    def preload(batch):
        with stream(copy):
            return batch.cuda(non_blocking=True)  # second

    upcoming = preload(loader[0])
    for following in loader[1:]:
        main.wait_stream(copy)
        batch = upcoming
        if fixed:
            batch.record_stream(main)
        upcoming = preload(following)
        model(batch).sum().backward()  # first


@case("use-after-free")
def record_stream_names_the_wrong_stream(fixed):
    main, side = current_stream(), Stream()
    x = ones()
    side.wait_stream(main)
    with stream(side):
        y = x + 1  # first
    x.record_stream(side if fixed else main)
    del x
    return y, torch.zeros(N, device="cuda")  # second


@case("use-after-free")
def temporary_outlived_by_its_reader(fixed):
    """The later allocation is larger, so this run is not corrupted."""
    main, side = current_stream(), Stream()
    x = ones(64, 64)
    packed = x.t().contiguous()
    side.wait_stream(main)
    with stream(side):
        y = packed.sum()  # first
    if fixed:
        main.wait_stream(side)
    del packed
    return y, torch.zeros(1024, 1024, device="cuda")  # second


@case("use-after-free")
def storage_resized_under_a_reader(fixed):
    main, gather = current_stream(), Stream()
    with stream(gather):
        weight = ones()
    main.wait_stream(gather)
    out = weight * 2  # first
    if fixed:
        gather.wait_stream(main)
    weight.untyped_storage().resize_(0)
    with stream(gather):
        weight.untyped_storage().resize_(4 * N)
        weight.fill_(5)  # second
    return out, weight


@case("use-after-free")
def weights_stashed_and_released_at_once(fixed):
    """meta-pytorch/torchrec#4218"""
    main, download = current_stream(), Stream()
    weights, stash = ones(), torch.empty(N, pin_memory=True)
    download.wait_stream(main)
    with stream(download):
        stash.copy_(weights, non_blocking=True)  # first
    if fixed:
        weights.record_stream(download)
    weights.untyped_storage().resize_(0)
    return stash, torch.zeros(N, device="cuda")  # second


@case("use-after-free")
def parameter_swapped_for_its_offloaded_copy(fixed):
    main, download = current_stream(), Stream()
    weight = nn.Parameter(ones())
    download.wait_stream(main)
    with stream(download):
        offloaded = weight.data.to("cpu", non_blocking=True)  # first
    if fixed:
        main.wait_stream(download)
    weight.data = offloaded
    return weight, torch.zeros(N, device="cuda")  # second


@case("race")
def staging_buffer_refilled_too_early(fixed):
    staging, copied, batches = torch.empty(N, pin_memory=True), Event(), []
    for step in range(4):
        if fixed:
            copied.synchronize()
        staging.fill_(step)  # second
        batches.append(staging.to("cuda", non_blocking=True))  # first
        copied.record()
    return batches


@case("race")
def download_handed_to_numpy(fixed):
    logits = ones().to("cpu", non_blocking=True)  # first
    if fixed:
        current_stream().synchronize()
    return np.asarray(logits).argmax()  # second


@case("race")
def download_after_a_wait_between_streams(fixed):
    main, copy = current_stream(), Stream()
    loss, logged = ones(1), torch.empty(1, pin_memory=True)
    copy.wait_stream(main)
    with stream(copy):
        logged.copy_(loss, non_blocking=True)  # first
    main.wait_stream(copy)
    if fixed:
        main.synchronize()
    return logged.item()  # second


@case("race")
def offload_does_not_wait_for_compute(fixed):
    main, offload = current_stream(), Stream()
    saved = torch.empty(N, pin_memory=True)
    activation = ones()
    activation.tanh_()  # first
    if fixed:
        offload.wait_stream(main)
    with stream(offload):
        saved.copy_(activation, non_blocking=True)  # second
    offload.synchronize()
    return saved


@case("race")
def optimizer_steps_during_a_checkpoint(fixed):
    main, saver = current_stream(), Stream()
    weight = nn.Parameter(ones())
    weight.grad = ones()
    optimizer = torch.optim.SGD([weight], lr=0.1, foreach=True)
    saver.wait_stream(main)
    with stream(saver):
        saved = weight.detach().to("cpu", non_blocking=True)  # first
    if fixed:
        main.wait_stream(saver)
    optimizer.step()  # second
    saver.synchronize()
    return saved


@case("race")
def wait_the_wrong_way_round(fixed):
    main, side = current_stream(), Stream()
    with stream(side):
        x = torch.arange(N, device="cuda")  # first
    main.wait_stream(side) if fixed else side.wait_stream(main)
    return x + 1, x  # second


@case("race")
def chunks_overlap_by_a_column(fixed):
    main, side = current_stream(), Stream()
    out = ones(64, 64)
    side.wait_stream(main)
    with stream(side):
        out[:, : 32 if fixed else 33].fill_(2)  # first
    out[:, 32:].fill_(3)  # second
    main.wait_stream(side)
    return out


@case("race")
def one_event_recorded_on_two_streams(fixed):
    main, experts, outputs = current_stream(), [Stream(), Stream()], []
    events = [Event(), Event()] if fixed else [Event()] * 2
    for expert, done in zip(experts, events, strict=True):
        with stream(expert):
            outputs.append(torch.full((N,), 2.0, device="cuda"))  # first
            done.record()
    for done in events:
        main.wait_event(done)
    return torch.cat(outputs), outputs  # second


@case("race")
def future_without_devices(fixed):
    """pytorch/pytorch#170812"""
    producer = Stream()
    fut = torch.futures.Future(devices=[torch.cuda.current_device()] if fixed else None)
    with stream(producer):
        fut.set_result(torch.zeros(N, device="cuda"))  # first
    return fut.wait() + 1, fut  # second


@case("race")
def future_completed_on_the_wrong_stream(fixed):
    producer = Stream()
    fut = torch.futures.Future(devices=[torch.cuda.current_device()])
    with stream(producer):
        value = torch.zeros(N, device="cuda")  # first
    with stream(producer if fixed else current_stream()):
        fut.set_result(value)
    return fut.wait() + 1, fut  # second


@case("race")
def callback_returns_no_tensor(fixed):
    fut, value = torch.futures.Future(devices=[torch.cuda.current_device()]), ones()

    def halve(done):
        halved = done.value().div_(2)  # first
        return halved if fixed else None

    child = fut.then(halve)
    fut.set_result(value)
    child.wait()
    return value + 1, value  # second
