"""Streams and events."""

import threading
import time

import torch
from torch.cuda import Event, Stream, current_stream
from virtual.programs import first, gives, ready, stall


def late_write(x, value=1.0):
    side = Stream()
    with torch.cuda.stream(side):
        stall()
        x.fill_(value)
    return side


@gives(1.0)
def one_stream_keeps_its_order():
    x = ready()
    stall()
    x.add_(1)
    return first(x.clone())


@gives(0.0)
def read_without_a_wait_is_stale():
    x = ready()
    late_write(x)
    return first(x.clone())


@gives(1.0)
def wait_stream_repairs_it():
    x = ready()
    current_stream().wait_stream(late_write(x))
    return first(x.clone())


@gives(1.0)
def an_event_repairs_it():
    x = ready()
    late_write(x).record_event().wait()
    return first(x.clone())


@gives(0.0)
def a_neutral_stream_ignores_a_cuda_event():
    x = ready()
    torch.accelerator.current_stream().wait_event(late_write(x).record_event())
    return first(x.clone())


@gives(1.0)
def but_the_event_can_make_it_wait():
    x = ready()
    late_write(x).record_event().wait(torch.accelerator.current_stream())
    return first(x.clone())


@gives(1.0)
def a_neutral_stream_waits_for_a_cuda_stream():
    x = ready()
    torch.accelerator.current_stream().wait_stream(late_write(x))
    return first(x.clone())


@gives(1.0)
def a_cuda_stream_waits_for_a_neutral_event():
    x = ready()
    current_stream().wait_event(late_write(x).record_event(torch.Event()))
    return first(x.clone())


@gives(RuntimeError)
def a_neutral_stream_records_no_cuda_event():
    torch.Stream().record_event(Event())


@gives(1.0)
def stream_synchronize_repairs_it():
    x = ready()
    late_write(x).synchronize()
    return first(x.clone())


@gives(0.0)
def a_wait_in_the_wrong_direction_does_not():
    x = ready()
    late_write(x).wait_stream(current_stream())
    return first(x.clone())


@gives(0.0)
def item_waits_only_for_the_current_stream():
    x = ready()
    late_write(x)
    return x[0].item()


@gives(0.0)
def side_streams_do_not_wait_for_the_default_stream():
    x = ready()
    stall()
    x.fill_(1)
    with torch.cuda.stream(Stream()):
        return first(x.clone())


@gives(0.0)
def a_wait_covers_only_earlier_work():
    x, side = ready(), Stream()
    current_stream().wait_stream(side)
    with torch.cuda.stream(side):
        stall()
        x.fill_(1)
    return first(x.clone())


@gives(1.0)
def waits_are_transitive():
    x, middle = ready(), Stream()
    middle.wait_stream(late_write(x))
    current_stream().wait_stream(middle)
    return first(x.clone())


@gives(7.0)
def a_write_overtakes_a_slow_reader():
    x = ready()
    with torch.cuda.stream(Stream()):
        stall()
        y = x.clone()
    x.fill_(7)
    return first(y)


@gives(1.0)
def the_slower_of_two_writes_wins():
    x = ready()
    late_write(x)
    x.fill_(2)
    return first(x)


@gives((0.0, True, "None"))
def an_unrecorded_event_orders_nothing():
    x, event = ready(), Event()
    late_write(x)
    event.wait()
    event.synchronize()
    return first(x.clone()), event.query(), str(event.device)


@gives(1.0)
def a_wait_keeps_the_record_that_it_saw():
    x, event = ready(), Event()
    event.record(late_write(x))
    event.wait()
    event.record(Stream())
    return first(x.clone())


@gives(0.0)
def recording_again_replaces_the_record():
    x, event = ready(), Event()
    event.record(late_write(x))
    event.record(Stream())
    event.wait()
    return first(x.clone())


@gives([False, False, True, True, True])
def queries_before_and_after():
    side = late_write(ready())
    event = side.record_event()
    answers = [side.query(), event.query(), current_stream().query()]
    event.synchronize()
    return [*answers, event.query(), side.query()]


@gives(1.0)
def polling_an_event_ends_and_orders():
    x = ready()
    event = late_write(x).record_event()
    while not event.query():
        pass
    return first(x.clone())


@gives(1.0)
def polling_a_stream_with_sleeps_ends():
    x = ready()
    side = late_write(x)
    while not side.query():
        time.sleep(0.02)
    return first(x.clone())


@gives(True)
def events_time_the_device():
    start, middle, end = (Event(enable_timing=True) for _ in range(3))
    start.record()
    stall()
    middle.record()
    end.record()
    end.synchronize()
    return start.elapsed_time(middle) > middle.elapsed_time(end) >= 0


@gives(ValueError)
def timing_needs_enable_timing():
    start, end = current_stream().record_event(), current_stream().record_event()
    end.synchronize()
    start.elapsed_time(end)


