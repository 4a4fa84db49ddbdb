"""How long things take on a virtual GPU, in seconds. docs/virtual-gpus.md gives each figure's source."""

import math
from dataclasses import dataclass

CALL = 5e-6  # the host's time for a launch, a query or any other call of CUDA
CYCLES_PER_SECOND = 2e9
STAGING_BYTES = 4 << 20  # a pageable upload of this size blocks the host, as it does on an H100
QUEUE_DEPTH = 1024  # a launch blocks the host while its stream holds this many tasks
QUEUED_HOST_BYTES = 128 << 20  # or while earlier copies keep this much host memory alive
POLL_GROWTH = 1.01  # each failed poll takes this much longer than the last, so that long waits take few polls


@dataclass(frozen=True, kw_only=True)
class Costs:
    """Times are in seconds, and rates in bytes or floating-point operations a second."""

    operator_time: float  # the host's, in torch, before each launch and after each wait for a stream
    autograd_time: float  # more of it, if autograd records the operator or runs it
    kernel_time: float  # the least that a kernel, a copy or a collective takes
    memory_rate: float
    arithmetic_rate: float
    half_arithmetic_rate: float  # of 16-bit numbers
    pinned_rate: float  # between the host and a GPU
    pageable_rate: float
    host_copy_rate: float  # the host's own, as it pins a tensor or stages a small upload
    link_rate: float  # between GPUs

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name.endswith("_rate") and not value > 0:
                raise ValueError(f"{name} must be more than 0, not {value!r}")
            if name.endswith("_time") and not 0 <= value < math.inf:
                raise ValueError(f"{name} must be 0 or more seconds, not {value!r}")

    def kernel(self, nbytes: int, flops: int = 0, is_half: bool = False) -> float:
        rate = self.half_arithmetic_rate if is_half else self.arithmetic_rate
        return self.kernel_time + max(nbytes / self.memory_rate, flops / rate)

    def host_transfer(self, nbytes: int, is_pinned: bool = True) -> float:
        return self.kernel_time + nbytes / (self.pinned_rate if is_pinned else self.pageable_rate)

    def link_transfer(self, nbytes: int) -> float:
        return self.kernel_time + nbytes / self.link_rate


# The default. Even a tiny kernel outlasts the next few calls, so small examples race as large ones do.
SLOW_GPU = Costs(
    operator_time=0,
    autograd_time=0,
    kernel_time=50e-6,
    memory_rate=200e9,
    arithmetic_rate=10e12,
    half_arithmetic_rate=10e12,
    pinned_rate=20e9,
    pageable_rate=20e9,
    host_copy_rate=math.inf,
    link_rate=20e9,
)

# A tiny kernel ends before the next is launched, so the host can be the bottleneck.
H100 = Costs(
    operator_time=6e-6,
    autograd_time=25e-6,
    kernel_time=1.6e-6,
    memory_rate=2.85e12,
    arithmetic_rate=45e12,
    half_arithmetic_rate=765e12,
    pinned_rate=46e9,
    pageable_rate=6e9,
    host_copy_rate=26e9,
    link_rate=450e9,
)
