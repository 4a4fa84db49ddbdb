"""Typed storages, which a pickled tensor still names, without their deprecation warning."""

import torch


def untyped_storage(typed: torch.TypedStorage) -> torch.UntypedStorage:
    return typed._untyped_storage


def typed_storage(untyped: torch.UntypedStorage, dtype: torch.dtype) -> torch.TypedStorage:
    return torch.TypedStorage(wrap_storage=untyped, dtype=dtype, _internal=True)
