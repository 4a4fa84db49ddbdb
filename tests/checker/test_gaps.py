"""A report is clean only if all GPU work was checked. Whatever was not is a gap."""

import contextlib
import ctypes
import ctypes.util
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from multiprocessing.pool import ThreadPool
from types import ModuleType

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader

from streamschool import Ranks, all_gather_many, check, virtual_gpus
from streamschool.checker import analyse
from streamschool.recording.cuda.extensions import cuda_extensions

FORK = multiprocessing.get_context("fork")
pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def work():
    return torch.ones(1, device="cuda").item()


def after_work(program):
    return check(lambda: (work(), program()))


def in_pool(function, make=FORK.Pool):
    with make(1) as pool:
        pool.apply(function)


def in_executor(context):
    with ProcessPoolExecutor(1, multiprocessing.get_context(context)) as pool:
        pool.submit(*[work] if context == "fork" else [int]).result()


def in_fork(function):
    if not (pid := os.fork()):
        function()
        os._exit(0)
    os.waitpid(pid, 0)


ELSEWHERE = {
    "pool": lambda: in_pool(work),
    "forked executor": lambda: in_executor("fork"),
    "spawned executor": lambda: in_executor("spawn"),
    "fork": lambda: in_fork(work),
    "fork and exec": lambda: in_fork(lambda: os.execv(sys.executable, [sys.executable, "-c", ""])),
    "subprocess": lambda: subprocess.run([sys.executable, "-c", ""]),
    "shell": lambda: subprocess.run(f"echo; {sys.executable} -c ''", shell=True),
    "system": lambda: os.system(f"{sys.executable} -c ''"),
    "from a pool": lambda: in_pool(partial(subprocess.run, [sys.executable, "-c", ""]), ThreadPool),
    "popen": lambda: os.popen(f"{sys.executable} -c ''").close(),
}
HARMLESS = {
    "loader": lambda: list(DataLoader(range(4), num_workers=1, multiprocessing_context=FORK)),
    "pool on the CPU": lambda: in_pool(int),
    "uname": lambda: subprocess.run(["uname", "-a"]),
    "uname in a shell": lambda: os.system("uname -a"),
    "find_library": lambda: ctypes.util.find_library("m"),
}


@pytest.mark.parametrize("name", ELSEWHERE)
def test_work_in_another_process_is_a_gap(name):
    with virtual_gpus():
        assert after_work(ELSEWHERE[name]).verdict == "incomplete"


@pytest.mark.parametrize("name", HARMLESS)
def test_a_process_without_gpu_work_is_none(gpus, name):
    assert after_work(HARMLESS[name]).verdict == "clean"


def test_processes_from_before_the_run_are_a_gap():
    with FORK.Pool(1) as pool, Ranks(1, "cpu") as ranks:
        assert after_work(list).verdict == "clean"
        assert after_work(lambda: pool.apply(int)).verdict == "incomplete"
        assert after_work(lambda: ranks.run(max)).verdict == "incomplete"


def test_a_swallowed_refusal_is_a_gap():
    def swallow():
        with contextlib.suppress(Exception):
            torch.ones(1, device="cuda").__dlpack__()

    with virtual_gpus():
        assert "do not model" in after_work(swallow).unseen[0]


@pytest.mark.parametrize("use", [lambda x: x[:2].add_(1), lambda x: x.cuda()])
def test_a_tensor_from_an_earlier_block_is_a_gap(use):
    with virtual_gpus():
        x = torch.ones(4, device="cuda")
    assert "earlier virtual_gpus block" in after_work(lambda: use(x)).unseen[0]


