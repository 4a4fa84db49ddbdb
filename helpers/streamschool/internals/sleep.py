"""A kernel of known length."""

import torch

_kilohertz: dict[str, int] = {}  # by model of GPU; reading `clock_rate` asks the driver, which can block


def busy(milliseconds: float) -> None:
    """Enqueue a kernel that keeps the current stream busy for about this long. The host does not wait."""
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    if gpu.name not in _kilohertz:
        _kilohertz[gpu.name] = gpu.clock_rate
    torch.cuda._sleep(int(milliseconds * _kilohertz[gpu.name]))
