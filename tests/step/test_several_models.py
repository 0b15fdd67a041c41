"""Several wrappers in one backward, on one group or on several."""

import contextlib
import copy
import gc

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradpatch
from support.pool import on_reused_ranks
from support.ranks import assert_replicas_equal, on_ranks
from support.reference import (
    AVERAGES,
    WIDTH,
    Layers,
    Training,
    loss_of,
    one_head_each,
    patched_layers,
    size_of,
)
from support.several_models import (
    adversarial,
    each_rank_runs_another,
    first_cut_off_on_some_ranks,
    last_pass_misses_what_no_sync_accumulated,
    one_rank_drops_both,
    pair,
    reached_in_any_order,
    sharing_pair,
    with_buffers,
    wrap_each,
)


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize(
    "step",
    [
        reached_in_any_order,
        first_cut_off_on_some_ranks,
        each_rank_runs_another,
        adversarial,
        last_pass_misses_what_no_sync_accumulated,
        one_rank_drops_both,
    ],
)
def test_two_wrappers(step, average):
    Training(pair(), step, wrap=wrap_each, ranks=3).check(average)


@pytest.mark.parametrize("step", [reached_in_any_order, first_cut_off_on_some_ranks])
def test_a_group_for_each_wrapper(step):
    def wrap(modules, options):
        return wrap_each(modules, options, (dist.new_group(), dist.new_group()))

    Training(pair(), step, wrap=wrap).check("contributors")


@pytest.mark.parametrize("average", AVERAGES)
def test_wrappers_that_share_a_layer(average):
    Training(sharing_pair(), first_cut_off_on_some_ranks, wrap=wrap_each).check(average)


@pytest.mark.parametrize("average", AVERAGES)
def test_wrappers_that_share_a_large_layer_that_one_rank_uses(average):
    def step(turn):
        names = ["t", "large"] if turn.rank == turn.step % 3 else ["t"]
        turn.backward(sum(size_of(model(Layers.through, names, turn.batch())) for model in turn.model))

    modules = pair()
    modules[0].large = modules[1].large = nn.Linear(WIDTH, 33_000)  # Large enough to be broadcast.
    Training(modules, step, ranks=3, steps=4, wrap=wrap_each).check(average)


@pytest.mark.parametrize("first_has_a_loss", [False, True])
def test_a_local_pass_reaches_a_layer_of_an_armed_wrapper_on_one_rank(first_has_a_loss):
    def step(turn):
        first, second = turn.model
        earlier = size_of(first(Layers.through, "ta", turn.batch()))
        with second.no_sync() if turn.distributed else contextlib.nullcontext():
            size_of(second(Layers.through, "tb" if turn.rank else "b", turn.batch())).backward()
        loss = size_of(second(Layers.through, "tb", turn.batch()))
        turn.backward(loss + earlier if first_has_a_loss else loss)

    Training(sharing_pair(), step, steps=4, wrap=wrap_each).check()


def test_join_refuses_to_shrink_what_another_wrapper_has_averaged():
    def work(rank):
        models = wrap_each(sharing_pair(), {})
        optimizer = torch.optim.SGD(models.parameters(), lr=0.1)
        with pytest.raises(gradpatch.GradPatchError, match="two wrappers that share"), Join(list(models)):
            for _ in range(1 + rank):
                optimizer.zero_grad()
                for model in models:
                    loss_of(model, "ta", rank).backward()
                optimizer.step()

    on_reused_ranks(work)


def test_join_and_zero_beside_an_idle_wrapper_that_shares_a_layer():
    def work(rank):
        _, model = models = wrap_each(sharing_pair(), {})
        plain = copy.deepcopy(model.module)
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, lr=0.1)
        with Join([model, zero]):
            for step in range(1 + 3 * rank):
                zero.zero_grad()
                loss_of(model, "tb", 2 * step + rank).backward()
                zero.step()
        optimizer = torch.optim.SGD(plain.parameters(), lr=0.1)
        for step in range(4):
            optimizer.zero_grad()
            for active in [1] if step else [0, 1]:
                (loss_of(plain, "tb", 2 * step + active) / 2).backward()
            optimizer.step()
        assert_close(model.module.state_dict(), plain.state_dict())
        assert_replicas_equal(models)

    on_reused_ranks(work)


@pytest.mark.parametrize("passes", [1, 2])
def test_skipped_forwards_after_a_backward_that_missed_a_model_with_buffers(passes):
    def step(turn):
        for number in range(passes):
            if turn.rank and (passes * turn.step + number) % 2:
                turn.backward(None, explicit=True)
            else:
                code = turn.model[0](Layers.through, "ta", turn.batch())
                turn.backward(size_of(turn.model[1](Layers.through, "tb", code.detach())))

    Training(with_buffers(pair()), step, steps=4, wrap=wrap_each).check()


@pytest.mark.parametrize("accumulated", [False, True])
def test_a_generators_forward_still_counts_after_its_critics_step(accumulated):
    def work(rank):
        generator, critic = models = wrap_each(with_buffers(sharing_pair()), {})
        optimizers = [torch.optim.SGD(model.parameters(), lr=0.1) for model in models]
        for _ in range(3):
            models.zero_grad()
            if accumulated:
                with generator.no_sync():
                    loss_of(generator, "b", rank).backward()
            fake = generator(Layers.through, "a", torch.ones(3, WIDTH) + rank)
            size_of(critic(Layers.through, "tb", fake.detach())).backward()
            optimizers[1].step()
            gradpatch.backward([generator, critic], None if rank else size_of(critic(Layers.through, "tb", fake)))
            assert generator.module.a[0].weight.grad.any()
            optimizers[0].step()
        assert_replicas_equal(models)

    on_reused_ranks(work)


def test_sub_groups_leave_new_group_working():
    training = Training(Layers("t a b c"), one_head_each)

    def work(rank):
        group = dist.new_group([0, 2])
        if rank != 1:
            training.check_rank(rank // 2, "contributors", group)
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group())
        return total.item()

    assert on_reused_ranks(work, 3) == [3, 3, 3]


@pytest.mark.parametrize("own_group", [False, True])
def test_one_rank_runs_a_wrapper_that_no_backward_reaches(own_group):
    def work(rank):
        torch.manual_seed(0)
        models = wrap_each(pair(), {}, (None, dist.new_group() if own_group else None))
        optimizer = torch.optim.SGD(models.parameters(), lr=0.1)
        for step in range(4):
            optimizer.zero_grad()
            if (rank, step) == (0, 2):
                loss_of(models[1], "t", step)
            loss_of(models[0], "ta", rank).backward()
            optimizer.step()
        assert_replicas_equal(models)

    on_ranks(work, group_timeout=10)


def test_a_model_freed_on_one_rank_first():
    def work(rank):
        (old, _), (model, optimizer) = patched_layers(), patched_layers()
        loss_of(old, "ta", rank).backward()
        for step in range(6):
            if step == 2 + 2 * rank:
                old = None
                gc.collect()
            optimizer.zero_grad()
            loss_of(model, "t" + "ab"[rank], step).backward()
            optimizer.step()
        assert_replicas_equal(model)

    on_reused_ranks(work)


def test_a_second_wrapper_takes_over_from_the_first():
    def work(rank):
        first, optimizer = patched_layers()
        loss_of(first, "ta", rank)  # Left armed, as after an evaluation with grad enabled.
        second = DistributedDataParallel(first.module)
        for step in range(4):
            optimizer.zero_grad()
            loss_of(second, "t" + "ab"[rank], step).backward()
            optimizer.step()
        assert_replicas_equal(second)

    on_reused_ranks(work)
