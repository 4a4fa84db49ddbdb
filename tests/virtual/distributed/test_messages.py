"""Which sends and receives pair up on the old NCCL group, and how its watched methods look."""

import pytest
import torch
import torch.distributed as dist

from streamschool import RankError, Ranks, check

IS_NEW = pytest.mark.skipif(torch.__version__ >= "2.15", reason="a real group is the new kind")


@pytest.fixture(params=["virtual", pytest.param("cuda", marks=[pytest.mark.gpu, IS_NEW])])
def ranks(request):
    with Ranks(2, request.param, env={"STREAMSCHOOL_VIRTUAL_NCCL": "nccl-legacy"}) as ranks:
        yield ranks


def relay(rank, world_size, eager, batching_ranks):
    group = None
    if not eager:
        dist.group.WORLD.bound_device_id = None
        group = dist.new_group()
    x, call = torch.full((2,), 7.0 - rank, device="cuda"), dist.irecv if rank else dist.isend
    if rank in batching_ranks:
        dist.batch_isend_irecv([dist.P2POp(call, x, 1 - rank, group)])[0].wait()
    else:
        call(x, 1 - rank, group).wait()
    return x[0].item()


@pytest.mark.parametrize(("eager", "batching_ranks"), [(True, [0]), (False, [0, 1]), (False, [])])
def test_messages_on_one_communicator_pair_up(ranks, eager, batching_ranks):
    assert ranks.run(relay, eager, batching_ranks) == [7, 7]


def test_without_device_id_a_batched_send_misses_an_unbatched_receive(ranks):
    ranks.timeout = 6 if ranks.device == "cuda" else 1
    with pytest.raises(RankError, match="timed out"):
        ranks.run(relay, False, [0])


def test_a_watched_method_keeps_its_name(ranks):
    def names(rank, world_size):
        def of_a_work():
            (work := dist.all_reduce(torch.ones(1, device="cuda"), async_op=True)).wait()
            methods = work.wait, work.get_future, dist.group.WORLD.allreduce, dist.Work.wait
            return [(method.__name__, method.__qualname__.rpartition(".")[2]) for method in methods]

        return of_a_work(), check(of_a_work).result

    expected = [(name, name) for name in ("wait", "get_future", "allreduce", "wait")]
    assert ranks.run(names) == [(expected, expected)] * 2
