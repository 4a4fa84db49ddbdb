"""How long after a fault `Ranks.run` gives control back.

    python benchmarks/rank_faults.py [--device cuda] [--repeats 5]

Rank 0 waits in an all-reduce throughout. Rank 1 notes the time, and then fails.
"""

import argparse
import contextlib
import ctypes
import io
import os
import signal
import statistics
import time
from collections.abc import Callable

import torch
import torch.distributed as dist

from streamschool import RankError, Ranks
from streamschool.ranks import publish, rank_device

TIMEOUT = 1.0


def sit_in_native_code() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        ctypes.PyDLL(None).sleep(100)  # keeps the GIL


def interrupt(kernel: int) -> None:
    os.kill(kernel, signal.SIGINT)
    sit_in_native_code()


def fail(rank: int, world_size: int, fault: Callable[[], object]) -> None:
    x = torch.ones(4, device=rank_device())
    if rank == 1:
        publish(time.monotonic() + 0.2)
        time.sleep(0.2)
        fault()
    dist.all_reduce(x)


def delay(ranks: Ranks, fault: Callable[[], object], from_deadline: bool) -> float:
    with ranks, contextlib.redirect_stderr(io.StringIO()):
        moments = [time.monotonic() + TIMEOUT]
        with contextlib.suppress(RankError, KeyboardInterrupt):
            ranks.run(fail, fault, on_publish=lambda _, moment: moments.append(moment))
        return time.monotonic() - moments[0 if from_deadline else -1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    kernel = os.getpid()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    faults: dict[str, Callable[[], object]] = {
        "raises": lambda: 1 / 0,
        "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
        "timeout, in native code": sit_in_native_code,
        "interrupt, in native code": lambda: interrupt(kernel),
    }
    ranks = Ranks(2, options.device, timeout=TIMEOUT)
    print(f"| {ranks.backend} on {ranks.hardware} | median ms | worst ms |\n|---|---|---|")
    for name, fault in faults.items():
        ms = [1e3 * delay(ranks, fault, name.startswith("timeout")) for _ in range(options.repeats)]
        print(f"| {name} | {statistics.median(ms):.0f} | {max(ms):.0f} |", flush=True)


if __name__ == "__main__":
    main()
