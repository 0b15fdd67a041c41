"""Which parameters a patched model has."""

import gc

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from support.pool import on_reused_ranks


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
