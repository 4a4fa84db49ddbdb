"""How bytes travel on each kind of group, and which tensors are worth packing there."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist

from streamschool.collectives.channel import HostChannel, Transfer
from streamschool.internals.gather import all_gather_grouped

KIB, MIB = 2**10, 2**20
STAGING_BYTES = 128 * MIB  # on the tensors' device, for the rows of all ranks together
PINNED_BYTES = 32 * MIB  # on the host, for CUDA tensors on Gloo


class Route(NamedTuple):
    gather: Callable[[list[Transfer]], None]
    pack_below: int  # bytes: under this, copying a tensor in and out costs less than a transfer of its own


def choose_route(group: dist.ProcessGroup, channel: HostChannel, device: torch.device) -> Route:
    if device.type == "cpu":
        return Route(channel.gather, pack_below=256 * KIB)
    if channel.backends[device.type] == "gloo":
        return Route(partial(_gather_through_host, channel), pack_below=4 * MIB)
    if channel.shares_card is None:
        cards = channel.gather_objects(str(torch.cuda.get_device_properties(device).uuid))
        channel.shares_card = len(set(cards)) < len(cards)
    # Ranks on one card take turns on it, so each transfer costs milliseconds, even within a grouped launch.
    pack_below = STAGING_BYTES if channel.shares_card else 256 * KIB
    return Route(partial(_gather_in_one_launch, group), pack_below)


def _gather_in_one_launch(group: dist.ProcessGroup, transfers: list[Transfer]) -> None:
    all_gather_grouped(group, [rows.view(-1) for _, rows in transfers], [source for source, _ in transfers])


def _gather_through_host(channel: HostChannel, transfers: list[Transfer]) -> None:
    """Gloo sends only host memory. The copies block the host, so one pinned buffer serves every piece."""
    width = min(PINNED_BYTES // channel.world_size, max(len(source) for source, _ in transfers))
    pinned = torch.empty(channel.world_size * width, dtype=torch.uint8, device="cpu", pin_memory=True)
    for source, rows in transfers:
        for piece, piece_rows in zip(source.split(width), rows.split(width, dim=1), strict=True):
            host_rows = pinned[: piece_rows.numel()].view_as(piece_rows)
            channel.gather([Transfer(host_rows[channel.rank].copy_(piece), host_rows)])
            for row, host_row in zip(piece_rows, host_rows, strict=True):
                row.copy_(host_row)
