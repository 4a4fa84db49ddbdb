"""Time `Ranks` beside other ways of running ranks from a notebook, in real kernels.

    pip install accelerate ipyparallel
    python benchmarks/ranks.py [--ranks 2 4] [--kernels 3]

The peers listen on every interface, so the script moves itself into a network namespace that has only
loopback. That needs Linux, `unshare` and `ip`.
"""

import argparse
import os
import socket
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from jupyter_client import BlockingKernelClient
from jupyter_client.manager import run_kernel

# mp.spawn cannot run a cell's function, so it gets these from a file. The others define them in a cell.
WORK = """
import os, torch, torch.distributed as dist

def small(rank, world_size):
    x = torch.ones(4)
    dist.all_reduce(x)
    assert x[0] == world_size
    return x

def large(rank, world_size):
    return torch.ones(25_000_000)

def join(rank, world_size, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=world_size)

def through_file(rank, world_size, port, fn, folder):
    if rank is None:
        rank = int(os.environ["RANK"])
    join(rank, world_size, port)
    torch.save(fn(rank, world_size), f"{folder}/{rank}")
    dist.destroy_process_group()

def load_results(world_size, folder):
    return [torch.load(f"{folder}/{rank}") for rank in range(world_size)]
"""

PRELUDE = """
import itertools, time
ports = itertools.count({port})
n, folder = {world_size}, {folder!r}
"""


@dataclass
class Launcher:
    imports: str
    call: str  # leaves the results of `{fn}` in `results`
    start: str = ""  # for launchers whose ranks stay warm
    stop: str = ""


ONE_SHOT = "{launch}; results = load_results(n, folder)"
LAUNCHERS = {
    "Ranks": Launcher(
        "from streamschool import Ranks",
        "results = ranks.run({fn})",
        start="ranks = Ranks(n, device='cpu')",
        stop="ranks.close()",
    ),
    "mp.spawn": Launcher(
        "import torch.multiprocessing as mp, work",
        ONE_SHOT.format(launch="mp.spawn(work.through_file, (n, next(ports), work.{fn}, folder), nprocs=n)"),
    ),
    "fork": Launcher(
        "import torch.multiprocessing as mp",
        ONE_SHOT.format(
            launch="mp.start_processes(through_file, (n, next(ports), {fn}, folder), n, start_method='fork')"
        ),
    ),
    "accelerate": Launcher(
        "from accelerate import notebook_launcher",
        ONE_SHOT.format(
            launch="notebook_launcher(through_file, (None, n, (port := next(ports)), {fn}, folder), n, "
            "use_port=str(port))"
        ),
    ),
    "ipyparallel": Launcher(
        "import ipyparallel as ipp",
        "results = view.apply_sync(lambda name: globals()[name](rank, n), '{fn}')",
        start="cluster = ipp.Cluster(n=n, log_level=40); view = cluster.start_and_connect_sync()[:]\n"
        "view.scatter('rank', range(n), flatten=True); view.push(dict(n=n, port=next(ports)))\n"
        "view.execute('from work import *; join(rank, n, port)', block=True)",
        stop="view.client.close(); cluster.stop_cluster_sync()",
    ),
}
FIRST, FIRST_LAST = "first collective", "the same, imported last"
WARM, WARM_CELL = "warm call", "its whole cell"
FRESH, FRESH_ENDED = "fresh ranks", "and their end"
LARGE = "100 MB each back"
PEERS = {FIRST: "mp.spawn", FIRST_LAST: "mp.spawn", WARM: "ipyparallel", WARM_CELL: "ipyparallel"}
PEERS |= {FRESH: "fork", FRESH_ENDED: "fork", LARGE: ""}  # "": the best one
MEASURES = list(PEERS)