@gives(ValueError)
def timing_needs_recorded_events():
    Event(enable_timing=True).elapsed_time(Event(enable_timing=True))


@gives(RuntimeError)
def timing_needs_finished_events():
    start, end = Event(enable_timing=True), Event(enable_timing=True)
    start.record()
    stall()
    end.record()
    start.elapsed_time(end)


@gives((32, True))
def the_pool_has_32_streams():
    streams = [Stream() for _ in range(33)]
    return len(set(streams)), streams[0] == streams[32]


@gives(([0, 0, -1, -3], (0, -3)))
def priorities_are_clamped():
    return [Stream(priority=priority).priority for priority in (5, 0, -1, -100)], Stream.priority_range()


@gives([True, True, True, True])
def stream_contexts_nest_and_unwind():
    outer, inner, seen = Stream(), Stream(), []
    try:
        with torch.cuda.stream(outer):
            with inner:
                seen.append(current_stream() == inner)
            with torch.cuda.stream(None):
                seen.append(current_stream() == outer)
            raise KeyError
    except KeyError:
        return [*seen, current_stream() == torch.cuda.default_stream(), current_stream().cuda_stream == 0]


@gives([True] * 4)
def streams_and_events_have_their_types():
    pairs = (Stream(), Stream), (Stream(), torch.Stream), (Event(), Event), (torch.Event(), torch.Event)
    return [isinstance(*pair) for pair in pairs]


@gives((0.0, 1.0, "cuda"))
def the_accelerator_api_is_the_same_machine():
    x, side, event = ready(), torch.Stream(), torch.Event()
    with side:
        stall()
        x.fill_(1)
        event.record()
    early = x.clone()
    torch.accelerator.current_stream().wait_event(event)
    late = x.clone()
    torch.accelerator.synchronize()
    return first(early), first(late), torch.accelerator.current_accelerator().type


@gives((True, 1.0))
def a_new_thread_starts_on_the_default_stream():
    x, seen = ready(), []

    def work():
        seen.append(current_stream() == torch.cuda.default_stream())
        x.add_(torch.ones(4, device="cuda"))

    with torch.cuda.stream(Stream()):
        thread = threading.Thread(target=work)
        thread.start()
        thread.join()
    return seen[0], first(x)


@gives(RuntimeError)
def sync_debug_mode_catches_item():
    x = ready()
    torch.cuda.set_sync_debug_mode("error")
    try:
        x[0].item()
    finally:
        torch.cuda.set_sync_debug_mode("default")


def blocks_the_host(action):
    x = ready(1.0)
    stall()
    event = current_stream().record_event()
    action(x)
    return event.query()


BLOCKING = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "cpu": lambda x: x.cpu(),
    "tolist": lambda x: x.tolist(),
    "print": str,
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "unique": lambda x: x.unique(),
    "equal": lambda x: torch.equal(x, x + 0),
    "tensor": lambda x: torch.tensor([1.0], device="cuda"),
    "upload": lambda x: torch.ones(4).cuda(),
    "large pageable upload": lambda x: torch.empty(1 << 20).cuda(non_blocking=True),
    "pinned upload": lambda x: torch.ones(4, pin_memory=True).cuda(),
    "pageable download": lambda x: torch.empty(4).copy_(x, non_blocking=True),
    "list index": lambda x: x[[0, 1]],
    "set one element": lambda x: x.__setitem__(0, 2.0),
    "put by mask": lambda x: x.__setitem__(x > 0, x + 1),
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "inverse": lambda x: torch.linalg.inv(x.diag()),
}
NOT_BLOCKING = {
    "arithmetic": lambda x: (x + 1).sum(),
    "matmul": lambda x: x.view(2, 2) @ x.view(2, 2),
    "shape": lambda x: (x.shape, len(x), x.device),
    "factory": lambda x: torch.randn(4, device="cuda"),
    "cpu scalar": lambda x: x * torch.tensor(2.0),
    "fill a slice": lambda x: x.__setitem__(slice(2), 2.0),
    "fill by mask": lambda x: x.__setitem__(x > 0, 2.0),
    "device index": lambda x: x[x.long()],
    "small pageable upload": lambda x: torch.ones(4).cuda(non_blocking=True),
    "download": lambda x: x.to("cpu", non_blocking=True),
    "one_hot": lambda x: torch.nn.functional.one_hot(x.long(), 3),
    "sized repeat_interleave": lambda x: x.repeat_interleave(x.long(), output_size=4),
    "cross_entropy": lambda x: torch.nn.functional.cross_entropy(x.diag(), x.long()),
    "multinomial": lambda x: torch.multinomial(x, 1),
    "backward": lambda x: (x.requires_grad_() * 2).sum().backward(),
}


@gives([])
def these_calls_block_the_host():
    return [name for name, action in BLOCKING.items() if not blocks_the_host(action)]


@gives([])
def these_calls_do_not_block_the_host():
    return [name for name, action in NOT_BLOCKING.items() if blocks_the_host(action)]
