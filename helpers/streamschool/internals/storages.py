"""Typed storages, which a pickled tensor still names, without their deprecation warning."""

import torch


def split_storage(
    storage: torch.TypedStorage | torch.UntypedStorage,
) -> tuple[torch.UntypedStorage, torch.dtype]:
    if isinstance(storage, torch.TypedStorage):
        return storage._untyped_storage, storage.dtype
    return storage, torch.uint8


def typed_storage(untyped: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
