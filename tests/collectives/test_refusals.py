"""When one rank's arguments are wrong, every rank raises the same error, and the group lives on."""

import re

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DeviceMesh, DTensor

from streamschool import Ranks, all_gather_many
from streamschool.ranks import rank_device


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def failing_generator():
    yield from ()
    raise KeyError("no such shard")


# What rank 1 passes in place of tensors [a, b] and out [x, y], and what the error must say.
FAULTS = {
    "shorter": (
        lambda a, b, x, y: ([a], [x]),
        r"tensors\[1\] is torch.int32 \(6,\) .* rank 0 .* missing on rank 1",
    ),
    "longer": (lambda a, b, x, y: ([a, b, b], None), r"tensors\[2\] is missing on rank 0 \(list of 2\)"),
    "empty": (lambda a, b, x, y: ([], None), r"missing on rank 1 \(list of 0\)"),
    "size": (lambda a, b, x, y: ([a, b[:5]], None), r"tensors\[1\] is .*\(6,\).* but .*\(5,\)"),
    "shape": (lambda a, b, x, y: ([a.T, b], None), r"tensors\[0\] is .*\(2, 3\).* but .*\(3, 2\)"),
    "dtype": (lambda a, b, x, y: ([a, b.float()], None), "int32.* but torch.float32"),
    "order": (lambda a, b, x, y: ([b, a], [y, x]), r"the lists differ between ranks: tensors\[0\]"),
    "no list": (lambda a, b, x, y: (a, None), "on rank 1, tensors must be a list of tensors, not a Tensor"),
    "none": (lambda a, b, x, y: (None, None), "not a NoneType"),
    "no tensor": (lambda a, b, x, y: ([a, None], None), r"tensors\[1\] is a NoneType"),
    "generator": (lambda a, b, x, y: (failing_generator(), None), "on rank 1, .*no such shard"),
    "sparse": (lambda a, b, x, y: ([a.to_sparse(), b], None), r"tensors\[0\] is sparse"),
    "nested": (lambda a, b, x, y: ([a, torch.nested.nested_tensor([b, b[1:]])], None), "sparse or nested"),
    "quantized": (
        lambda a, b, x, y: ([torch.quantize_per_tensor(a, 1.0, 0, torch.qint8), b], None),
        "torch.qint8 tensor can't be gathered",
    ),
    "DTensor": (
        lambda a, b, x, y: (
            [DTensor.from_local(a, DeviceMesh.from_group(dist.group.WORLD, a.device.type))],
            None,
        ),
        r"tensors\[0\] has no memory",
    ),
    "meta": (lambda a, b, x, y: ([a, b.to("meta")], None), r"tensors\[1\] has no memory"),
    "freed": (lambda a, b, x, y: ([a, freed(b.clone())], None), r"tensors\[1\] has no memory"),
    "freed view": (lambda a, b, x, y: ([a, freed(b.repeat(2)[6:])], None), r"tensors\[1\] has no memory"),
    "two devices": (lambda a, b, x, y: ([a, b[:0].to("meta")], None), r"tensors\[1\] is on meta"),
    "too large": (lambda a, b, x, y: ([a, b[:1].expand(2**55)], None), "on rank 1, .*(allocate|memory)"),
    "out empty": (lambda a, b, x, y: ([a, b], []), "on rank 1, out has 0 entries for 2 tensors"),
    "out shape": (
        lambda a, b, x, y: ([a, b], [x, y[1:]]),
        r"out\[1\] must be torch.int32 \(\d+,\) on \w+, not",
    ),
    "out dtype": (lambda a, b, x, y: ([a, b], [x, y.float()]), "not torch.float32"),
    "out freed": (lambda a, b, x, y: ([a, b], [x, freed(y.clone())]), r"out\[1\] has no memory"),
    "out strided": (lambda a, b, x, y: ([a, b], [x.T.contiguous().T, y]), r"out\[0\] must be contiguous"),
    "out twice": (lambda a, b, x, y: ([a, b], [x, x.view(-1).view(y.dtype)]), r"out\[0\] overlaps out\[1\]"),
    "wrong slice": (lambda a, b, x, y: ([a, y[:6]], [x, y]), r"tensors\[1\] overlaps out\[1\]"),
    "other output": (
        lambda a, b, x, y: ([a, x.view(-1).view(y.dtype)[::2][:6]], [x, y]),
        r"overlaps out\[0\]",
    ),
}


def gather_with_a_fault(rank, world_size, fault):
    a = torch.full((2, 3), float(rank), device=rank_device())
    b = torch.full((6,), rank, dtype=torch.int32, device=a.device)
    x, y = a.new_full((2 * world_size, 3), -1), b.new_full((6 * world_size,), -1)
    tensors, out = fault(a, b, x, y) if rank == 1 else ([a, b], [x, y])
    with pytest.raises(ValueError) as caught:
        all_gather_many(tensors, out=out)
    assert (x == -1).all() and (y == -1).all(), "a refused call wrote to its outputs"
    all_gather_many([a, b], out=[x, y])
    assert x[::2, 0].tolist() == y[::6].tolist() == list(range(world_size))
    return caught.value.args[0]


def assert_refused_everywhere(ranks, fault, message):
    errors = ranks.run(gather_with_a_fault, fault)
    assert len(set(errors)) == 1
    assert re.search(message, errors[0])


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_on_one_rank_is_raised_on_all(ranks, name):
    assert_refused_everywhere(ranks, *FAULTS[name])


@pytest.mark.gpu
def test_one_rank_left_its_tensors_on_the_cpu(ranks):
    if ranks.device == "cpu":
        pytest.skip("these ranks have no other device")
    assert_refused_everywhere(ranks, lambda a, b, x, y: ([a.cpu(), b.cpu()], None), "on cpu")
    assert_refused_everywhere(ranks, lambda a, b, x, y: ([a, b], [x.cpu(), y.cpu()]), "out is on cpu")


def test_the_same_fault_on_every_rank_is_still_a_fault(ranks):
    def gather(rank, world_size):
        with pytest.raises(ValueError, match=r"on rank 0, tensors\[0\] is a str"):
            all_gather_many(["weight"])

    ranks.run(gather)


@pytest.mark.parametrize("count", [4, 9, 10])
def test_news_of_a_fault_reaches_distant_ranks(count):
    def gather(rank, world_size):
        for culprit in range(1, world_size):
            with pytest.raises(ValueError, match=rf"but torch.int64 \(2,\) on cpu on rank {culprit} "):
                all_gather_many([torch.full((1 + (rank == culprit),), rank)])
        return all_gather_many([torch.tensor(rank)])[0].tolist()

    with Ranks(count, device="cpu") as many:
        assert many.run(gather) == [list(range(count))] * count
