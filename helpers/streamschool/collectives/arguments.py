"""Check one rank's arguments to `all_gather_many`, and that all ranks agree, before any data moves."""

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import pairwise, zip_longest
from typing import NamedTuple

import torch

from streamschool.collectives.channel import HostChannel

Spec = tuple[torch.Size, torch.dtype]


class Signature(NamedTuple):
    """What must be the same on every rank."""

    device_type: str
    specs: tuple[Spec, ...]


class Arguments(NamedTuple):
    inputs: list[torch.Tensor]
    outputs: list[torch.Tensor]
    signature: Signature


def agreed_arguments(
    tensors: Iterable[torch.Tensor], out: Iterable[torch.Tensor] | None, channel: HostChannel
) -> Arguments:
    """Return on every rank, or raise the same ValueError on every rank."""
    try:
        arguments = _local_arguments(tensors, out, channel)
    except Exception as error:  # whatever it is, the other ranks are waiting to hear of it
        channel.gather_bytes(_FAILED)
        raise ValueError(_explain(channel.gather_objects(str(error) or repr(error)))) from error
    if len(set(channel.gather_bytes(_digest(arguments.signature)))) > 1:
        raise ValueError(_explain(channel.gather_objects(_describe(arguments.signature))))
    return arguments


_FAILED = bytes(16)


@lru_cache(maxsize=256)
def _digest(signature: Signature) -> bytes:
    return hashlib.blake2b(repr(signature).encode(), digest_size=len(_FAILED)).digest()


def _describe(signature: Signature) -> list[str]:
    return [f"{dtype} {tuple(shape)} on {signature.device_type}" for shape, dtype in signature.specs]


def _explain(reports: list) -> str:
    """Each rank reports its own fault (a string) or a description of each of its tensors."""
    for rank, report in enumerate(reports):
        if isinstance(report, str):
            return f"all_gather_many: on rank {rank}, {report}"
    rank, theirs = next((rank, report) for rank, report in enumerate(reports) if report != reports[0])
    pairs = enumerate(zip_longest(reports[0], theirs, fillvalue="missing"))
    index, (first, other) = next((index, pair) for index, pair in pairs if pair[0] != pair[1])
    return (
        f"all_gather_many: the lists differ between ranks: tensors[{index}] is {first} on rank 0 "
        f"(list of {len(reports[0])}), but {other} on rank {rank} (list of {len(theirs)})"
    )


def _local_arguments(
    tensors: Iterable[torch.Tensor], out: Iterable[torch.Tensor] | None, channel: HostChannel
) -> Arguments:
    inputs, specs = _dense_tensors("tensors", tensors)
    device = inputs[0].device if inputs else torch.device("cpu")
    if inputs and channel.backends.get(device.type) not in ("gloo", "nccl"):
        raise ValueError(f"the tensors are on {device}, for which the group has neither Gloo nor NCCL")
    wanted = _gathered_specs(specs, channel.world_size)
    if out is None:
        outputs = [tensor.new_empty(shape) for tensor, (shape, _) in zip(inputs, wanted, strict=True)]
    else:
        outputs, given = _dense_tensors("out", out)
        _check_outputs(outputs, given, wanted, device)
        _check_overlap(inputs, outputs, channel.rank)
    return Arguments(inputs, outputs, Signature(device.type, specs))


def _dense_tensors(name: str, values: Iterable[torch.Tensor]) -> tuple[list[torch.Tensor], tuple[Spec, ...]]:
    if isinstance(values, torch.Tensor) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of tensors, not a {type(values).__name__}")
    tensors = list(values)
    device = getattr(tensors[0], "device", None) if tensors else None
    for index, tensor in enumerate(tensors):
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"{name}[{index}] is a {type(tensor).__name__}, not a tensor")
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized:
            raise TypeError(
                f"{name}[{index}] is sparse, nested or quantized; only dense tensors are gathered"
            )
        if tensor.data_ptr() <= tensor.storage_offset() * tensor.itemsize and tensor.numel():  # a null base
            raise TypeError(
                f"{name}[{index}] has no memory of its own (meta, freed, or a wrapper like DTensor)"
            )
        if tensor.device != device:
            raise ValueError(f"{name}[{index}] is on {tensor.device}, but {name}[0] is on {device}")
    return tensors, tuple([(tensor.shape, tensor.dtype) for tensor in tensors])


@lru_cache(maxsize=256)
def _gathered_specs(specs: tuple[Spec, ...], world_size: int) -> tuple[Spec, ...]:
    """A scalar counts as one row."""
    return tuple((torch.Size([world_size * (shape or [1])[0], *shape[1:]]), dtype) for shape, dtype in specs)


def _check_outputs(
    outputs: list[torch.Tensor], given: Sequence[Spec], wanted: Sequence[Spec], device: torch.device
) -> None:
    if len(given) != len(wanted):
        raise ValueError(f"out has {len(given)} entries for {len(wanted)} tensors")
    if outputs and outputs[0].device != device:
        raise ValueError(f"out is on {outputs[0].device}, but the tensors are on {device}")
    for index, (output, has, wants) in enumerate(zip(outputs, given, wanted, strict=True)):
        if has != wants:
            raise ValueError(
                f"out[{index}] must be {wants[1]} {tuple(wants[0])}, not {has[1]} {tuple(has[0])}"
            )
        if not output.is_contiguous() or output.is_conj() or output.is_neg():
            raise ValueError(f"out[{index}] must be contiguous, and not a conjugated or negated view")


def _check_overlap(inputs: list[torch.Tensor], outputs: list[torch.Tensor], rank: int) -> None:
    """The one overlap allowed is the in-place gather: an input that is this rank's slice of its output."""
    spans = sorted(
        (start := output.data_ptr(), start + size, index)
        for index, output in enumerate(outputs)
        if (size := output.nbytes)
    )
    for (_, end, index), (start, _, other) in pairwise(spans):
        if start < end:
            raise ValueError(f"out[{index}] overlaps out[{other}]")
    ends = [end for _, end, _ in spans]
    for index, tensor in enumerate(inputs):
        start, size = tensor.data_ptr(), tensor.nbytes
        nearest = bisect_right(ends, start)  # the first output that ends after this input starts
        if not size or nearest == len(spans):
            continue
        out_start, _, other = spans[nearest]
        contiguous = tensor.is_contiguous()
        if out_start < start + (size if contiguous else _extent(tensor)) and not (
            other == index and contiguous and start == out_start + rank * size
        ):
            raise ValueError(
                f"tensors[{index}] overlaps out[{other}], and is not this rank's slice of its output"
            )


def _extent(tensor: torch.Tensor) -> int:
    """Bytes from the start of the first element to the end of the last."""
    steps = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return (steps + 1) * tensor.itemsize
