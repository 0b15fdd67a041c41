"""Which parameters a patched model has."""

import gc

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from gradpatch import GradPatchError
from support.pool import on_reused_ranks
from support.reference import (
    WIDTH,
    loss_of,
    patched_layers,
    train,
)


def test_a_module_whose_named_parameters_takes_only_keywords():
    class Own(nn.Linear):
        def named_parameters(self, **options):
            return super().named_parameters(**options)

    model = gradpatch.patch(nn.Sequential(Own(1, 1)))
    model[0].bias.sum().backward()
    assert gradpatch.report(model).missing == ["0.weight"]
    gradpatch.unpatch(model)


def test_a_new_parameter_is_named_after_the_wrapper_was_given_the_inner_module():
    def work(rank):
        model = gradpatch.patch(DistributedDataParallel(nn.Sequential(nn.Linear(1, 1))))
        model.module = model.module[0]
        gc.collect()
        model.module.extra = nn.Parameter(torch.ones(1))
        with pytest.raises(gradpatch.GradPatchError, match="extra"):
            model(torch.ones(1))

    on_reused_ranks(work)


def replace_layer(module):
    torch.manual_seed(1)
    module.a = nn.Linear(WIDTH, WIDTH)


def add_to_a_leaf(module):
    module.a[1].gain = nn.Parameter(torch.ones(1))


def assign_state(module):
    module.load_state_dict({name: value.clone() for name, value in module.state_dict().items()}, assign=True)


@pytest.mark.parametrize(
    ("change", "words"),
    [(replace_layer, "replaced"), (add_to_a_leaf, "added"), (assign_state, "replaced"), (nn.Module.double, "recast")],
)
def test_a_changed_parameter_is_named_and_patching_again_cures_it(change, words):
    def work(rank):
        model, optimizer = patched_layers()
        train(model, optimizer, rank)
        change(model.module)
        with pytest.raises(GradPatchError, match=f"{words}.*patch"):
            loss_of(model, "ta", rank)
        gradpatch.patch(model)
        train(model, torch.optim.SGD(model.parameters(), lr=0.1), rank)

    on_reused_ranks(work)


def test_a_frozen_newcomer_is_named_when_it_is_unfrozen():
    def work(rank):
        model, _ = patched_layers()
        model.module.extra = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        loss_of(model, "ta", rank).backward()
        model.module.extra.requires_grad_(True)
        with pytest.raises(GradPatchError, match=r"'extra\.weight'"):
            loss_of(model, "ta", rank)

    on_reused_ranks(work)


def test_a_recast_that_keeps_its_memory():
    def work(rank):
        model, optimizer = patched_layers()
        train(model, optimizer, rank)
        for parameter in model.module.a.parameters():
            values = parameter.data
            parameter.data = values.double()
            parameter.data = values
        train(model, optimizer, rank)

    on_reused_ranks(work)


@pytest.mark.parametrize("change", [nn.Module.bfloat16, lambda part: part.to(torch.float64)])
def test_a_frozen_part_may_be_cast_until_it_is_unfrozen(change):
    def work(rank):
        model, optimizer = patched_layers(compare_every=1)
        train(model, optimizer, rank)
        optimizer.zero_grad()
        change(model.module.c.requires_grad_(False))
        train(model, optimizer, rank, names="tab")
        model.module.c.requires_grad_(True)
        for _ in range(2):
            with pytest.raises(GradPatchError, match=r"'c\.0\.weight'.* was recast"):
                loss_of(model, "ta", rank)

    on_reused_ranks(work)
