"""`torch.cuda.CUDAGraph`. torch's own `graph` and `make_graphed_callables` run on top of it."""

import itertools
import warnings
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from inspect import signature
from typing import Any

import torch

from streamschool.internals.cuda_bindings import graph_binding_patches
from streamschool.internals.modes import plain_torch
from streamschool.internals.operators import PICKERS, Operator, indices_of
from streamschool.internals.patches import Patch, wrapping
from streamschool.virtual.errors import NotModelledError
from streamschool.virtual.machine import costs
from streamschool.virtual.machine.capture import ILLEGAL_STATE, Call, Capture, Kernel, cuda_error
from streamschool.virtual.machine.machine import Machine, current_machine
from streamschool.virtual.machine.replay import replay
from streamschool.virtual.machine.schedule import Task
from streamschool.virtual.memory.blocks import NO_POOL, PoolId
from streamschool.virtual.memory.buffers import buffer_of, raw
from streamschool.virtual.shim.generators import Generator, check_generator, draw_seed, generator_in, seeded
from streamschool.virtual.shim.refusals import refuse

_MODES = "global", "thread_local", "relaxed"
_REGISTERS_GENERATORS = torch.__version__ >= "2.14"  # at their first use in a capture
_pool_ids = itertools.count(1)
_generators: weakref.WeakKeyDictionary[Capture, list[torch.Generator]] = weakref.WeakKeyDictionary()


class Graph:
    """What `torch.cuda.CUDAGraph(...)` returns."""

    def __init__(self, keep_graph: bool = False, num_rng_states: int = 8) -> None:
        self._machine, self._keep_graph = current_machine(), keep_graph
        self._generators: list[torch.Generator] = []
        self._begun: Capture | None = None
        self._captured: Capture | None = None
        self._latest: Task | None = None  # the end of a replay
        self._release: Callable[[], Any] = lambda: None

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.cuda.CUDAGraph  # for isinstance

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(torch.cuda.CUDAGraph, name):
            raise AttributeError(f"'CUDAGraph' object has no attribute '{name}'")
        return refuse(f"CUDAGraph.{name}")

    def register_generator_state(self, generator: torch.Generator) -> None:
        check_generator(generator, "cuda")
        self._generators.append(generator)

    def capture_begin(
        self,
        pool: PoolId | None = None,
        capture_error_mode: str = "global",
        check_input_liveness: bool = False,
    ) -> None:
        machine = self._checked_machine()
        stream, device = machine.current_stream(), machine.context.device
        if check_input_liveness:
            raise NotModelledError("check_input_liveness; streamschool.check reports a graph's freed inputs")
        if capture_error_mode not in _MODES:
            raise RuntimeError(
                "Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, got "
                f"{capture_error_mode}"
            )
        if pool is not None and not (type(pool) is tuple and [*map(type, pool)] == [int, int]):
            raise TypeError(f"pool must come from graph_pool_handle() or a graph's pool(), not {pool!r}")
        if self._captured:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. "
                "To capture a new graph, create a new instance."
            )
        if not stream.id:
            raise RuntimeError(
                "CUDA graphs must be captured on a non-default stream. "
                "(However, after capture, it's ok to replay them on the default stream.)"
            )
        if stream in machine.captures or self._begun:
            raise cuda_error(ILLEGAL_STATE, "The stream or the graph is already capturing.")
        pool = (next(_pool_ids), 0) if pool in (None, NO_POOL) else pool
        allocator = machine.memory.allocators[device]
        with machine.lock:
            machine.memory.exclusive(allocator.begin_capture, pool)
            machine.memory.has_graphs = True
            self._release = weakref.finalize(self, allocator.release_pool, pool)
            self._begun = Capture(machine.captures, stream, capture_error_mode, pool)
        _generators[self._begun] = [torch.cuda.default_generators[device], *self._generators]
        machine.spend(costs.CALL)

    def capture_end(self) -> None:
        machine, capture = self._checked_machine(), self._begun
        if capture is None:
            raise cuda_error(ILLEGAL_STATE, "capture_end() called before capture_begin().")
        if machine.current_stream() is not capture.origin:
            raise RuntimeError("Capture must end on the same stream it began on.")
        with machine.lock:
            self._begun = None
            machine.memory.collect()  # what was dropped in the capture is freed in it
            try:
                capture.end()
            except BaseException:
                self._release()
                raise
            finally:
                allocator = machine.memory.allocators[machine.context.device]
                machine.memory.exclusive(allocator.end_capture, capture.pool)
        self._captured = capture
        if not any(isinstance(node, Kernel | Call) for node in capture.nodes):
            warnings.warn(
                "The CUDA Graph is empty. This usually means that the graph was attempted to be captured on "
                "wrong device or stream.",
                stacklevel=2,
            )

    def instantiate(self) -> None:
        if not self._captured:
            raise RuntimeError("capture_end() must have been called before calling instantiate")
        if not self._keep_graph:
            raise RuntimeError("instantiate() is intended to be called by the user only when keep_graph=true")

    def replay(self) -> None:
        machine, capture = self._checked_machine(), self._capture_for("replay")
        stream = machine.current_stream(capture.origin.device)
        if stream in machine.captures:
            machine.captures[stream].refuse("the replay of a CUDA graph inside a capture")
        with machine.lock, plain_torch():
            self._latest = replay(machine, capture, stream, self._latest)

    def reset(self) -> None:
        if self._captured:
            self._release()
        self._captured = self._latest = None

    def pool(self) -> PoolId:
        return self._capture_for("pool()").pool

    def pools(self) -> list[PoolId]:
        return [self._capture_for("pools()").pool]

    def _capture_for(self, call: str) -> Capture:
        if not self._captured:
            raise RuntimeError(f"Called CUDAGraph::{call} without a preceding successful capture.")
        return self._captured

    def _checked_machine(self) -> Machine:
        if self._machine is not current_machine():
            raise NotModelledError("a CUDA graph that was made outside this virtual_gpus block")
        return self._machine


