import operator
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from typing_extensions import deprecated

from streamschool.trace.frames import (
    Origin,
    attribute_name,
    current_site,
    origin_of,
    origin_of_frame,
    variable_name,
)
from streamschool.trace.log import Log
from streamschool.trace.model import Provenance
from streamschool.trace.steps import Role


def user_source(frame=None):
    return current_site(frame or sys._getframe(1)).source


def test_the_source_is_the_innermost_line_outside_torch():
    found = []
    module = torch.nn.Identity()
    module.forward = user_source  # called from torch's own frames
    found.append(module())
    assert (found[0].file, found[0].text) == (__file__, "found.append(module())")


def test_lines_of_one_function_are_told_apart():
    first = user_source()
    second = user_source()
    assert second.line == first.line + 1


def test_a_telling_name_beats_an_inner_plain_one():
    def helper(stream):
        return variable_name(lambda value: value is stream)

    comm_stream = object()
    assert helper(comm_stream) == "comm_stream"


def test_attributes_and_list_items_are_names_too():
    class Prefetcher:
        def name_of(self, wanted_id):
            return variable_name(lambda value: id(value) == wanted_id)

    prefetcher, experts = Prefetcher(), [object(), object()]
    prefetcher.copy_stream = object()
    assert prefetcher.name_of(id(prefetcher.copy_stream)) == "copy_stream"
    assert prefetcher.name_of(id(experts[1])) == "experts[1]"


def test_a_private_attribute_is_named_as_its_class_spells_it():
    class Coordinator:
        def __init__(self):
            self.__allgather_stream, self.__stream, self._copy__stream = object(), object(), object()

        def names(self):
            return [attribute_name(partial(operator.is_, value)) for value in vars(self).values()]

    assert Coordinator().names() == ["allgather_stream", None, "copy__stream"]


def test_looking_for_a_name_keeps_no_tensor_alive():
    tensor = torch.ones(1)
    reference = weakref.ref(tensor)
    variable_name(lambda value: False)
    del tensor
    assert reference() is None


def test_lane_names_are_unique():
    log = Log(Provenance.SIMULATED, "")
    names = [
        log.lane(key, "cuda:0", name, Role.SIDE).name
        for key, name in [(1, "s"), (2, "s"), (1, "x"), (3, "host")]
    ]
    assert names == ["s", "s 2", "s", "host 2"]


def test_an_instruction_without_a_line_takes_the_one_before():
    def jumps_back():
        return None

    code = jumps_back.__code__
    frame = SimpleNamespace(
        f_trace=None, f_code=code, f_globals=globals(), f_lasti=len(code.co_code) - 2, f_lineno=None
    )
    assert user_source(frame).text == "return None"


def test_wrappers_and_numpy_are_not_the_users_code():
    found = []

    class Lazy:
        __array__ = staticmethod(partial(note, found))

    with pytest.warns(DeprecationWarning, match="old"):
        deprecated("old")(note)(found)
    np.mean(Lazy())
    assert [source.text for source in found] == ['deprecated("old")(note)(found)', "np.mean(Lazy())"]


def note(found, *args, **kwargs):
    found.append(user_source(sys._getframe(1)))
    return np.zeros(1)


@pytest.mark.parametrize(
    ("file", "origin"),
    [
        ("/home/a/queue.py", Origin.OWN),
        ("/home/a/torch/train.py", Origin.OWN),
        ("Cell In[3]", Origin.OWN),
        ("/opt/lib/python3.12/site-packages/timm/data/loader.py", Origin.LIBRARY),
        ("/usr/lib/python3/dist-packages/torch/nn/functional.py", Origin.TORCH),
        ("C:\\env\\Lib\\site-packages\\torch\\optim\\sgd.py", Origin.TORCH),
        (torch.nn.functional.__file__, Origin.TORCH),
        ("/opt/lib/python3.12/threading.py", Origin.MACHINERY),
        ("<frozen runpy>", Origin.MACHINERY),
        (current_site.__code__.co_filename, Origin.MACHINERY),
    ],
)
def test_a_path_says_whose_code_it_is(file, origin):
    assert origin_of(file) is origin


def test_generated_code_without_a_module_belongs_to_its_caller():
    generated = eval(
        "lambda: origin_of_frame(sys._getframe())", {"origin_of_frame": origin_of_frame, "sys": sys}
    )
    assert generated() is Origin.OWN
    with ThreadPoolExecutor() as pool:
        assert pool.submit(generated).result() is Origin.MACHINERY


def test_what_a_kernels_threads_run_is_a_library_wherever_it_is_installed(tmp_path):
    (tmp_path / "tornado").mkdir()
    (file := tmp_path / "tornado/__init__.py").touch()
    code = f"from streamschool.trace.frames import origin_of; print(origin_of({str(file)!r}).name)"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True) == "LIBRARY\n"
