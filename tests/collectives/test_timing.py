from unittest import mock

import pytest
import torch

from streamschool import Ranks, all_gather_many
from streamschool.collectives import Timing, Workload, time_methods, timing


@pytest.fixture(scope="module")
def pair():
    with Ranks(2, device="cpu") as ranks:
        yield ranks


def test_methods_take_turns_and_the_slowest_rank_counts_without_the_warm_up(pair):
    def run(rank, world_size):
        calls, clock = [], mock.Mock(now=0)
        clock.perf_counter = lambda: clock.now
        durations = {"a": iter([[99, 1, 8, 3], [99, 2, 4, 1]][rank]), "b": iter([99, 5, 5, 5])}

        def method(name):
            calls.append(name)
            clock.now += next(durations[name])

        with mock.patch.object(timing, "time", clock):
            timings = time_methods({"a": lambda: method("a"), "b": lambda: method("b")}, repeats=3)
        return "".join(calls), timings

    assert pair.run(run) == [("abbaabba", {"a": Timing((2, 8, 3), 2), "b": Timing((5, 5, 5), 2)})] * 2


def test_ranks_that_choose_different_counts_are_refused(pair):
    def run(rank, world_size):
        with pytest.raises(ValueError, match="must time the same"):
            time_methods({"a": print}, repeats=1 + rank)
        with pytest.raises(ValueError, match="repeats >= 1"):
            time_methods({"a": print}, repeats=0)

    pair.run(run)


def test_bandwidths_follow_nccl_tests():
    result = Timing((1.0, 2.0, 9.0), world_size=4)
    assert (result.median, result.quartiles) == (2, (1.5, 5.5))
    assert (result.algbw(800), result.busbw(800)) == (400, 300)


def test_a_workload_catches_a_method_that_does_nothing_or_swaps_the_ranks(pair):
    def swapped(shards, outputs):
        all_gather_many(shards, outputs)
        outputs[1].copy_(outputs[1].roll(len(shards[1]), 0))

    def run(rank, world_size):
        workload = Workload([5, (9000, 2), ()], torch.bfloat16, "cpu")
        with pytest.raises(ValueError, match=r"lazy gave wrong values in outputs \[0, 1, 2\]"):
            workload.time({"right": all_gather_many, "lazy": lambda shards, outputs: None}, repeats=1)
        return workload.wrong_outputs(swapped), workload.gathered_bytes

    assert pair.run(run) == [([1], 2 * 18006 * 2)] * 2
