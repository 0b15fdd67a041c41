"""The user's own DDP comm hook on a patched model."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from gradpatch.hooks import MaskedAverageState, masked_average_hook
from support.collectives import record_collectives
from support.loops import CATALOGUE
from support.pool import on_reused_ranks
from support.ranks import assert_replicas_equal
from support.reference import AVERAGES, SMALL_BUCKETS, Layers, Training, loss_of, one_head_each, patched_layers


def with_hook(register, before=False):
    def wrap(module, options):
        model = DistributedDataParallel(module, **SMALL_BUCKETS)
        if before:
            register(model)
        gradpatch.patch(model, **options)
        if not before:
            register(model)
        return model

    return wrap


def fp16(model):
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)


def built_in_fp16(model):
    model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)


@pytest.mark.parametrize("before", [True, False])
@pytest.mark.parametrize("register", [fp16, built_in_fp16])
def test_compression_is_applied(register, before):
    def step(turn):
        one_head_each(turn)
        gradient = turn.module.t[0].weight.grad
        assert not turn.distributed or torch.equal(gradient, gradient.half().float())

    wrap = with_hook(register, before)
    Training(Layers("t a b c"), step, wrap=wrap, dtype=torch.float32, tolerance=3e-3).check("contributors")


def test_idle_parameters_do_not_travel_through_a_hook_that_keeps_no_state():
    def work(rank):
        model, _ = patched_layers()
        fp16(model)
        log = record_collectives()
        for step in range(4):
            log.clear()
            model.zero_grad()
            loss_of(model, "t" + "ab"[step % 2] * rank, rank).backward()
        return sum(elements for _, elements, dtype in log if dtype == torch.float16), model.module.c[0].bias.grad

    assert on_reused_ranks(work) == [(2 * 30, None)] * 2


@pytest.mark.parametrize("average", AVERAGES)
@pytest.mark.parametrize(
    "name",
    [
        "shared_layer_delivers_ever_more_often",
        "frozen_and_unfrozen",
        "dropped_batches",
        "sparse_on_one_rank_and_dense_on_another",
        "mixed_dtypes",
    ],
)
def test_a_hook_with_state_sees_steady_buckets(name, average):
    contents = {}

    def hook(state, bucket):
        keys = [id(parameter) for parameter in bucket.parameters()]
        assert contents.setdefault(bucket.index(), keys) == keys
        assert sum(gradient.numel() for gradient in bucket.gradients()) == bucket.buffer().numel()
        return default_hooks.allreduce_hook(None, bucket).then(lambda done: done.value().clone())

    training = CATALOGUE[name]()
    training.wrap = with_hook(lambda model: model.register_comm_hook(None, hook))
    training.check(average)


def test_a_hook_registered_in_mid_run_sees_every_gradient():
    def summing_hook(state, bucket):
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(lambda done: done.value()[0])

    def work(rank):
        model, _ = patched_layers(ddp=SMALL_BUCKETS)
        for step in range(6):
            if step == 3:
                model.register_comm_hook(None, summing_hook)
            model.zero_grad()
            (loss_of(model, "t", 0) + (model.module.c[0].bias.sum() if step == 5 else 0)).backward()
        return model.module.c[0].bias.grad.tolist()

    assert on_reused_ranks(work) == [[2.0] * 5] * 2


@pytest.mark.parametrize("epsilon", [0, 1e-8])
def test_power_sgd_survives_a_head_that_wakes_late(epsilon):
    def work(rank):
        torch.manual_seed(0)
        module = Layers("", t=nn.Linear(5, 32), a=nn.Linear(32, 32), b=nn.Linear(32, 32))
        model = gradpatch.patch(DistributedDataParallel(module, bucket_cap_mb=0.003))
        state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2, orthogonalization_epsilon=epsilon)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
        first = loss_of(module, "tb", 0).item()
        for step in range(40):
            optimizer.zero_grad()
            loss_of(model, "tb" if step > 8 else "ta", rank).backward()
            assert (module.b.weight.grad is None) == (step <= 8)
            optimizer.step()
        assert state.iter == 40 and state.compression_stats()[0] > 2
        assert module.b.weight.grad.abs().sum() > 0 and loss_of(module, "tb", 0).item() < first / 5
        assert_replicas_equal(model)

    on_reused_ranks(work)


@pytest.mark.parametrize("average", AVERAGES)
def test_masked_average_hook_does_not_correct_twice(average):
    def wrap(module, options):
        model = gradpatch.patch(DistributedDataParallel(module), average=average)
        model.register_comm_hook(MaskedAverageState(model), masked_average_hook)
        return model

    Training(Layers("t a b c"), one_head_each, wrap=wrap).check("contributors")
