"""Looking at a tensor's values."""

import pytest
import torch

from gradpatch.grads.values import checksum, is_nonzero


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.complex64])
def test_a_checksum_depends_on_each_value_and_on_its_place(dtype):
    values = torch.arange(1, 7).to(dtype)
    others = [values.flip(0), values.roll(1), -values, torch.cat([values[:5], values[:1]])]
    assert checksum(values.clone()) == checksum(values)
    assert len({int(checksum(tensor)) for tensor in [values, *others]}) == 5


def test_a_checksum_ignores_the_memory_layout():
    values = torch.randn(3, 4)
    assert checksum(values.T.contiguous().T) == checksum(values)


def test_a_checksum_tells_distant_parts_apart():
    halves = torch.randn(2, 1 << 20)
    assert checksum(halves) != checksum(halves.flip(0))


def test_a_freed_gradient_is_not_read():
    gradient = torch.ones(4)
    assert is_nonzero(gradient[2:])
    gradient.untyped_storage().resize_(0)
    assert not is_nonzero(gradient)
