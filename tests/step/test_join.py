"""Ranks with unequal numbers of batches, under `join()` and without it."""

import copy

import pytest
import torch
from torch.distributed.algorithms.join import Join
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradpatch
from support.pool import on_reused_ranks
from support.ranks import assert_replicas_equal, on_ranks
from support.reference import (
    SMALL_BUCKETS,
    WIDTH,
    Layers,
    gradients_of,
    loss_of,
    mean_gradients,
    patched_layers,
    size_of,
)
from support.several_models import pair, with_buffers, wrap_each

BATCHES = [2, 6, 4]


def routes_at(step, passes=1):
    return [
        ("t" + "abc"[(rank + i) % 3], 9 * step + rank)
        for rank in range(3)
        for i in range(passes)
        if step < BATCHES[rank]
    ]


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("by_initial", [True, False])
def test_join(by_initial, passes):
    def work(rank):
        module = Layers("t a b c")
        module.register_buffer("statistics", torch.zeros(2))
        model = gradpatch.patch(DistributedDataParallel(module, **SMALL_BUCKETS))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        for _ in range(2):
            with model.join(divide_by_initial_world_size=by_initial):
                for step in range(BATCHES[rank]):
                    if passes == 2:
                        with model.no_sync():
                            loss_of(model, "t" + "abc"[(rank + 1) % 3], 9 * step + rank).backward()
                    loss_of(model, "t" + "abc"[rank], 9 * step + rank).backward()
                    divisor = 3 if by_initial else len(routes_at(step))
                    assert_close(gradients_of(module), mean_gradients(module, routes_at(step, passes), divisor))
                    optimizer.step()
                    optimizer.zero_grad()
            assert_replicas_equal(model)
        assert model._get_ddp_logging_data()["join_uneven_inputs"] == 1

    on_reused_ranks(work, 3)


def test_join_with_a_rank_that_has_no_data_and_one_that_drops_batches():
    def work(rank):
        model = DistributedDataParallel(gradpatch.patch(Layers("t a"), average="contributors"))
        with torch.no_grad():
            loss_of(model, "ta", 0)
        with model.join():
            for step in range(4 if rank else 0):
                model.zero_grad()
                gradpatch.backward(model, loss_of(model, "ta", step) if rank == 1 else None)
                assert_close(gradients_of(model.module), mean_gradients(model.module, [("ta", step)]))

    on_reused_ranks(work, 3)


def test_under_join_a_skipped_step_is_not_accumulation():
    def work(rank):
        model, optimizer = patched_layers()
        with model.join():
            for step in range(2 + 3 * rank):
                optimizer.zero_grad(set_to_none=False)
                loss_of(model, "ta", rank).backward()
                if step != 3:
                    optimizer.step()
        assert_replicas_equal(model)

    on_reused_ranks(work)


@pytest.mark.parametrize("fault", ["accumulating without no_sync", "a second one"])
def test_what_join_cannot_match(fault):
    def work(rank):
        model, optimizer = patched_layers()
        try:
            with model.join():
                for _ in range(1 + rank):
                    optimizer.zero_grad()
                    for _ in range(2):
                        loss = loss_of(model, "ta", rank)
                        loss.backward(retain_graph=True)
                        if fault == "a second one":
                            loss.backward()
                            break
                    optimizer.step()
        except RuntimeError as error:
            return str(error)

    assert fault in on_ranks(work, group_timeout=2)[1]


@pytest.mark.parametrize("uneven", [False, True])
def test_zero_redundancy_optimizer(uneven):
    def work(rank):
        model, _ = patched_layers()
        plain = copy.deepcopy(model.module)
        zero = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
        with Join([model, zero], enable=uneven):
            for step in range(BATCHES[rank] if uneven else 2):
                zero.zero_grad()
                loss_of(model, "t" + "abc"[rank], 9 * step + rank).backward()
                zero.step()
        adam = torch.optim.Adam(plain.parameters(), lr=0.01)
        for step in range(6 if uneven else 2):
            adam.zero_grad()
            for names, seed in routes_at(step):
                (loss_of(plain, names, seed) / 3).backward()
            adam.step()
        assert_close(model.module.state_dict(), plain.state_dict())

    on_reused_ranks(work, 3)


