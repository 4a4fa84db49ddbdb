"""Before any data moves, the hosts compare a digest of their lists. Only a failure costs more than that."""

import hashlib
from collections.abc import Iterable
from functools import lru_cache
from itertools import zip_longest

from torch import Tensor

from streamschool.collectives.arguments import Arguments, Signature, local_arguments
from streamschool.collectives.channel import HostChannel

_FAILED = bytes(16)  # in place of a digest


def agreed_arguments(
    tensors: Iterable[Tensor], out: Iterable[Tensor] | None, channel: HostChannel
) -> Arguments:
    """Return on every rank, or raise the same ValueError on every rank."""
    try:
        arguments = local_arguments(tensors, out, channel)
    except Exception as error:  # whatever it is, the other ranks are waiting to hear of it
        channel.all_equal(_FAILED)
        raise ValueError(_explain(channel.gather_objects(str(error) or repr(error)))) from error
    if not channel.all_equal(_digest(arguments.signature)):
        raise ValueError(_explain(channel.gather_objects(arguments.signature.describe())))
    return arguments


@lru_cache(maxsize=256)
def _digest(signature: Signature) -> bytes:
    return hashlib.blake2b(repr(signature).encode(), digest_size=len(_FAILED)).digest()


def _explain(reports: list[str | list[str]]) -> str:
    """Each rank reports either its own fault, or a description of each of its tensors."""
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
