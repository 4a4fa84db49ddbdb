"""Log every call that this process makes to `torch.distributed`, from Python or from C++.

A kernel sits on each `c10d` operator at BackendSelect, which every call passes. Other operators pay nothing.
Waits are no operators, so only those from Python are seen.
"""

import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from types import FrameType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
import torch.distributed.distributed_c10d as c10d
from torch._C._distributed_c10d import PythonCallbackWork  # type: ignore[attr-defined]

from streamschool.evidence.calls import (
    ANY_SOURCE,
    BUFFERED_BYTES,
    NEW_GROUP,
    Call,
    Group,
    RankLog,
    family,
    name_line,
)
from streamschool.internals.modes import no_function_modes
from streamschool.internals.operators import OpOverload, describe, tensors_of
from streamschool.internals.patches import Patch, patched, wrapping
from streamschool.internals.process_groups import CollectiveCall, configured
from streamschool.trace.frames import Origin, origin_of

PRIVATE_GROUP = "streamschool"  # the description of a group that is left out
_KEY = torch._C.DispatchKey.BackendSelect
_BELOW = torch._C._dispatch_keyset_full_after(_KEY)
_WORKS = dist.Work, PythonCallbackWork
_RETURN_WORK = [
    name
    for name in vars(dist.ProcessGroup)
    if re.search(r"-> \S*Work$", getattr(dist.ProcessGroup, name).__doc__ or "", re.MULTILINE)
]


class CallLog:
    def __init__(self) -> None:
        self._calls: list[Call] = []
        self._refused: list[int] = []  # positions of the calls that raised, and so paired with nothing
        self._known: dict[Call, Call] = {}
        self._groups: WeakKeyDictionary[dist.ProcessGroup, dict[bool, Group]] = WeakKeyDictionary()
        self._unwaited: WeakKeyDictionary[dist.Work, int] = WeakKeyDictionary()  # with their calls' positions
        self._batch: object = None  # of the latest call

    def so_far(self, with_refused: bool) -> RankLog:
        refused = set() if with_refused else set(self._refused)
        destroyed = {call.group.name for call in list(self._known)} - set(c10d._world.pg_names.values())
        return RankLog(
            [call for at, call in enumerate(self._calls) if at not in refused], frozenset(destroyed)
        )

    def clear(self) -> None:
        self._calls, self._refused, self._known = [], [], {}
        self._unwaited, self._batch = WeakKeyDictionary(), None

    def run(
        self, call: CollectiveCall, on_gpu: bool, function: Callable[[], Any], buffer: int = BUFFERED_BYTES
    ) -> Any:
        """Log `call`, which `function` carries out."""
        groups = self._groups.get(call.group) or self._groups.setdefault(call.group, _groups_of(call.group))
        if not groups:
            return function()
        earlier, self._batch = self._batch, c10d._world.pg_coalesce_state.get(call.group)
        return self._add(_described(call, groups[on_gpu], self._batch, earlier, buffer), function)

    def patches(self) -> list[Patch]:
        """For what passes no operator."""
        return [
            wrapping(c10d, "_new_group_with_tag", self._new_group),
            *(_watching(dist.ProcessGroup, name, self._handing_out) for name in _RETURN_WORK),
            *(_watching(kind, "wait", self._waiting) for kind in _WORKS),
            _watching(dist.Work, "get_future", self._waiting),  # whose wait is not seen
        ]

    def _add(self, call: Call, function: Callable[[], Any]) -> Any:
        position = len(self._calls)
        self._calls.append(self._known.setdefault(call, call))
        try:
            return function()
        except Exception:
            self._refused.append(position)
            raise

    def _handing_out(
        self, real: Callable[..., Any], group: dist.ProcessGroup, *args: Any, **kwargs: Any
    ) -> Any:
        """A method of a group that returns a work: for one call, or for the batch that it ends."""
        before = len(self._calls)
        work = real(group, *args, **kwargs)
        position = len(self._calls) - 1
        if ends_batch := self._batch is not None and group not in c10d._world.pg_coalesce_state:
            self._batch = None
        if type(work) in _WORKS and (ends_batch or position >= before) and self._calls[position].asynchronous:
            self._unwaited[work] = position
            self._note_wait(position, None)
        return work

    def _waiting(self, real: Callable[..., Any], work: dist.Work, *args: Any, **kwargs: Any) -> Any:
        if (position := self._unwaited.pop(work, None)) is not None:
            self._note_wait(position, len(self._calls) - 1 - position)
        return real(work, *args, **kwargs)

    def _note_wait(self, position: int, after: int | None) -> None:
        call = self._calls[position]._replace(waited_after=after)
        self._calls[position] = self._known.setdefault(call, call)

    def _new_group(self, real: Callable[..., Any], ranks: Any = None, *args: Any, **kwargs: Any) -> Any:
        if kwargs.get("use_local_synchronization") or not dist.is_initialized():
            return real(ranks, *args, **kwargs)  # only its members call it
        everyone = tuple(range(dist.get_world_size()))
        members = everyone if ranks is None else tuple(sorted(ranks := list(ranks)))
        call = Call(NEW_GROUP, Group("0", "", everyone), site=_site(), ranks=members)
        return self._add(call, partial(real, ranks, *args, **kwargs))


active: list[CallLog] = []
_libraries: list[torch.library.Library] = []