@pytest.mark.parametrize("update", ["by hand", "after a local pass", "none, but cleared through .data"])
def test_accumulating_under_join_is_judged_by_values(update):
    def loop(model, rank):
        with model.join():
            for _ in range(1 + rank):
                model.zero_grad()
                loss_of(model, "t", 0).backward()
                if update == "after a local pass":
                    with model.no_sync():
                        loss_of(model, "t", 0).backward()
                elif update != "by hand":
                    for parameter in model.parameters():
                        parameter.grad.data.zero_()
                loss_of(model, "t", 0).backward()

    def work(rank):
        model, _ = patched_layers("t")
        if update.startswith("none"):
            loop(model, rank)
            assert_close(gradients_of(model.module), mean_gradients(model.module, [("t", 0)], divisor=1 + rank))
        else:
            with pytest.raises(gradpatch.GradPatchError, match="accumulating without no_sync"):
                loop(model, rank)

    on_reused_ranks(work)


@pytest.mark.parametrize("passes", [1, 2])
@pytest.mark.parametrize("route", [[0, 1], [0, 0]], ids=["b(a(x))", "a(a(x))"])
def test_several_forwards_for_one_backward(route, passes):
    def loss(models, rank, step):
        x = torch.full((1, WIDTH), rank + step / 10)
        for number in route:
            x = models[number](Layers.through, "t" + "abc"[rank], x)
        return size_of(x)

    def work(rank):
        plain = with_buffers(pair())
        models = wrap_each(copy.deepcopy(plain), {})
        optimizers = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (models, plain)]
        with Join(list(models[: max(route) + 1])):
            for step in range(BATCHES[rank]):
                optimizers[0].zero_grad()
                for _ in range(passes - 1):
                    with models[0].no_sync(), models[1].no_sync():
                        loss(models, rank, step).backward()
                loss(models, rank, step).backward()
                optimizers[0].step()
        for step in range(max(BATCHES)):
            optimizers[1].zero_grad()
            sum(loss(plain, one, step) * passes / 3 for one in range(3) if step < BATCHES[one]).backward()
            optimizers[1].step()
        assert_close(list(models.parameters()), list(plain.parameters()))

    on_ranks(work, 3, group_timeout=10)


def test_a_regulariser_with_a_step_of_its_own():
    def work(rank):
        model, optimizer = patched_layers("t")
        with model.join():
            for step in range(1 + 2 * rank):
                for loss in (lambda: size_of(model.module.t[0].weight), lambda step=step: loss_of(model, "t", step)):
                    optimizer.zero_grad()
                    loss().backward()
                    optimizer.step()
        assert_replicas_equal(model)

    on_ranks(work, group_timeout=10)


def test_a_rank_skips_backward_while_another_has_finished():
    def work(rank):
        model, optimizer = patched_layers("t")
        with model.join():
            for step in range(3 if rank else 0):
                optimizer.zero_grad()
                want, loss = mean_gradients(model.module, [("t", step)] * (step > 0), 3), loss_of(model, "t", step)
                if rank == step:
                    loss.backward()
                optimizer.step()
                assert_close(gradients_of(model.module), want)
        assert_replicas_equal(model)

    on_ranks(work, 3, group_timeout=10)


def test_the_loop_without_join_gives_one_processs_adam():
    def work(rank):
        module = Layers("t a b c")
        module.register_buffer("statistics", torch.zeros(2))
        plain, model = copy.deepcopy(module), gradpatch.patch(DistributedDataParallel(module), compare_every=1)
        optimizer, adam = (torch.optim.Adam(each.parameters(), lr=0.01) for each in (model, plain))
        for _ in range(2):
            losses = (loss_of(model, "t" + "abc"[rank], 9 * step + rank) for step in range(BATCHES[rank]))
            while gradpatch.backward(model, next(losses, None)):
                optimizer.step()
                optimizer.zero_grad()
            for step in range(max(BATCHES)):
                sum(loss_of(plain, names, seed) / 3 for names, seed in routes_at(step)).backward()
                adam.step()
                adam.zero_grad()
        assert_close(module.state_dict(), plain.state_dict())

    on_reused_ranks(work, 3)