def timed(kernel: BlockingKernelClient, code: str) -> tuple[float, float]:
    """The seconds that `code` takes in the kernel, and the same with Jupyter's round trip."""
    start = time.perf_counter()
    reply = kernel.execute_interactive(
        f"began = time.perf_counter()\n{code}\ntook = time.perf_counter() - began",
        user_expressions={"took": "took"},
        timeout=300,
        output_hook=lambda message: None,
    )["content"]
    whole = time.perf_counter() - start
    if reply["status"] != "ok":
        raise RuntimeError(f"{code}\n{reply['ename']}: {reply['evalue']}")
    return float(reply["user_expressions"]["took"]["data"]["text/plain"]), whole


def time_in_new_kernels(
    launcher: Launcher, world_size: int, folder: str, port: int
) -> dict[str, list[float]]:
    times: dict[str, list[float]] = {}
    # Ranks starts its server when it is imported, so it matters whether that is before torch or after it.
    for measure, imports in (FIRST, f"{launcher.imports}\n{WORK}"), (FIRST_LAST, WORK + launcher.imports):
        with run_kernel(cwd=folder) as kernel:
            port += 25
            kernel.execute_interactive(
                PRELUDE.format(port=port, world_size=world_size, folder=folder) + imports
            )
            times[measure] = [timed(kernel, f"{launcher.start}\n{launcher.call.format(fn='small')}")[0]]
            if measure == FIRST:
                times |= time_later_calls(kernel, launcher, is_slow=times[FIRST][0] > 1)
            timed(kernel, launcher.stop)
    return times


def time_later_calls(
    kernel: BlockingKernelClient, launcher: Launcher, is_slow: bool
) -> dict[str, list[float]]:
    small, large = (launcher.call.format(fn=fn) for fn in ("small", "large"))
    times = defaultdict(list)
    for _ in range(100 if launcher.start else 0):
        inside, whole = timed(kernel, small)
        times[WARM].append(inside)
        times[WARM_CELL].append(whole)
    for _ in range(1 if is_slow else 9):  # a launcher without warm ranks ends them inside the call
        ending, starting = timed(kernel, launcher.stop)[0], timed(kernel, f"{launcher.start}\n{small}")[0]
        times[FRESH].append(starting)
        times[FRESH_ENDED].append(starting + ending)
    for _ in range(5):
        timed(kernel, "del results")
        times[LARGE].append(timed(kernel, large)[0])
    timed(kernel, "assert [x.mean().item() for x in results] == [1] * n")
    return times


def compare(world_size: int, kernels: int, names: list[str]) -> None:
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "work.py").write_text(WORK)
        for turn, name in enumerate(names * kernels):
            port = 10_000 + 2_000 * world_size + 60 * turn
            for measure, times in time_in_new_kernels(LAUNCHERS[name], world_size, folder, port).items():
                samples[name, measure] += times
    ms = {key: 1e3 * statistics.median(times) for key, times in samples.items()}
    print(
        f"\n| {world_size} ranks, median ms | "
        + " | ".join(MEASURES)
        + " |\n|---"
        + "|---" * len(MEASURES)
        + "|"
    )
    for name in names:
        cells = (f"{ms[name, measure]:,.1f}" if (name, measure) in ms else "none" for measure in MEASURES)
        print(f"| {name} | " + " | ".join(cells) + " |")
    ratios = []
    for measure, peer in PEERS.items():
        peer = peer or min(names[1:], key=lambda name: ms[name, measure])
        ratios.append(f"{ms['Ranks', measure] / ms[peer, measure]:.2f} of {peer}" if peer in names else "")
    print("| Ranks, as a share | " + " | ".join(ratios) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--kernels", type=int, default=3, help="new kernels for each launcher")
    parser.add_argument("--peers", nargs="+", choices=list(LAUNCHERS)[1:], default=list(LAUNCHERS)[1:])
    options = parser.parse_args()
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        inside = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh", sys.executable, *sys.argv]
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", *inside])
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    for world_size in options.ranks:
        compare(world_size, options.kernels, ["Ranks", *options.peers])


if __name__ == "__main__":
    main()
