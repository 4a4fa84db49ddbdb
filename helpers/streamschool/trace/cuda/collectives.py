"""Note a collective, and tie its `Work` handle to it."""

import sys
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch.distributed import Work

from streamschool.internals import tracing
from streamschool.internals.operators import OpOverload, schema_of
from streamschool.trace.cuda.signals import Call
from streamschool.trace.model import Op
from streamschool.trace.operators import describe
from streamschool.trace.source import user_source

if TYPE_CHECKING:
    from streamschool.trace.cuda.observer import Observer


def run_collective(observer: "Observer", func: OpOverload, args: Any, kwargs: Mapping[str, Any]) -> Any:
    operator, thread = describe(func), observer.thread()
    named = dict(zip((argument.name for argument in schema_of(func).arguments), args, strict=False), **kwargs)
    touched = operator.touched(args, kwargs)
    tensor = touched[0][0] if touched else named.get("tensor")  # a barrier's only says which device
    if tensor is None or "process_group" not in named:
        return func(*args, **kwargs)

    backend = tracing.backend_name(named["process_group"], tensor.device)
    on_stream, on_host, blocks, _ = observer.accesses(touched, "collective")
    op = Op(
        lane=observer.current_stream(tensor.get_device()) if tensor.is_cuda else thread.host,
        host=thread.host,
        source=user_source(),
        issued=time.time() - observer.origin,
        name=operator.name,
        kind="collective",
        accesses=(*on_stream, *on_host),
    )
    call = Call(op, blocks, python_waits=_python_will_wait())
    if backend not in ("nccl", "gloo"):
        observer.log.unseen(f"where the collectives of the {backend} backend run")
    elif on_stream and backend == "gloo":
        call.runs_on = "staging"
    elif on_host and named.get("async_op", True):
        if call.python_waits:
            call.runs_on = "worker"
        else:
            observer.log.unseen("waits made in C++ for collectives on CPU tensors, as in DDP on the CPU")

    observer.notes.append(call)  # now, because a worker thread may get to it before it returns
    outer, thread.inside, thread.via = thread.via, call.inside, backend
    try:
        result = func(*args, **kwargs)
    except BaseException:
        op.accesses, call.runs_on = (), "stream"
        raise
    finally:
        thread.inside, thread.via, call.returned = None, outer, time.time() - observer.origin
    boxed = result[-1] if isinstance(result, tuple) else result
    if boxed is not None and (work := Work.unbox(boxed)) is not None:
        thread.newest_work, observer.tokens[work] = work, (call,)
    return result


def _python_will_wait() -> bool:
    """Whether the handle goes to Python code, whose wait can be seen."""
    caller = str(sys._getframe(3).f_globals.get("__name__"))  # of the dispatch mode
    is_python = caller == "torch.distributed.distributed_c10d" or not caller.startswith(
        ("torch.", __package__)
    )
    return is_python and not tracing.in_backward()
