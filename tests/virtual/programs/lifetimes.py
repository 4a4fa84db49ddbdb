"""Device memory, pinned memory, and copies."""

import torch
from torch.cuda import Stream, current_stream
from virtual.programs import first, gives, ready, stall


def slow_reader(repair):
    x, side = ready(1.0), Stream()
    with torch.cuda.stream(side):
        stall()
        y = x.clone()
    repair(x, side)
    address = x.data_ptr()
    del x
    z = torch.full((4,), 9.0, device="cuda")
    return first(y), z.data_ptr() == address


@gives((9.0, True))
def a_block_reused_too_early_is_corrupted():
    return slow_reader(lambda x, side: None)


@gives((1.0, False))
def record_stream_holds_the_block():
    return slow_reader(lambda x, side: x.record_stream(side))


@gives((1.0, False))
def record_stream_on_a_view_holds_the_block():
    return slow_reader(lambda x, side: x[2:].record_stream(side))


@gives((1.0, True))
def waiting_before_the_free_makes_reuse_safe():
    return slow_reader(lambda x, side: current_stream().wait_stream(side))


@gives(False)
def a_block_stays_with_its_stream():
    address = ready().data_ptr()
    with torch.cuda.stream(Stream()):
        return torch.empty(4, device="cuda").data_ptr() == address


@gives([512, 512, 0])
def a_view_keeps_its_block():
    base = torch.cuda.memory_allocated()
    x = ready()
    counts = [torch.cuda.memory_allocated()]
    view = x[1:]
    del x
    counts.append(torch.cuda.memory_allocated())
    del view
    return [count - base for count in (*counts, torch.cuda.memory_allocated())]


@gives([512, 512, 0])
def a_pending_block_is_noticed_at_the_next_allocation():
    def pending():
        stats = torch.cuda.memory_stats()
        return stats["active_bytes.all.current"] - stats["allocated_bytes.all.current"]

    x = ready()
    x.record_stream(Stream())
    del x
    counts = [pending()]
    torch.cuda.synchronize()
    counts.append(pending())
    ready()
    return [*counts, pending()]


@gives((0, -1024, 1024, 5.0))
def a_storage_can_be_freed_and_regrown():
    x = ready(size=256)
    view, storage, base = x[128:], x.untyped_storage(), torch.cuda.memory_allocated()
    storage.resize_(0)
    emptied = storage.nbytes(), torch.cuda.memory_allocated() - base
    storage.resize_(1024)
    x.fill_(5)
    return *emptied, storage.size(), first(view)


@gives([1.0, 1.0, 1.0, 1.0, 2.0])
def a_tensor_keeps_its_values_when_it_grows():
    x = ready(1.0).resize_(1000)
    x[4:] = 2
    return x[:5].tolist()


@gives(torch.OutOfMemoryError)
def too_much_is_out_of_memory():
    torch.empty(1 << 42, dtype=torch.uint8, device="cuda")


@gives((0.0, 1.0))
def a_download_is_stale_until_the_host_waits():
    x, host = ready(1.0), torch.zeros(4, pin_memory=True)
    stall()
    host.copy_(x, non_blocking=True)
    return host[0].item(), first(host)


@gives(0.0)
def a_stream_wait_does_not_help_the_host():
    x, host, side = ready(1.0), torch.zeros(4).pin_memory(), Stream()
    with torch.cuda.stream(side):
        stall()
        host.copy_(x, non_blocking=True)
    current_stream().wait_stream(side)
    return float(host.numpy()[0])


def overwrite_after_upload(host):
    stall()
    x = host.cuda(non_blocking=True)
    host.fill_(2)
    return first(x)


@gives(2.0)
def an_upload_reads_pinned_memory_late():
    return overwrite_after_upload(torch.ones(4).pin_memory())


@gives(1.0)
def an_upload_reads_pageable_memory_at_once():
    return overwrite_after_upload(torch.ones(4))


@gives(1.0)
def a_strided_upload_goes_through_pageable_memory():
    return overwrite_after_upload(torch.ones(8).pin_memory()[::2])


@gives(2.0)
def a_transposed_upload_is_direct():
    return overwrite_after_upload(torch.ones(2, 3).pin_memory().t())


@gives(1.0)
def a_dropped_pinned_buffer_is_not_reused_early():
    stall()
    x = torch.ones(4).pin_memory().cuda(non_blocking=True)
    torch.full((4,), 2.0, pin_memory=True)
    return first(x)


@gives([True, False, True, False, False])
def which_tensors_are_pinned():
    x, host = ready(), torch.ones(4, pin_memory=True)
    return [t.is_pinned() for t in (x.to("cpu", non_blocking=True), x.cpu(), host[1:], host + 1, x)]


@gives(RuntimeError)
def a_gpu_tensor_cannot_be_pinned():
    ready().pin_memory()


@gives(NotImplementedError)
def a_cpu_tensor_cannot_record_a_stream():
    torch.ones(4).record_stream(Stream())


@gives([0.0, 4.0, 8.0, 12.0])
def a_prefetcher_delivers_every_batch():
    copy, sums = Stream(), []
    for step in range(4):
        with torch.cuda.stream(copy):
            batch = torch.full((4,), float(step)).pin_memory().cuda(non_blocking=True)
        current_stream().wait_stream(copy)
        batch.record_stream(current_stream())
        torch.cuda._sleep(10_000_000)
        sums.append(batch.sum())
    return torch.stack(sums).tolist()
