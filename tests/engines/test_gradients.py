"""Each loop of the catalogue must give one process's gradients, in both averages."""

import pytest

from support.loops import CATALOGUE
from support.reference import AVERAGES, Layers, Training, one_head_each


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("name", CATALOGUE)
def test_loop(name, average):
    CATALOGUE[name]().check(average)


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("flag", ["find_unused_parameters", "static_graph", "gradient_as_bucket_view"])
def test_ddp_flags_make_no_difference(flag, set_to_none):
    Training(Layers("t a b c"), one_head_each, ddp={flag: True}, set_to_none=set_to_none).check("contributors")
