"""`sync_on="backward"`: every backward outside `no_sync()` is synchronised, with or without the wrapper's forward."""

import pytest
import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradpatch
from support.loops import reentrant
from support.pool import on_reused_ranks
from support.reference import (
    AVERAGES,
    SMALL_BUCKETS,
    WIDTH,
    Layers,
    Training,
    gradients_of,
    loss_of,
    mean_gradients,
    one_head_each,
    patched_layers,
    size_of,
)


def bypassing_loss(turn):
    return size_of(turn.module.through(["t", "norm", turn.random.choice("abc")], turn.batch()))


def past_the_wrapper(turn):
    turn.backward(bypassing_loss(turn))


def past_the_wrapper_with_accumulation(turn):
    with turn.no_sync():
        past_the_wrapper(turn)
    past_the_wrapper(turn)
    past_the_wrapper(turn)


def past_the_wrapper_in_checkpoints(turn):
    head = getattr(turn.module, turn.random.choice("ab"))
    turn.backward(size_of(reentrant(head, reentrant(turn.module.t, turn.batch().requires_grad_()))))


def past_the_wrapper_with_dropped_batches(turn):
    turn.backward(None, explicit=True) if turn.chance(0.4) else past_the_wrapper(turn)


def only_the_forward_under_no_sync(turn):
    with turn.no_sync():
        loss = turn.loss("t" + turn.random.choice("ab"))
    turn.backward(loss)


def a_second_backward_on_the_weights(turn):
    one_head_each(turn)
    turn.backward(size_of(turn.module.a[0].weight) * turn.random.random())


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize(
    "step",
    [
        past_the_wrapper,
        past_the_wrapper_with_accumulation,
        past_the_wrapper_in_checkpoints,
        past_the_wrapper_with_dropped_batches,
        only_the_forward_under_no_sync,
        a_second_backward_on_the_weights,
    ],
)
def test_loop(step, average):
    module = Layers("t a b c", norm=nn.BatchNorm1d(WIDTH))
    Training(module, step, ddp=SMALL_BUCKETS, options={"sync_on": "backward"}).check(average)


def test_the_default_takes_such_a_loss_through_gradpatch_backward_also_with_buffers():
    module = Layers("t a b c", norm=nn.BatchNorm1d(WIDTH))
    Training(module, lambda turn: turn.backward(bypassing_loss(turn), explicit=True)).check()


@pytest.mark.parametrize("through_wrapper", [False, True])
def test_a_rank_that_skips_everything_and_steps_takes_part(through_wrapper):
    def work(rank):
        module = Layers("t a", norm=nn.BatchNorm1d(WIDTH))
        model = gradpatch.patch(DistributedDataParallel(module), sync_on="backward")
        optimizer, runner = torch.optim.SGD(model.parameters()), model if through_wrapper else module
        loss_of(runner, "t", 0).backward()
        for step in range(4):
            optimizer.zero_grad()
            want = mean_gradients(model.module, [("ta", step)], divisor=2)
            if rank == step % 2:
                loss_of(runner, "ta", step).backward()
            optimizer.step()
            assert_close(gradients_of(model.module), want)

    on_reused_ranks(work)


def test_a_comm_hook_is_used_and_autograd_grad_stays_local():
    def work(rank):
        model, calls = patched_layers("t", sync_on="backward")[0], []
        model.register_comm_hook(None, lambda state, bucket: calls.append(1) or allreduce_hook(None, bucket))
        if rank == 0:
            torch.autograd.grad(loss_of(model.module, "t", 0), list(model.parameters()))
        loss_of(model.module, "t", rank).backward()
        assert_close(gradients_of(model.module), mean_gradients(model.module, [("t", 0), ("t", 1)]))
        return calls

    assert on_reused_ranks(work) == [[1], [1]]


def test_only_the_newest_wrapper_of_a_module_averages():
    def work(rank):
        first, _ = patched_layers("t", sync_on="backward")
        second = DistributedDataParallel(first.module)
        loss_of(second.module, "t", rank).backward()
        assert_close(gradients_of(second.module), mean_gradients(second.module, [("t", 0), ("t", 1)]))
        return gradpatch.report(second).syncs

    assert on_reused_ranks(work) == [1, 1]