def _kernel(func: OpOverload, keys: Any, *args: Any, **kwargs: Any) -> Any:
    with no_function_modes():
        call, onward = CollectiveCall.of(func, args, kwargs), keys & _BELOW
        run = partial(func.redispatch, onward, *args, **kwargs)
        on_gpu = onward.has(torch._C.DispatchKey.CUDA) or onward.has(torch._C.DispatchKey.SparseCUDA)
        return active[-1].run(call, on_gpu, run) if call and active else run()


def install() -> None:
    """For a process that will be a rank, or that ranks are forked from."""
    _libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for qualified in torch._C._dispatch_get_all_op_names():
        if qualified.startswith("c10d::"):
            func = getattr(torch.ops.c10d, qualified.removeprefix("c10d::")).default
            if "process_group" in describe(func).keywords:
                library.impl(func, partial(_kernel, func), _KEY.name, with_keyset=True)


def _watching(owner: type, name: str, wrapper: Callable[..., Any]) -> Patch:
    """As `wrapping`, but not for subclasses: C++ would take it for their override, and call it for ever."""
    real = getattr(owner, name)
    wrapped = update_wrapper(partial(wrapper, real), real)  # libraries ask for its name

    class Method:
        def __get__(self, instance: object, _: type | None = None) -> Callable[..., Any]:
            if instance is None:
                return wrapped
            return MethodType(wrapped if type(instance) in (owner, *_WORKS) else real, instance)

    return owner, name, Method()


@contextmanager
def logging_calls() -> Iterator[CallLog]:
    active.append(log := CallLog())
    try:
        with patched(log.patches()):
            yield log
    finally:
        active.pop()


@contextmanager
def unlogged() -> Iterator[None]:
    """For timing, as the log adds some 40 us to a call. Every rank must leave out the same calls."""
    if not _libraries:
        yield
        return
    _libraries.pop()._destroy()
    try:
        yield
    finally:
        install()


def _groups_of(group: dist.ProcessGroup) -> dict[bool, Group]:
    """For CPU tensors and for GPU tensors."""
    with suppress(KeyError):  # one that torch.distributed did not make, or has destroyed
        if group.group_desc != PRIVATE_GROUP:
            ranks = c10d._world.pg_group_ranks[group]
            members, backends = tuple(sorted(ranks, key=ranks.get)), configured(group)  # type: ignore[arg-type]
            names = (family(backends.get(device, "none")) for device in ("cpu", "cuda"))
            return {bool(on_gpu): Group(group.group_name, name, members) for on_gpu, name in enumerate(names)}
    return {}


def _described(call: CollectiveCall, group: Group, batch: object, earlier_batch: object, buffer: int) -> Call:
    kind, options, members = describe(call.func).name, call.options, group.members
    is_message, is_nccl = kind in ("send", "recv"), group.backend == "nccl"
    tensors = [] if "barrier" in kind else tensors_of(call.tensors[-1]) or tensors_of(call.tensors[0])
    root, peer = options.get("root_rank"), options.get("dst", options.get("src"))
    gives, takes = _sizes(call, kind, len(members)) if len(call.tensors) == 2 else ((), ())
    return Call(
        kind,
        group,
        tuple([str(tensor.dtype).removeprefix("torch.") for tensor in tensors]),
        tuple([tuple(tensor.shape) for tensor in tensors]),
        _site(),
        call.reduction if "reduce_op" in options else "",
        None if root is None else _global(root, members),
        (ANY_SOURCE if peer is None else _global(peer, members)) if is_message else None,
        0 if is_nccl else options.get("tag", 0),  # NCCL ignores tags
        gives,
        takes,
        asynchronous=call.asynchronous,
        batched=batch is not None,
        continues_batch=batch is not None and batch is earlier_batch,
        buffered=is_nccl and kind == "send" and sum(one.numel() * one.itemsize for one in tensors) <= buffer,
        apart=is_nccl and is_message and batch is None and not call.group.bound_device_id,
    )


def _global(rank: int, members: tuple[int, ...]) -> int:
    return members[rank] if 0 <= rank < len(members) else rank  # the backend will refuse the other kind


def _sizes(call: CollectiveCall, kind: str, size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The elements that this rank gives to each member, and takes from each."""

    def each(argument: Any, is_shared_out: bool, splits: Any, only: int | None) -> tuple[int, ...]:
        counts = [tensor.numel() for tensor in tensors_of(argument)]
        if splits and sum(splits):
            return tuple(rows * counts[0] // sum(splits) for rows in splits)
        if is_shared_out and len(counts) == size and "coalesced" not in kind:
            return tuple(counts)
        share = sum(counts) // size if is_shared_out else sum(counts)
        return tuple(share * (only in (None, member)) for member in range(size))

    (outputs, inputs), root = call.tensors, call.options.get("root_rank")
    gathers, scatters = "gather" in kind, "scatter" in kind
    gives = each(inputs, not gathers, call.options.get("input_split_sizes"), root if gathers else None)
    takes = each(outputs, not scatters, call.options.get("output_split_sizes"), root if scatters else None)
    return (gives, takes) if len(gives) == len(takes) == size else ((), ())


def _site() -> tuple[str, ...]:
    frame: FrameType | None = sys._getframe(2)
    lines = []
    while frame:
        if origin_of(file := frame.f_code.co_filename) is Origin.OWN and file != "<string>":
            lines.append(name_line(frame.f_code.co_name, file, frame.f_lineno))
        frame = frame.f_back
    return tuple(lines)
