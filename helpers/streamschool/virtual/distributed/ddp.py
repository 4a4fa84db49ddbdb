"""Run DDP's real reducer, which is C++, on virtual GPUs.

C++ knows neither our works nor our futures' events. So we do its waiting, at the point where it would wait,
and then complete a native future for it.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from torch.futures import Future

from streamschool.internals import process_groups
from streamschool.internals.futures import NativeFuture, at_end_of_backward
from streamschool.internals.operators import OpOverload
from streamschool.virtual.distributed import plans
from streamschool.virtual.distributed.groups import Groups
from streamschool.virtual.errors import NotModelledError
from streamschool.virtual.machine import Machine
from streamschool.virtual.patches import Patch
from streamschool.virtual.refusals import refuse


def _for_the_reducer(future: Future) -> Any:
    native = NativeFuture([])
    at_end_of_backward(lambda: native.set_result(future.wait()))
    return native


def _wrap_hook(hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(hook)
    def wrapped(state: Any, bucket: dist.GradBucket) -> Any:
        result = hook(state, bucket)
        return _for_the_reducer(result) if isinstance(result, Future) else result

    return wrapped


def _run_operator(groups: Groups, operator: OpOverload, args: Sequence[Any]) -> Any:
    call = process_groups.reducer_call(operator, args)
    if call is None:
        raise NotModelledError(
            f"collectives called as operators ({operator}): use torch.distributed's functions"
        )
    collective, group, arguments = call
    work = groups.run(group, getattr(plans, collective)(group, *arguments), asynchronous=True)
    return args[0], process_groups.boxed_work(_for_the_reducer(work.get_future()))


def ddp_patches(machine: Machine, groups: Groups) -> list[Patch]:
    return [
        (machine, "on_collective", functools.partial(_run_operator, groups)),
        *process_groups.hook_patches(_wrap_hook, refuse("DDP's hooks in C++: use those of ddp_comm_hooks")),
    ]
