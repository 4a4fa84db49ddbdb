"""What each collective sends to whom and where it puts what arrives.

Every function takes the group, then the arguments of the `ProcessGroup` method that it stands for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor
from torch.distributed import ProcessGroup

from streamschool.virtual.buffers import device_of
from streamschool.virtual.errors import NotModelledError


@dataclass
class Plan:
    """One rank's part in one collective. Ranks are numbered within the group."""

    name: str
    peers: Sequence[int]  # it ends only once all of them have started it
    sends: list[tuple[int, Tensor]] = field(default_factory=list)
    receives: list[tuple[Sequence[int], Tensor]] = field(default_factory=list)  # several senders are reduced
    outputs: list[Tensor] = field(default_factory=list)  # the value of its future
    reduction: str = "SUM"

    @property
    def reads(self) -> list[Tensor]:
        return list({id(tensor): tensor for _, tensor in self.sends}.values())

    @property
    def writes(self) -> list[Tensor]:
        return [tensor for _, tensor in self.receives]

    @property
    def tensors(self) -> list[Tensor]:
        return list({id(tensor): tensor for tensor in self.reads + self.writes}.values())

    @property
    def is_point_to_point(self) -> bool:
        return self.name in ("send", "recv")

    @property
    def device(self) -> int | None:
        """The virtual GPU of its tensors; None if they are on the CPU, or there are none."""
        devices = set(map(device_of, self.tensors))
        if len(devices) > 1:
            raise ValueError("Expecting all tensors of a collective to be on the same device")
        return next(iter(devices), None)

    @property
    def touched(self) -> list[tuple[Tensor, bool]]:
        written = {id(tensor) for tensor in self.writes}
        return [(tensor, id(tensor) in written) for tensor in self.tensors]

    @property
    def nbytes(self) -> int:
        """The larger of what it reads and what it writes."""
        return max(sum(tensor.nbytes for tensor in tensors) for tensors in (self.reads, self.writes))

    def over(self, stand_in: Callable[[Tensor], Tensor]) -> "Plan":
        """The same exchange between other tensors, with no reference to these."""
        other = {id(tensor): stand_in(tensor) for tensor in self.tensors}
        return replace(
            self,
            sends=[(peer, other[id(tensor)]) for peer, tensor in self.sends],
            receives=[(peers, other[id(tensor)]) for peers, tensor in self.receives],
            outputs=[],
        )


def _everyone(group: ProcessGroup) -> range:
    return range(group.size())


def _reduction(opts: Any) -> str:
    name = opts.reduceOp.op.name
    if name == "PREMUL_SUM":
        raise NotModelledError("ReduceOp.PREMUL_SUM")
    return name


def _to_all(group: ProcessGroup, tensors: list[Tensor]) -> list[tuple[int, Tensor]]:
    return [(peer, tensor) for tensor in tensors for peer in _everyone(group)]


def _one_each(group: ProcessGroup, tensors: Sequence[Tensor]) -> list[tuple[int, Tensor]]:
    if len(tensors) != group.size():
        raise RuntimeError(f"Expected one tensor for each of {group.size()} ranks, but got {len(tensors)}")
    return list(enumerate(tensors))


def _one_from_each(group: ProcessGroup, tensors: Sequence[Tensor]) -> list[tuple[Sequence[int], Tensor]]:
    return [([peer], tensor) for peer, tensor in _one_each(group, tensors)]


def _shards(group: ProcessGroup, whole: Tensor, shard: Tensor) -> Sequence[Tensor]:
    if whole.dtype != shard.dtype:
        raise TypeError("output tensor must have the same type as input tensor")
    if whole.numel() != shard.numel() * group.size():
        raise ValueError("the larger tensor's size must be equal to world_size times the smaller tensor's")
    if not whole.is_contiguous():
        raise ValueError("Tensors must be contiguous")
    return whole.view(group.size(), shard.numel()).unbind()


