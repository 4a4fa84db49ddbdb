import queue
import textwrap
import time
from dataclasses import dataclass

import pytest
from jupyter_client.manager import start_new_kernel

SET_UP = """
import ctypes, os, signal, sys, threading, time
import torch, torch.distributed as dist
from streamschool import Ranks, RankError
from streamschool.ranks import publish, rank_device

def total(rank, world_size):
    x = torch.full((4,), rank + 1.0, device=rank_device())
    dist.all_reduce(x)
    return x.sum().item()

def pid(rank, world_size):
    return os.getpid()
"""


@dataclass
class Cell:
    stdout: str = ""
    stderr: str = ""
    error: str = ""  # the traceback as the reader sees it
    error_name: str = ""
    seconds: float = 0.0


class Kernel:
    """A real Jupyter kernel."""

    def __init__(self):
        self.manager, self.client = start_new_kernel(
            startup_timeout=120,
            extra_arguments=["--HistoryManager.enabled=False"],  # its database opens files at odd moments
        )
        self.run(SET_UP)

    def start(self, code):
        return self.client.execute(textwrap.dedent(code), stop_on_error=False), time.monotonic()

    def collect(self, request, until=None):
        """The cell's output up to its end, or up to the text `until`."""
        (message_id, started), cell = request, Cell()
        while not (until and until in cell.stdout):
            try:
                message = self.client.get_iopub_msg(timeout=120)
            except queue.Empty:
                pytest.fail(f"the cell hangs; so far: {cell}")
            if message["parent_header"].get("msg_id") != message_id:
                continue
            content = message["content"]
            if message["msg_type"] == "stream":
                setattr(cell, content["name"], getattr(cell, content["name"]) + content["text"])
            elif message["msg_type"] == "error":
                cell.error, cell.error_name = "\n".join(content["traceback"]), content["ename"]
            elif content.get("execution_state") == "idle":
                break
        cell.seconds = time.monotonic() - started
        return cell

    def attempt(self, code):
        return self.collect(self.start(code))

    def run(self, code):
        cell = self.attempt(code)
        assert not cell.error, cell.error
        return cell

    def value(self, expression):
        return eval(self.run(f"print(repr({expression}))").stdout.splitlines()[-1])

    def stop(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


@pytest.fixture(scope="module")
def kernel():
    kernel = Kernel()
    yield kernel
    kernel.stop()


@pytest.fixture
def own_kernel():
    kernel = Kernel()
    yield kernel
    kernel.stop()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def _with_ranks(kernel, device):
    kernel.run(f"ranks = Ranks(2, {device!r}); ranks.run(total)")
    yield kernel
    kernel.run("ranks.timeout = 60")
    assert kernel.value("ranks.run(total)") == [12, 12], "the next call must give the right answer"
    kernel.run("ranks.close()")


@pytest.fixture
def notebook(kernel):
    """A kernel with warm CPU `ranks`. Afterwards, their next call has to be right."""
    yield from _with_ranks(kernel, "cpu")


@pytest.fixture
def either_notebook(kernel, device):
    """The same, on Gloo and on NCCL."""
    yield from _with_ranks(kernel, device)
