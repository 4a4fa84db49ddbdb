"""A kernel of known length."""

import torch


def busy(milliseconds: float) -> None:
    """Enqueue a kernel that keeps the current stream busy for about this long. The host does not wait."""
    kilohertz = torch.cuda.get_device_properties(torch.cuda.current_device()).clock_rate
    torch.cuda._sleep(int(milliseconds * kilohertz))
