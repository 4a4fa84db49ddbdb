"""Run the jobs beside this file on one real GPU, which their ranks share, and keep what torch writes.

    python tests/evidence/cuda_jobs/record.py tests/evidence/recorded [slow] [hung] [memory]

The files are gzipped, and this machine's folders and name are taken out. Nothing else is changed.
"""

import gzip
import multiprocessing
import os
import pickle
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import hung
import memory
import slow
import torch
import torch._inductor.codecache  # a dump's stacks need it, and it is slow to import on every rank
import torch.distributed as dist

NEUTRAL = {str(Path(__file__).parent): "/job", sys.prefix: "/venv"}


def on_rank(job, folder, rank, size, store):
    os.environ.update(  # NCCL shares a card only between ranks that it takes for different hosts
        NCCL_HOSTID=f"rank{rank}",
        NCCL_SOCKET_IFNAME="lo",
        NCCL_IB_DISABLE="1",
        NCCL_RAS_ENABLE="0",
        TORCH_FR_BUFFER_SIZE="20",
        TORCH_NCCL_DUMP_ON_TIMEOUT="1",
        TORCH_FR_DUMP_TEMP_FILE=str(folder / "rank_"),
    )
    dist.init_process_group("nccl", f"file://{store}", rank=rank, world_size=size, device_id=0)
    job(folder, rank)
    os._exit(0)


def run(job, folder, size):
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as scratch:
        calls = [(on_rank, (job, folder, rank, size, f"{scratch}/store")) for rank in range(size)]
        processes = [context.Process(target=f, args=args) for f, args in calls or [(job, (folder,))]]
        for process in processes:
            process.start()
        for process in processes:
            process.join(30)
            process.kill()


def neutral(value, names):
    if isinstance(value, dict):
        return {key: neutral(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [neutral(item, names) for item in value]
    if isinstance(value, str):
        for name, replacement in names.items():
            value = value.replace(name, replacement)
    return value


def pack(folder):
    names = {str(folder): ".", **NEUTRAL, f'"{socket.gethostname()}"': '"host"'}
    for path in [path for path in folder.rglob("*") if path.is_file()]:
        if path.suffix == ".json":
            content = neutral(path.read_text(), names).encode()
        else:
            content = pickle.dumps(neutral(pickle.loads(path.read_bytes()), names))
        Path(f"{path}.gz").write_bytes(gzip.compress(content, mtime=0))
        path.unlink()


if __name__ == "__main__":
    assert torch.backends.cuda.is_built()
    for kind in sys.argv[2:] or ["slow", "hung", "memory"]:
        module, size = {"slow": (slow, 2), "hung": (hung, 4), "memory": (memory, 0)}[kind]
        jobs = dict.fromkeys(getattr(module, "JOBS", ()), 0) | dict.fromkeys(
            getattr(module, "RANK_JOBS", ()), size
        )
        for job, ranks in jobs.items():
            shutil.rmtree(folder := Path(sys.argv[1], kind, job.__name__).resolve(), ignore_errors=True)
            folder.mkdir(parents=True)
            run(job, folder, ranks)
            pack(folder)
