"""The public calls on which the adapters are built."""

import gc
import weakref
from dataclasses import astuple

import pytest
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradpatch
from support.pool import on_reused_ranks
from support.reference import Layers, gradients_of, loss_of, mean_gradients
from support.several_models import pair, with_buffers, wrap_each


def test_status_through_a_step():
    def work(rank):
        module, seen = Layers("t"), []

        def look():
            seen.append(astuple(gradpatch.status(module)))

        look()
        gradpatch.patch(module)
        look()
        model = DistributedDataParallel(module)
        with model.no_sync():
            loss_of(model, "t", rank).backward()
        look()
        loss = loss_of(model, "t", rank)
        look()
        loss.backward()
        look()
        gradpatch.unpatch(model)
        look()
        return ["".join(letter for letter, holds in zip("pwa", status) if holds) for status in seen]

    assert on_reused_ranks(work) == [["", "p", "pw", "pwa", "pw", ""]] * 2


def test_drop_batch_joins_the_backward_of_the_model_that_was_run():
    def work(rank):
        models = wrap_each(with_buffers(pair()), {})
        for model in [*models, *models]:
            models.zero_grad()
            want = mean_gradients(model.module, [("ta", 0)], divisor=2)
            loss = loss_of(model, "ta", rank)
            assert gradpatch.drop_batch(list(models)) if rank else gradpatch.backward(model, loss)
            assert_close(gradients_of(model.module), want)
        return [gradpatch.report(model).syncs for model in models]

    assert on_reused_ranks(work) == [[2, 2]] * 2


def test_run_coverage_outlives_its_models():
    coverage, models = gradpatch.RunCoverage(), [gradpatch.patch(Layers("t a")) for _ in range(2)]
    assert not coverage
    for model, names in zip(models, ["t", "ta"]):
        coverage.add(model)
        loss_of(model, names, 0).backward()
    weight = weakref.ref(gradpatch.unpatch(models[0]).t[0].weight)
    del models, model
    gc.collect()
    assert weight() is None
    assert {name: one.tensor_coverage for name, one in coverage.reports().items()} == {"Layers": 0.5, "Layers#2": 1}
    assert coverage.report().missing == ["Layers.a.0.weight", "Layers.a.0.bias"]


def test_run_coverage_needs_a_patched_model():
    with pytest.raises(gradpatch.GradPatchError, match="Linear is not patched"):
        gradpatch.RunCoverage().add(nn.Linear(1, 1))
