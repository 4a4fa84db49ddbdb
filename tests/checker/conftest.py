from contextlib import nullcontext

import pytest

import streamschool

DEVICES = ["virtual", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES)
def gpus(request):
    with streamschool.virtual_gpus(2) if request.param == "virtual" else nullcontext():
        yield


@pytest.fixture(scope="module", params=DEVICES)
def device(request):
    return request.param