def capture_operator(
    device: int,
    operator: Operator,
    call: tuple[Sequence[Any], dict[str, Any], Any],
    duration: float,
    run: Callable[[], Any],
    is_random: bool,
) -> None:
    """Add an ordinary operator to the current capture. `call` has its arguments, keywords and result."""
    machine, (args, kwargs, _) = current_machine(), call
    capture = machine.captures[stream := machine.current_stream(device)]
    draw = partial(_drawn, _generator(capture, args, kwargs), run) if is_random else None
    touched = [touch for touch in operator.touched(*call) if buffer_of(touch[0])]
    kernel = capture.launch(stream, operator.name, operator.kind, duration, run, touched)
    kernel.draw = draw
    machine.spend(costs.CALL)
    if operator.name in PICKERS:
        kernel.indices = {dim: raw(index) for dim, index in indices_of(operator.name, args).items()}


def _generator(capture: Capture, args: Sequence[Any], kwargs: dict[str, Any]) -> torch.Generator:
    generator = generator_in(args, kwargs) or _generators[capture][0]
    check_generator(generator, "cuda")
    if generator not in _generators[capture] and not _REGISTERS_GENERATORS:
        raise RuntimeError(
            "RNG op during graph capture but generator is not registered with the capturing graph. "
            "Call graph.register_generator_state() before capture_begin()."
        )
    return generator


def _drawn(generator: torch.Generator, run: Callable[[], Any]) -> Callable[[], Any]:
    """A replay takes from the generator what the same operators would take outside a graph."""
    return partial(seeded, draw_seed(generator.device.index, [generator], {}), run)


def graph_patches(machine: Machine) -> Iterator[Patch]:
    def capture() -> Capture | None:
        return machine.captures.get(machine.current_stream()) if machine.captures else None

    def manual_seed(real: Callable[..., Any], generator: Generator, seed: int) -> Any:
        if not capture():
            return real(generator, seed)
        if seed != generator.initial_seed():
            raise RuntimeError(
                "CUDAGeneratorImpl::set_current_seed can be called during stream capture only if new seed is "
                "the same as the original seed."
            )
        return generator

    def set_state(real: Callable[..., Any], generator: Generator, state: torch.Tensor) -> Any:
        if current := capture():
            current.refuse("setting a generator's state in a capture, as preserve_rng_state=True does")
        return real(generator, state)

    def init_graph(real: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        if signature(real).bind(*args, **kwargs).arguments.get("enable_annotations"):
            raise NotModelledError("annotations of CUDA graphs (enable_annotations)")
        real(*args, **kwargs)

    yield from graph_binding_patches(lambda: (0, next(_pool_ids)), refuse)
    yield wrapping(torch.cuda.graph, "__init__", init_graph)
    yield wrapping(Generator, "manual_seed", manual_seed)
    yield wrapping(Generator, "set_state", set_state)
    for name in ("graphsafe_get_state", "graphsafe_set_state"):
        yield Generator, name, refuse(f"Generator.{name}")
