"""A model so small that its gradients can be checked against a single process."""

import torch
import torch.distributed as dist
from torch import nn

from streamschool.internals.sleep import busy

LAYERS, WIDTH, ROWS = 4, 16, 4


class Toy(nn.Module):
    """Linear layers with the same weights on every rank. Calling it on `batch()` gives a loss.

    With `slow_ms`, each layer's backward keeps the GPU busy for that long, as a large layer's would.
    """

    def __init__(self, device: torch.device | str, slow_ms: float = 0, loss_scale: float = 1) -> None:
        super().__init__()
        self.device, self.slow_ms, self.loss_scale = device, slow_ms, loss_scale
        weights = _random(0, LAYERS, WIDTH, WIDTH) / WIDTH**0.5
        self.weights = nn.ParameterList(weight.clone().to(device) for weight in weights)

    def batch(self, rank: int | None = None) -> torch.Tensor:
        """This rank's own inputs, or those of `rank`."""
        return _random(1 + (dist.get_rank() if rank is None else rank), ROWS, WIDTH).to(self.device)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        for weight in self.weights:
            x = x @ weight
            if self.slow_ms:
                x.register_hook(lambda _: busy(self.slow_ms))
        return x.square().mean() * self.loss_scale

    def gradients(self) -> torch.Tensor:
        """All of them, in one flat tensor."""
        return torch.cat([weight.grad.flatten() for weight in self.weights])


def _random(seed: int, *shape: int) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def is_average(gradients: torch.Tensor, world_size: int, scale: float = 1, tolerance: float = 1e-5) -> bool:
    """Whether these are `scale` times the gradients that one process gets from all ranks' batches at once."""
    model = Toy("cpu", loss_scale=scale)
    model(torch.cat([model.batch(rank) for rank in range(world_size)])).backward()
    expected = model.gradients()
    return bool((gradients.cpu() - expected).abs().max() <= tolerance * expected.abs().max())
