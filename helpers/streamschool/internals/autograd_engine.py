"""Watch the autograd engine from Python."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd.graph import Node

current_node: Callable[[], Node | None] = torch._C._current_autograd_node
next_sequence_number: Callable[[], int] = torch._C._autograd._get_sequence_nr


def sequence_number(node: Node) -> int:
    """Counts the nodes that the forward pass has made, in one thread."""
    return node._sequence_nr()


def is_leaf(node: Node) -> bool:
    return isinstance(node, torch._C._functions.AccumulateGrad)  # type: ignore[attr-defined]


def engine_patches(
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]],
) -> Iterator[tuple[Any, str, Any]]:
    """Wrap the call that `backward` and `grad` end in. It takes the outputs, then their gradients."""
    yield torch.autograd, "_engine_run_backward", wrap(torch.autograd._engine_run_backward)
