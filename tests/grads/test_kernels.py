"""Kernels that add into `.grad` through its memory. They bump no version, and give autograd no gradient."""

import contextlib

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from support.loops import KernelScale, Swallow
from support.pool import on_reused_ranks
from support.reference import AVERAGES, SMALL_BUCKETS, WIDTH, Layers, Training, size_of


def with_a_scale():
    return Layers("t", scale=nn.Parameter(torch.ones(WIDTH)))


def test_a_second_pass_adds_the_average():
    def work(rank):
        model = gradpatch.patch(DistributedDataParallel(Layers("", scale=nn.Parameter(torch.ones(1)))))
        for _ in range(2):
            model(lambda m: KernelScale.apply(torch.full((1, 1), 1.0 + 2 * rank), m.scale)).sum().backward()
        return model.module.scale.grad.item()

    assert on_reused_ranks(work) == [4, 4]


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("local", [[False], [False, False], [True, False], [False, True, False]], ids=str)
def test_only_the_ranks_whose_kernel_ran_count(local, set_to_none, average):
    def step(turn):
        def route(m, x):
            apply = turn.random.choice([KernelScale.apply, lambda x, scale: x * Swallow.apply(scale), lambda x, _: x])
            return apply(m.t(x), m.scale)

        for no_sync in local:
            with turn.no_sync() if no_sync else contextlib.nullcontext():
                turn.backward(size_of(turn.model(route, turn.batch())))

    Training(with_a_scale(), step, set_to_none=set_to_none, ddp=SMALL_BUCKETS, steps=12).check(average)


def test_a_gradient_of_zeros_that_a_kernel_creates_counts():
    def step(turn):
        with turn.no_sync():
            scaled = turn.model(lambda m, x: KernelScale.apply(m.t(x), m.scale), turn.batch())
            turn.backward(size_of(scaled) * turn.rank)
        turn.backward(turn.loss("t"))

    Training(with_a_scale(), step, steps=3).check("contributors")


def test_a_gradient_that_is_kept_across_a_step_is_no_kernels():
    def work(rank):
        module = Layers("", scale=nn.Parameter(torch.ones(1)))
        model = gradpatch.patch(DistributedDataParallel(module), average="contributors")
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for cut in (torch.clone, Swallow.apply if rank else torch.clone):
            model(lambda m, cut=cut: cut(m.scale)).sum().backward()
            optimizer.step()
        return module.scale.grad.item()

    assert on_reused_ranks(work) == [2, 2]
