"""CPU time of the caching allocator and of the snapshot reader, as the pile of pending blocks grows.

    python benchmarks/pending_memory.py

`pickle.load` is the floor for any reader of a snapshot.
"""

import pickle
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import torch

from streamschool import virtual_gpus
from streamschool.draw.pending import snapshot_report
from streamschool.trace.snapshot import read_snapshot


def cpu_seconds(function: Callable[..., object], *args: object) -> float:
    start = time.process_time()
    function(*args)
    return time.process_time() - start


def pile_up(blocks: int) -> None:
    consumer = torch.cuda.Stream()
    with torch.cuda.stream(consumer):
        torch.cuda._sleep(10**12)
    for index in range(blocks):
        torch.empty(1 + index * 37 % 1000, device="cuda").record_stream(consumer)
    consumer.synchronize()
    torch.empty(1, device="cuda")


def measure(blocks: int, path: Path) -> None:
    with virtual_gpus():
        torch.cuda.memory._record_memory_history()
        per_block = cpu_seconds(pile_up, blocks) / blocks
        torch.cuda.memory._dump_snapshot(path)
    floor, read = cpu_seconds(pickle.loads, path.read_bytes()), cpu_seconds(read_snapshot, path)
    plot = cpu_seconds(snapshot_report, read_snapshot(path))
    print(f"{blocks:8,} {per_block * 1e6:14.0f} {floor:15.3f} {read:17.3f} {plot:8.3f}")


if __name__ == "__main__":
    print("  blocks  us per block  pickle.load, s  read_snapshot, s  plot, s")
    with tempfile.TemporaryDirectory() as folder:
        for count in (1_000, 10_000, 100_000):
            measure(count, Path(folder, "snapshot.pickle"))
