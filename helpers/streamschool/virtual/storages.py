"""`UntypedStorage` on virtual GPUs: resizing, and the copies behind `deepcopy`, `save`, `load` and pickle."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import UntypedStorage

from streamschool.internals.indexed_cpu import READ_FILE, WRITE_FILE
from streamschool.internals.modes import no_function_modes, plain_torch
from streamschool.virtual.buffers import CUDA_DEVICES, HIDDEN_DEVICES, Buffer, is_pinned
from streamschool.virtual.copies import touch_on_host
from streamschool.virtual.machine import Machine
from streamschool.virtual.patches import Patch
from streamschool.virtual.tensors import hide


def _buffer(storage: UntypedStorage) -> Buffer | None:
    tag = storage.__dict__.get("buffer")
    return tag if isinstance(tag, Buffer) else None


def _all_of(buffer: Buffer) -> torch.Tensor:
    with plain_torch():
        return buffer.tensor()


def storage_patches(machine: Machine) -> Iterator[Patch]:
    def as_bytes(storage: UntypedStorage) -> torch.Tensor:
        buffer = _buffer(storage)
        return _all_of(buffer) if buffer else torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)

    def resize(storage: UntypedStorage, nbytes: int) -> UntypedStorage:
        if nbytes < 0:
            raise RuntimeError(f"a storage cannot have {nbytes} bytes")
        machine.memory.resize(storage.__dict__["buffer"], nbytes)
        return storage

    def copy(storage: UntypedStorage, source: UntypedStorage, non_blocking: bool = False) -> UntypedStorage:
        as_bytes(storage).copy_(as_bytes(source), non_blocking=bool(non_blocking))
        return storage

    def to(storage: UntypedStorage, *, device: Any, non_blocking: bool = False) -> UntypedStorage:
        source = as_bytes(storage)
        moved = source.to(hide(device), non_blocking=non_blocking)
        return storage if moved is source else moved.untyped_storage()

    def write_file(storage: UntypedStorage, *args: Any) -> None:
        getattr(storage.cpu(), WRITE_FILE)(*args)

    def read_file(storage: UntypedStorage, *args: Any) -> UntypedStorage:
        return storage.copy_(getattr(UntypedStorage(storage.nbytes()), READ_FILE)(*args))

    def method(name: str, virtual: Callable[..., Any], applies: Callable[..., Any] = _is_virtual) -> Patch:
        real = getattr(UntypedStorage, name)

        def choose(*args: Any, **kwargs: Any) -> Any:
            if not applies(*args, **kwargs):
                return real(*args, **kwargs)
            with no_function_modes():
                return virtual(*args, **kwargs)

        return UntypedStorage, name, choose

    def device(storage: UntypedStorage) -> torch.device:
        buffer = _buffer(storage)
        return CUDA_DEVICES[buffer.device] if buffer else real_device.__get__(storage)

    def reduce(tensor: torch.Tensor, protocol: int) -> Any:
        touch_on_host(machine, "save", [(tensor, False)])
        return real_reduce(tensor, protocol)

    real_reduce = torch.Tensor.__reduce_ex__
    yield torch.Tensor, "__reduce_ex__", reduce
    real_device: Any = UntypedStorage.device
    yield UntypedStorage, "device", property(device)
    for name in ("nbytes", "size", "__len__"):
        yield method(name, lambda storage: storage.buffer.nbytes)
    yield method("data_ptr", lambda storage: storage.buffer.address)
    yield method("resizable", lambda storage: True)
    yield method("resize_", resize)
    yield method("clone", lambda storage: as_bytes(storage).clone().untyped_storage())
    yield method("copy_", copy, lambda storage, source, *rest, **options: _buffer(storage) or _buffer(source))
    yield method(
        "to", to, lambda storage, device, **options: _buffer(storage) or hide(device) in HIDDEN_DEVICES
    )
    yield method("tolist", lambda storage: storage.cpu().tolist())
    yield method("fill_", lambda storage, value: (as_bytes(storage).fill_(value), storage)[1])
    yield method("__getitem__", lambda storage, index: storage.cpu()[index])
    yield method("__setitem__", lambda storage, index, value: as_bytes(storage)[index].fill_(value))
    yield method(
        "is_pinned", lambda storage, device=None: is_pinned(as_bytes(storage)), lambda *args, **kwargs: True
    )
    yield method(WRITE_FILE, write_file)
    yield method(READ_FILE, read_file)
    yield (
        UntypedStorage,
        "cuda",
        lambda storage, device=None, non_blocking=False: storage.to(
            device="cuda" if device is None else device, non_blocking=non_blocking
        ),
    )


def _is_virtual(storage: UntypedStorage, *args: Any, **kwargs: Any) -> bool:
    return _buffer(storage) is not None
