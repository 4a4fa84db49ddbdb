import pytest
import torch

from streamschool import virtual_gpus


@pytest.fixture(params=["virtual", pytest.param("cuda", marks=pytest.mark.gpu)])
def gpus(request):
    with virtual_gpus() if request.param == "virtual" else torch.cuda.device(0):
        yield request.param
