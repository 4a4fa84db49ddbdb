"""all_gather_many returns the right bits, whatever it is given."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from streamschool import all_gather_many
from streamschool.collectives import Workload, channel, packing, routes
from streamschool.collectives.channel import channel_of
from streamschool.ranks import rank_device

DTYPES = [
    *(torch.bool, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.int64, torch.float8_e4m3fn),
    *(torch.bfloat16, torch.float16, torch.float32, torch.float64, torch.complex64, torch.complex128),
]
LAYOUTS = ["contiguous", "transposed", "strided", "offset", "expanded", "conjugated", "negated", "in place"]


def bits(tensor):
    return tensor.new_empty(tensor.numel()).copy_(tensor.reshape(-1)).view(torch.uint8).cpu()


def random_bits(shape, dtype, seed):
    """Any bit pattern, NaNs included."""
    generator = torch.Generator().manual_seed(seed)
    top = 2 if dtype == torch.bool else 256
    raw = torch.randint(
        top, (torch.Size(shape).numel(), dtype.itemsize), generator=generator, dtype=torch.uint8
    )
    return torch.empty(raw.numel(), dtype=torch.uint8).copy_(raw.flatten()).view(dtype).view(shape)


def values_of(entry, rank, index):
    shape, dtype, layouts = entry
    values = random_bits(shape, dtype, 1000 * rank + index)
    if layouts[rank] == "expanded" and values.ndim:
        return values[:1].expand(shape)
    if layouts[rank] in ("conjugated", "negated") and dtype.is_complex | (dtype == torch.float32):
        return values.nan_to_num()  # flipping the sign of a NaN twice may change its bits
    return values


def laid_out(values, layout, slot):
    """The same values, in other memory."""
    if layout == "transposed" and values.ndim > 1:
        return values.transpose(0, -1).contiguous().transpose(0, -1)
    if layout == "strided":
        return values.new_empty(*values.shape, 3)[..., 1].copy_(values)
    if layout == "offset":
        return values.new_empty(values.numel() + 1)[1:].view(values.shape).copy_(values)
    if layout == "expanded" and values.ndim:
        return values[:1].expand(values.shape)
    if layout == "conjugated" and values.is_complex():
        return values.conj().resolve_conj().conj()
    if layout == "negated" and values.dtype == torch.float32:
        return torch.complex(values, -values).conj().imag
    if layout == "in place":
        return slot.copy_(values)
    return values


def gather_entries(rank, world_size, entries, use_out, staging_bytes):
    device = rank_device()
    values = [[values_of(entry, r, index) for r in range(world_size)] for index, entry in enumerate(entries)]
    expected = [torch.cat([torch.atleast_1d(value) for value in by_rank]) for by_rank in values]
    out = [torch.empty(e.numel() + 1, dtype=e.dtype, device=device)[1:].view(e.shape) for e in expected]
    inputs = [
        laid_out(by_rank[rank].to(device), layouts[rank], output.view(world_size, *shape)[rank])
        for by_rank, (shape, _, layouts), output in zip(values, entries, out, strict=True)
    ]
    with mock.patch.multiple(routes, STAGING_BYTES=staging_bytes, PINNED_BYTES=max(staging_bytes, 256)):
        results = all_gather_many(inputs, out=out if use_out else None)

    assert [(r.shape, r.dtype, r.device) for r in results] == [(e.shape, e.dtype, device) for e in expected]
    assert all(result is output for result, output in zip(results, out, strict=True)) or not use_out
    for result, wanted, tensor, by_rank in zip(results, expected, inputs, values, strict=True):
        assert torch.equal(bits(result), bits(wanted))
        assert torch.equal(bits(tensor), bits(by_rank[rank]))


ENTRY = st.tuples(
    st.lists(st.sampled_from([1, 2, 3, 7, 0]), max_size=3),
    st.sampled_from(DTYPES),
    st.tuples(*[st.sampled_from(LAYOUTS)] * 3),  # ranks needn't agree on the layout
)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(entries=st.lists(ENTRY, max_size=8), use_out=st.booleans(), staging=st.sampled_from([2**20, 300, 3]))
def test_any_list_is_gathered_bit_for_bit(ranks, entries, use_out, staging):
    ranks.run(gather_entries, entries, use_out, staging)


@pytest.mark.parametrize("staging", [2**20, 3], ids=["packed", "direct"])
def test_every_dtype_in_every_layout(ranks, staging):
    entries = [([3, 5], dtype, [layout, "contiguous", layout]) for dtype in DTYPES for layout in LAYOUTS]
    ranks.run(gather_entries, entries, True, staging)


def test_large_and_small_tensors_together(ranks):
    layouts = ["transposed", "contiguous", "in place"]
    entries = [
        ([701, 1003], torch.float32, layouts),
        ([], torch.int64, layouts),
        ([0, 4], torch.bool, layouts),
    ]
    entries += [([n, 3], torch.bfloat16, layouts) for n in (1, 300_000, 77, 5)]
    ranks.run(gather_entries, entries, True, 2**20)


@pytest.mark.parametrize("layout", ["contiguous", "in place"])
def test_sizes_around_the_end_of_a_piece(ranks, layout):
    sizes = [2 * channel._PIECE_BYTES + extra for extra in (-1, 0, 1)]
    ranks.run(gather_entries, [([size], torch.uint8, [layout] * 3) for size in sizes], True, 2**20)


@pytest.mark.parametrize("few_ranks", [0, 4], ids=["by torch", "by address"])
def test_both_ways_of_unpacking_are_exact_and_seen_by_autograd(ranks, few_ranks):
    entries = [(shape, dtype, ["contiguous"] * 3) for dtype in DTYPES for shape in ([3, 5], [], [7])]

    def gather(rank, world_size):
        shards = [torch.ones(2, device=rank_device())] * 2
        out = all_gather_many(shards)
        loss = (out[0] * torch.ones_like(out[0], requires_grad=True)).sum()
        with mock.patch.object(packing, "_FEW_RANKS", few_ranks):
            gather_entries(rank, world_size, entries, True, 2**20)
            all_gather_many(shards, out=out)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    ranks.run(gather)


def test_a_float32_adapter_after_bf16_weights_keeps_its_dtype_and_values(ranks):
    def gather(rank, world_size):
        workload = Workload([64, 64, 8, 8], [torch.bfloat16, torch.float32] * 2, rank_device())
        return workload.wrong_outputs(all_gather_many), [t.dtype for t in all_gather_many(workload.shards)]

    assert ranks.run(gather) == [([], [torch.bfloat16, torch.float32] * 2)] * ranks.world_size


def test_a_column_arrives_as_a_column_not_as_the_neighbouring_memory(ranks):
    def gather(rank, world_size):
        matrix = torch.arange(9, device=rank_device()).view(3, 3) + 10 * rank
        return all_gather_many([matrix[:, 0]])[0].tolist()

    expected = [10 * rank + value for rank in range(ranks.world_size) for value in (0, 3, 6)]
    assert ranks.run(gather) == [expected] * ranks.world_size


def test_an_empty_list_gives_an_empty_list(ranks):
    results = ranks.run(lambda rank, world_size: (all_gather_many([]), all_gather_many((), out=[])))
    assert results == [([], [])] * ranks.world_size


def test_parameters_come_from_a_generator_and_results_are_ordinary_tensors(ranks):
    def gather(rank, world_size):
        layer = torch.nn.Linear(300, 300, device=rank_device())
        weight, bias = all_gather_many(layer.parameters())
        assert torch.equal(weight.chunk(world_size)[rank], layer.weight)
        assert type(bias) is torch.Tensor and not bias.requires_grad and not bias.is_inference()
        weight.untyped_storage().resize_(0)  # as a sharded job frees it
        layer.weight.untyped_storage().resize_(0)

    ranks.run(gather)


@pytest.mark.parametrize("numel", [4, 100_000])
def test_outputs_may_be_parameters_or_inference_tensors(ranks, numel):
    def gather(rank, world_size):
        shard = torch.full((numel,), float(rank), device=rank_device())
        with torch.inference_mode():
            inference = shard.new_empty(world_size * numel)
        out = [inference, torch.nn.Parameter(shard.new_empty(world_size * numel))]
        return [output[::numel].tolist() for output in all_gather_many([shard, shard], out=out)]

    assert ranks.run(gather)[0] == [list(range(ranks.world_size))] * 2


def test_subgroups_gather_without_the_other_ranks(ranks):
    def gather(rank, world_size):
        members = [[world_size - 2, world_size - 1], [0]]
        tensors = [torch.tensor(rank, device=rank_device()), torch.tensor([-rank], device=rank_device())]
        results = []
        for group, group_ranks in zip([dist.new_group(m) for m in members], members, strict=True):
            if rank in group_ranks:
                results.append([result.tolist() for result in all_gather_many(tensors, group=group)])
            else:
                with pytest.raises(ValueError, match=f"rank {rank} is not a member"):
                    all_gather_many(tensors, group=group)
        return results

    results, last = ranks.run(gather), ranks.world_size - 1
    assert results[last] == [[[last - 1, last], [1 - last, -last]]]
    assert results[0][-1] == [[0], [0]]


def test_each_route_is_the_one_under_test(ranks, route):
    def describe(rank, world_size):
        all_gather_many([torch.ones(1, device=rank_device())])
        channel = channel_of(dist.group.WORLD)
        return type(channel._link).__name__, channel.shares_card

    link = "GlooLink" if route in ("gloo-link", "nccl-own-cards") else "SocketLink"
    shares_card = {"nccl-shared-card": ranks.shares_card, "nccl-own-cards": False}.get(route)
    assert ranks.run(describe)[0] == (link, shares_card)