def _rows(group: ProcessGroup, tensor: Tensor, sizes: list[int]) -> Sequence[Tensor]:
    if not sizes and len(tensor) % group.size():
        raise RuntimeError("Tensor's dim 0 does not divide equally across group size")
    return tensor.split(sizes or [len(tensor) // group.size()] * group.size())


def all_reduce(group: ProcessGroup, tensors: list[Tensor], opts: Any) -> Plan:
    receives: list[tuple[Sequence[int], Tensor]] = [(_everyone(group), tensor) for tensor in tensors]
    return Plan("all_reduce", _everyone(group), _to_all(group, tensors), receives, tensors, _reduction(opts))


all_reduce_many = all_reduce


def reduce(group: ProcessGroup, tensors: list[Tensor], opts: Any) -> Plan:
    plan = Plan("reduce", _everyone(group), [(opts.rootRank, tensors[0])], [], tensors, _reduction(opts))
    if group.rank() == opts.rootRank:
        plan.receives = [(_everyone(group), tensors[0])]
    return plan


def broadcast(group: ProcessGroup, tensors: list[Tensor], opts: Any) -> Plan:
    plan = Plan("broadcast", _everyone(group), outputs=tensors)
    if group.rank() == opts.rootRank:
        plan.sends = [(peer, tensors[0]) for peer in _everyone(group) if peer != opts.rootRank]
    else:
        plan.receives = [([opts.rootRank], tensors[0])]
    return plan


def all_gather(group: ProcessGroup, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Plan:
    receives = _one_from_each(group, outputs[0])
    return Plan("all_gather", _everyone(group), _to_all(group, inputs), receives, outputs[0])


def all_gather_many(group: ProcessGroup, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Plan:
    plan = Plan("all_gather", _everyone(group), _to_all(group, inputs), outputs=outputs)
    for whole, shard in zip(outputs, inputs, strict=True):
        plan.receives += _one_from_each(group, _shards(group, whole, shard))
    return plan


def all_gather_single(group: ProcessGroup, output: Tensor, shard: Tensor, opts: Any) -> Plan:
    return all_gather_many(group, [output], [shard], opts)


def gather(group: ProcessGroup, outputs: list[list[Tensor]], inputs: list[Tensor], opts: Any) -> Plan:
    plan = Plan("gather", _everyone(group), [(opts.rootRank, inputs[0])])
    if group.rank() == opts.rootRank:
        plan.receives, plan.outputs = _one_from_each(group, outputs[0]), outputs[0]
    return plan


def scatter(group: ProcessGroup, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Plan:
    sends = _one_each(group, inputs[0]) if group.rank() == opts.rootRank else []
    return Plan("scatter", _everyone(group), sends, [([opts.rootRank], outputs[0])], outputs)


def reduce_scatter(group: ProcessGroup, outputs: list[Tensor], inputs: list[Any], opts: Any) -> Plan:
    plan = Plan("reduce_scatter", _everyone(group), outputs=outputs, reduction=_reduction(opts))
    for output, parts in zip(outputs, inputs, strict=True):
        plan.sends += _one_each(group, parts)
        plan.receives.append((_everyone(group), output))
    return plan


def reduce_scatter_many(group: ProcessGroup, outputs: list[Tensor], inputs: list[Tensor], opts: Any) -> Plan:
    parts = [_shards(group, whole, shard) for shard, whole in zip(outputs, inputs, strict=True)]
    return reduce_scatter(group, outputs, parts, opts)


def reduce_scatter_single(group: ProcessGroup, output: Tensor, whole: Tensor, opts: Any) -> Plan:
    return reduce_scatter_many(group, [output], [whole], opts)


def all_to_all(group: ProcessGroup, outputs: Sequence[Tensor], inputs: Sequence[Tensor], opts: Any) -> Plan:
    sends, receives = _one_each(group, inputs), _one_from_each(group, outputs)
    return Plan("all_to_all", _everyone(group), sends, receives, list(outputs))


def all_to_all_single(
    group: ProcessGroup, output: Tensor, tensor: Tensor, output_sizes: list[int], sizes: list[int], opts: Any
) -> Plan:
    plan = all_to_all(group, _rows(group, output, output_sizes), _rows(group, tensor, sizes), opts)
    return replace(plan, outputs=[output])


def barrier(group: ProcessGroup, opts: Any) -> Plan:
    return Plan("barrier", _everyone(group))


def send(group: ProcessGroup, tensors: list[Tensor], peer: int, tag: int) -> Plan:
    return Plan("send", [peer], sends=[(peer, tensors[0])], outputs=tensors)


def recv(group: ProcessGroup, tensors: list[Tensor], peer: int, tag: int) -> Plan:
    return Plan("recv", [peer], receives=[([peer], tensors[0])], outputs=tensors)
