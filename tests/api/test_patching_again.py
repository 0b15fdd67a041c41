"""A patch that changes in mid-run: other options, another process group, or a wrapper that is hard to find."""

import gc

import pytest
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradpatch
from gradpatch import GradPatchError
from support.pool import on_reused_ranks
from support.ranks import on_ranks
from support.reference import Layers, gradients_of, loss_of, mean_gradients, patched_layers


def assert_next_step_averages(model, rank, ranks=(0, 1)):
    model.zero_grad()
    want = mean_gradients(model.module, [("t" + "abc"[one], one) for one in ranks])
    loss_of(model, "t" + "abc"[rank], rank).backward()
    assert_close(gradients_of(model.module), want)


@pytest.mark.parametrize("option", [{"average": "contributors"}, {"overlap": False}])
def test_an_option_that_changes_on_one_rank_only_is_refused_on_all(option):
    def work(rank):
        model, _ = patched_layers()
        assert_next_step_averages(model, rank)
        with pytest.raises(GradPatchError, match=f"{next(iter(option))}=.* on rank 0 and .* on rank 1"):
            gradpatch.patch(model, **(option if rank else {}))
        assert_next_step_averages(model, rank)

    on_ranks(work, group_timeout=5)


def test_the_average_follows_a_new_process_group():
    def work(rank):
        model, _ = patched_layers()
        for _ in range(2):
            assert_next_step_averages(model, rank, range(3))
        survivors = dist.new_group([0, 1])
        if rank < 2:
            model._update_process_group(survivors)
            for _ in range(3):
                assert_next_step_averages(model, rank)

    on_ranks(work, 3, group_timeout=10)


def test_the_wrapper_of_an_inner_module_is_found_after_gc_freeze():
    def work(rank):
        model = DistributedDataParallel(Layers("t a b c"))
        gc.freeze()
        gradpatch.patch(model.module)
        for _ in range(2):
            assert_next_step_averages(model, rank)

    on_ranks(work)


def test_patching_again_with_the_same_options_keeps_the_coverage():
    def work(rank):
        model, _ = patched_layers()
        assert_next_step_averages(model, rank)
        assert_next_step_averages(gradpatch.patch(model), rank)
        return gradpatch.report(model).syncs

    assert on_reused_ranks(work) == [2, 2]
