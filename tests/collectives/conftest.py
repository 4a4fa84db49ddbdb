import tempfile

import pytest
import torch.distributed as dist

from streamschool import Ranks
from streamschool.collectives.channel import channel_of

GPU = pytest.mark.gpu


@pytest.fixture(
    scope="package",
    params=[
        "sockets",
        "gloo-link",
        pytest.param("gloo-cuda", marks=GPU),
        pytest.param("nccl-shared-card", marks=GPU),
        pytest.param("nccl-own-cards", marks=GPU),
    ],
)
def route(request):
    return request.param


@pytest.fixture(scope="package")
def warm_ranks(route):
    on_cpu = route in ("sockets", "gloo-link")
    backend = "nccl" if "nccl" in route else "gloo"
    with Ranks(3 if on_cpu else 2, device="cpu" if on_cpu else "cuda", backend=backend, timeout=30) as ranks:
        yield ranks


@pytest.fixture
def ranks(warm_ranks, route, tmp_path_factory):
    """Ranks on each route that the bytes can take."""
    folder = str(tmp_path_factory.mktemp("t" * 110))

    def act_as_if_on_different_machines(rank, world_size):
        tempfile.tempdir = folder  # no socket has room for such a path
        if route == "nccl-own-cards":
            channel_of(dist.group.WORLD).shares_card = False

    if route in ("gloo-link", "nccl-own-cards"):
        warm_ranks.run(act_as_if_on_different_machines)
    return warm_ranks
