"""A `no_grad` pass inside autocast. On torch 2.11 and later these pass without the cure; CI runs them on 2.4 too."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradpatch
from support.reference import WIDTH, Layers, Training, gradients_of, size_of


def bfloat16(cache):
    return torch.autocast("cpu", dtype=torch.bfloat16, cache_enabled=None if cache else False)


def against_target(function, x):
    with torch.no_grad():
        target = function(x.flip(0))
    return size_of((function(x) - target).float())


def inside_forward(model, module, x, cache):
    with bfloat16(cache):
        return model(lambda m: against_target(m.a, x))


def around_the_model(model, module, x, cache):
    with bfloat16(cache):
        return against_target(lambda x: model(Layers.through, "ab", x), x)


def past_the_model(model, module, x, cache):
    with bfloat16(cache):
        with torch.no_grad():
            target = F.linear(x, module.a[0].weight)
        return size_of((model(Layers.through, "ab", x) - target).float())


def functional(model, module, x, cache):
    with bfloat16(cache):
        return model(lambda m: against_target(lambda x: F.linear(x, m.a[0].weight), x))


def autocast_inside_forward(model, module, x, cache):
    def route(m):
        with bfloat16(cache):
            return against_target(lambda x: F.linear(x, m.a[0].weight), x)

    return model(route)


def autocast_as_decorator(model, module, x, cache):
    return model(bfloat16(cache)(lambda m: against_target(m.a, x)))


def reentrant_checkpoint_then_plain(model, module, x, cache):
    with bfloat16(cache):
        return size_of(model(lambda m: m.a(checkpoint(m.a, m.b(x), use_reentrant=True))).float())


SPELLINGS = [
    inside_forward,
    around_the_model,
    past_the_model,
    functional,
    autocast_inside_forward,
    autocast_as_decorator,
    reentrant_checkpoint_then_plain,
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_one_process(spelling):
    plain, x = Layers("a b"), torch.randn(3, WIDTH)
    model = gradpatch.patch(copy.deepcopy(plain))
    spelling(plain, plain, x, cache=False).backward()
    spelling(model, model, x, cache=True).backward()
    gradpatch.unpatch(model)
    assert plain.a[0].weight.grad.abs().sum() > 0
    assert_close(gradients_of(model), gradients_of(plain), rtol=1e-2, atol=1e-3)
    assert torch.is_autocast_cache_enabled()


@pytest.mark.parametrize("spelling", [inside_forward, around_the_model, functional])
def test_two_ranks(spelling):
    def step(turn):
        turn.backward(spelling(turn.model, turn.module, turn.batch(), cache=turn.distributed))

    Training(Layers("a b"), step, dtype=torch.float32, tolerance=1e-2, steps=4).check()


def test_the_cache_is_restored_after_an_exception():
    model = gradpatch.patch(Layers("a"))
    with pytest.raises(ZeroDivisionError):
        model(lambda m: 1 / 0)
    gradpatch.unpatch(model)
    assert torch.is_autocast_cache_enabled()
