"""The host's side: its clocks, its threads, and what it imports."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, PathFinder
from types import FrameType
from typing import Any

from streamschool.internals.autocast import cuda_autocast_for_all_tensors
from streamschool.internals.cuda_bindings import LAZY_PACKAGES
from streamschool.internals.modes import has_function_mode
from streamschool.virtual import costs
from streamschool.virtual.machine import Machine, is_active
from streamschool.virtual.operators import OperatorMode
from streamschool.virtual.patches import Patch, unpatched
from streamschool.virtual.tensors import TensorMode

_CLOCKS = ("time", "perf_counter", "monotonic")
_LIBRARIES = frozenset({"streamschool", *sys.stdlib_module_names})


@contextmanager
def intercepting() -> Iterator[None]:
    """Route this thread's torch calls to the virtual GPUs, unless they already go there."""
    if has_function_mode(TensorMode):
        yield
    else:
        with TensorMode(), OperatorMode(), cuda_autocast_for_all_tensors():
            yield


def host_patches(machine: Machine) -> Iterator[Patch]:
    for name in _CLOCKS:
        origin = getattr(time, name)()
        yield time, name, _clock(machine, getattr(time, name), origin, float)
        yield (
            time,
            f"{name}_ns",
            _clock(machine, getattr(time, f"{name}_ns"), origin, lambda now: int(now * 1e9)),
        )
    real_sleep, real_start, real_submit = time.sleep, threading.Thread.start, ThreadPoolExecutor.submit

    def sleep(seconds: float) -> None:
        real_sleep(seconds)
        if _is_the_program(sys._getframe(1)):
            machine.spend(seconds)

    def start(thread: threading.Thread) -> None:
        if has_function_mode(TensorMode):
            thread.run = intercepting()(thread.run)  # type: ignore[method-assign]
        real_start(thread)

    def submit(pool: ThreadPoolExecutor, job: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return real_submit(
            pool, intercepting()(job) if has_function_mode(TensorMode) else job, *args, **kwargs
        )

    yield ThreadPoolExecutor, "submit", submit  # whose threads may be older than the block
    yield time, "sleep", sleep
    yield threading.Thread, "start", start


def _is_the_program(caller: FrameType) -> bool:
    """Libraries, Jupyter's among them, keep the real time."""
    names = caller.f_globals
    is_library = (
        str(names.get("__name__")).partition(".")[0] in _LIBRARIES or "-packages" in caller.f_code.co_filename
    )
    return is_active() and (not is_library or "__traced__" in names)


def _clock(
    machine: Machine, real: Callable[[], float], origin: float, unit: Callable[[float], float]
) -> Callable[[], float]:
    def read() -> float:
        if not _is_the_program(sys._getframe(1)):
            return real()
        machine.spend(costs.CALL)  # so that a loop that watches the clock ends
        return unit(origin + machine.host.time)

    return read


class _PristineImports:
    """Parts of torch that load on first use must not take the patches for the real thing, and keep them."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in LAZY_PACKAGES else None
        if spec and spec.loader:
            spec.loader.exec_module = unpatched()(spec.loader.exec_module)  # type: ignore[method-assign]
        return spec


@contextmanager
def pristine_imports() -> Iterator[None]:
    finder = _PristineImports()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
