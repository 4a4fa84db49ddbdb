"""Props for lesson 10: data and a model whose costs are known, and a place for profiles."""

import os
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import Dataset, get_worker_info

from streamschool.internals.sleep import busy
from streamschool.virtual.machine.machine import current_machine, is_active

BATCH, SIDE, TENSORS = 64, 512, 256
LOAD_MS, FORWARD_MS, BACKWARD_MS = 5, 3, 6

# Silence the profiler's notices, in ranks too, which import this module for its props.
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
warnings.filterwarnings("ignore", ".*Profiler clears events")


class Images(Dataset):
    """A batch of grey images and their labels for each of `widths`. A label of -1 stands for none."""

    def __init__(self, widths: Sequence[int]) -> None:
        self.widths = widths

    def __len__(self) -> int:
        return len(self.widths)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        is_simulated = is_active() and not get_worker_info()
        (current_machine().spend if is_simulated else time.sleep)(LOAD_MS / 1000)  # reading and decoding
        shades = (torch.arange(BATCH) * 8 + index) % 256
        images = shades.to(torch.uint8).view(-1, 1, 1).expand(-1, SIDE, self.widths[index]).contiguous()
        return images, torch.where((torch.arange(BATCH) + index) % 4 == 0, -1.0, shades / 256)


class Model(nn.Module):
    """A linear model with many small parameters, whose passes keep the GPU as busy as a large one's would.

    `weights` and their gradients are views of one parameter, so that autograd costs the host little.
    On ranks, backward ends with an all-reduce that averages the gradients.
    """

    def __init__(self) -> None:
        super().__init__()
        self.flat = nn.Parameter(torch.zeros(SIDE, device="cuda"))
        self.flat.grad = gradients = torch.zeros_like(self.flat)
        self.weights = list(self.flat.detach().chunk(TENSORS))
        for weight, gradient in zip(self.weights, gradients.chunk(TENSORS), strict=True):
            weight.grad = gradient

    def zero_grad(self, set_to_none: bool = False) -> None:
        super().zero_grad(set_to_none=False)

    def forward(self, images: Tensor) -> Tensor:
        size, weights = images.shape[-1] / SIDE, self.flat.view(-1)

        def backward(gradient: Tensor) -> Tensor:
            busy(BACKWARD_MS * size)
            if dist.is_initialized():
                dist.all_reduce(gradient := gradient.clone(), dist.ReduceOp.AVG)
            return gradient

        weights.register_hook(backward)
        busy(FORWARD_MS * size)
        return images[:, : len(weights), 0] / (256 * len(weights) ** 0.5) @ weights


class Profiles:
    """A temporary folder for each run's profiles."""

    def __init__(self) -> None:
        self._root = TemporaryDirectory(prefix="profiles-")

    def folder(self, name: str) -> Path:
        (path := Path(self._root.name, name)).mkdir(exist_ok=True)
        return path
