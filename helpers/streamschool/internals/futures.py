"""What lies under `torch.futures.Future`, and under the autograd engine's end-of-backward callbacks."""

from collections.abc import Callable
from typing import Any

import torch
import torch._jit_internal

NativeFuture: Any = torch._C.Future


def tensors_in(value: object) -> list[torch.Tensor]:
    """Found as a future finds them: by pickling `value`."""
    return torch._jit_internal._extract_tensors(value)


def on_each_read(future: Any, callback: Callable[[Any], object]) -> None:
    """Call it with the value whenever `wait` or `value` is about to return."""
    future._set_unwrap_func(callback)


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def at_end_of_backward(callback: Callable[[], None]) -> None:
    """Call it when the running backward pass has run all of its nodes, or now if no node is running."""
    if torch._C._current_autograd_node() is None:
        callback()
    else:
        torch.autograd.Variable._execution_engine.queue_callback(callback)
