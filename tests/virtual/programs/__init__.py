"""Small CUDA programs, each with the value or the error type that it gives on any GPU, real or virtual."""

import torch

PROGRAMS = {}


def gives(expected):
    def register(program):
        PROGRAMS[program.__name__] = program, expected
        return program

    return register


def stall():
    """Hold the current stream up for about 50 ms, which makes the outcome of a race certain."""
    torch.cuda._sleep(100_000_000)


def ready(value=0.0, size=4):
    """A GPU tensor that every stream can use at once."""
    tensor = torch.full((size,), value, device="cuda")
    torch.cuda.synchronize()
    return tensor


def first(tensor):
    torch.cuda.synchronize()
    return tensor.flatten()[0].item()
