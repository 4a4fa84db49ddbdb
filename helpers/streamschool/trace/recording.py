"""Record a run on whichever GPUs there are."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from streamschool.trace.log import Log
from streamschool.trace.model import Trace

OWN_VIRTUAL_GPUS = 2


@contextmanager
def recording(*, times: bool = True) -> Iterator[Trace]:
    """Record the block. The trace is complete once the block has ended, by an exception too.

    It uses the enclosing virtual GPUs, else real CUDA, else virtual GPUs of its own; `trace.hardware` says
    which. `times=False` leaves out the device times on real CUDA, which is much faster.
    """
    import torch

    from streamschool import virtual  # which imports this package

    with ExitStack() as stack:
        if not virtual.is_active() and torch.cuda.is_available():
            from streamschool.trace.cuda import recording_cuda

            log = Log(simulated=False, hardware=torch.cuda.get_device_name())
            stack.enter_context(recording_cuda(log, times=times))
        else:
            if not virtual.is_active():
                stack.enter_context(virtual.virtual_gpus(OWN_VIRTUAL_GPUS))
            log = Log(simulated=True, hardware="virtual GPUs")
            stack.enter_context(virtual.recording(log))
        yield log.trace


def record(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Trace:
    """Run `fn(*args, **kwargs)` and return what it did. `trace.result` is its value."""
    if not callable(fn):
        raise TypeError(
            f"record takes a function, not {type(fn).__name__}: write record(fn, x), not record(fn(x))"
        )
    with recording() as trace:
        trace.result = fn(*args, **kwargs)
    return trace