def test_what_follows_is_a_gap_for_a_function_and_a_remark_for_a_program(gpus):
    def program():
        x, side = torch.ones(4, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            x.add_(1)

    report = check(program)
    assert report.verdict == "incomplete"
    report = analyse(replace(report.trace, is_whole_program=True))
    assert report.verdict == "clean" and "What follows the run" in report.remarks[0]


def download(alias, use, waits):
    buffer = torch.zeros(2, 4, pin_memory=True)
    view = alias(buffer)
    buffer[1].copy_(torch.ones(4, device="cuda"), non_blocking=True)
    if waits:
        torch.cuda.synchronize()
    use(view)
    torch.cuda.synchronize()


USES = {
    "element": lambda view: view[1, 0],
    "negative steps": lambda view: view[::-1, ::-1][0, 0],
    "slice, then sum": lambda view: view[1:].sum(),
    "function": np.mean,
    "operator": lambda view: view + 1,
    "tolist": lambda view: view.reshape(-1).tolist(),
    "iteration": lambda view: list(view[1]),
    "fancy index": lambda view: view[[1]],
    "print": str,
    "other dtype": lambda view: view.view(np.uint8)[1, 3],
    "assignment": lambda view: view.__setitem__(1, 0),
    "out": lambda view: np.add(1, 1, out=view[1]),
    "copyto": lambda view: np.copyto(np.zeros((2, 4)), view),
}


@pytest.mark.parametrize("name", USES)
def test_numpy_meets_a_pending_download(gpus, name):
    assert [f.kind for f in check(download, lambda t: t.numpy(), USES[name], False).findings] == ["race"]
    assert not check(download, lambda tensor: tensor.numpy(), USES[name], True).findings


@pytest.mark.parametrize("use", [lambda view: view[0].sum(), lambda view: view[1].shape, lambda view: view.T])
def test_numpy_on_other_bytes_or_none_is_no_race(gpus, use):
    assert not check(download, lambda tensor: tensor.numpy(), use, False).findings


@pytest.mark.parametrize(
    "alias",
    [np.asarray, np.from_dlpack, lambda t: memoryview(t.numpy()), lambda t: ctypes.c_void_p(t.data_ptr())],
)
def test_an_alias_that_cannot_be_watched_is_a_gap(gpus, alias):
    assert "NumPy array or pointer" in check(download, alias, id, False).unseen[0]


def test_an_array_from_before_the_run_is_not_passed_over(gpus):
    buffer = torch.zeros(4, pin_memory=True)
    view = buffer.numpy()
    report = check(lambda: (buffer.copy_(torch.ones(4, device="cuda"), non_blocking=True), view[0]))
    assert report.verdict != "clean"


def test_an_array_that_is_made_after_the_wait_and_dropped_is_no_gap(gpus):
    def program():
        buffer = torch.zeros(4, pin_memory=True)
        for _ in range(2):
            buffer.copy_(torch.ones(4, device="cuda"), non_blocking=True)
            torch.cuda.synchronize()
            buffer.numpy().sum()

    assert check(program).verdict == "clean"


@pytest.mark.parametrize("device", ["virtual", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_all_gather_many_reads_its_cpu_tensors(device):
    def gather(waits):
        landed = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
        if waits:
            torch.cuda.synchronize()
        all_gather_many([landed])

    with Ranks(2, device, "gloo") as ranks:
        verdicts = ranks.run(lambda *_: [check(gather, waits).verdict for waits in (False, True)])
    assert verdicts == [["findings", "clean"]] * 2


def test_memory_in_the_pools_of_many_streams_is_held(gpus):
    def epochs(streams, empties):
        for stream in [torch.cuda.Stream() for _ in range(streams)] * (8 // streams):
            with torch.cuda.stream(stream):
                torch.zeros(12 << 20, dtype=torch.uint8, device="cuda")
            if empties:
                torch.cuda.empty_cache()

    torch.cuda.empty_cache()
    (held,) = check(epochs, 8, False).held
    assert (held.streams, held.nbytes) == (8, 84 << 20)
    assert not check(epochs, 1, False).held and not check(epochs, 8, True).held


def test_a_tensor_built_from_tensors_reads_them(gpus):
    assert check(download, lambda buffer: buffer[1, 0], lambda first: torch.tensor([first]), False).findings


@pytest.mark.parametrize("is_neutral", [False, True])
def test_a_device_neutral_stream_waits_only_for_its_own_kind_of_event(gpus, is_neutral):
    def program():
        side = torch.cuda.Stream()
        with torch.cuda.stream(side):
            x = torch.ones(4, device="cuda")
        event = side.record_event(torch.Event() if is_neutral else None)
        torch.accelerator.current_stream().wait_event(event)
        return x.sum().item()

    report = check(program)
    assert report.verdict == ("clean" if is_neutral else "findings")
    assert (
        any("test_gaps.py" in remark and "does nothing" in remark for remark in report.remarks) != is_neutral
    )


@pytest.mark.parametrize("polled", ["event", "stream"])
def test_a_device_neutral_query_orders_the_host(gpus, polled):
    def program():
        side = torch.Stream("cuda")
        with side:
            x = torch.ones(4, device="cuda")
        handle = side if polled == "stream" else side.record_event()
        while not handle.query():
            pass
        return x.sum().item()

    assert check(program).verdict == "clean"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "export",
    [lambda x: x.__dlpack__(), lambda x: x.__cuda_array_interface__, lambda x: ctypes.c_void_p(x.data_ptr())],
)
def test_gpu_memory_in_another_library_is_a_gap(export):
    assert "another library" in check(lambda: export(torch.ones(1, device="cuda"))).unseen[0]


def test_an_extension_with_cuda_functions_is_named(tmp_path, monkeypatch):
    for name, binary in {"kernels": b"libtorch_python libc10_cuda", "parser": b"libtorch_python"}.items():
        (tmp_path / f"{name}.so").write_bytes(binary)
        monkeypatch.setitem(sys.modules, name, module := ModuleType(name))
        module.__file__, module.forward = str(tmp_path / f"{name}.so"), len
    assert {"kernels", "parser"} & set(cuda_extensions()) == {"kernels"}


def test_sizes_that_torch_reads_by_address_are_reads(gpus):
    def split(waits):
        cuts = torch.zeros(2, dtype=torch.int64, device="cuda").to("cpu", non_blocking=True)
        if waits:
            torch.cuda.synchronize()
        torch.ones(8, device="cuda").tensor_split(cuts)

    assert [check(split, waits).verdict for waits in (False, True)] == ["findings", "clean"]


def test_an_alias_that_is_made_during_a_download_is_a_gap(gpus):
    assert check(download, lambda buffer: buffer, np.from_dlpack, False).verdict == "incomplete"
