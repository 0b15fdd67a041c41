"""Several prepared models, of which a rank may skip any, and only some of which are passed to `accumulate`."""

import contextlib
import random

import pytest
import torch
from torch import nn

pytest.importorskip("accelerate")
from accelerate import Accelerator
from gradpatch.integrations.accelerate import GradPatchPlugin

from support.one_process import Branching, assert_exact, batch_of, sgd, step, weights
from support.ranks import on_ranks

BATCHES = 24


def build(count, buffers=True):
    nets = [Branching(seed) for seed in range(count)]
    for net in () if buffers else nets:
        del net.scale
        net.scale = 1
    return nets


def loss_of(models, rank, index, always=None):
    """Each rank runs some of the models, or none. In batch 1 all ranks skip the first, and in batch 3 the last."""
    chance = random.Random(100 * index + rank)
    skipped = {1: 0, 3: len(models) - 1}.get(index)
    chosen = [m for i, m in enumerate(models) if (chance.random() < 0.55 and i != skipped) or i == always]
    return sum(model(*batch_of(rank, index)) for model in chosen) if chosen else None


def reference(count, always=None):
    nets = build(count)
    optimizer = sgd(nn.ModuleList(nets).parameters())
    for start in range(0, BATCHES, 2):
        step(optimizer, lambda rank, index: loss_of(nets, rank, index, always), [start, start + 1])
    return weights(*nets)


def prepare(nets, **options):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    GradPatchPlugin(on_missing="ignore", **options).attach(accelerator)
    return accelerator, [accelerator.prepare(net) for net in nets]


@pytest.mark.parametrize(
    ("count", "passed", "always", "one_optimizer"),
    [(2, [0], 0, True), (2, [0], None, False), (2, [0, 1], None, True), (3, [1], None, True), (3, [0, 2], 1, False)],
)
def test_any_model_may_be_skipped_while_the_loop_gathers_its_loss(count, passed, always, one_optimizer):
    def work(rank):
        accelerator, models = prepare(build(count))
        owners = [nn.ModuleList(models)] if one_optimizer else models
        optimizers = [accelerator.prepare(sgd(owner.parameters())) for owner in owners]
        for index in range(BATCHES):
            with accelerator.accumulate(*(models[i] for i in passed)):
                loss = loss_of(models, rank, index, always)
                assert accelerator.gather(torch.tensor([index])).tolist() == [index] * 2
                accelerator.backward(loss)
                accelerator.gather(torch.zeros(3))
                for optimizer in optimizers:
                    optimizer.step()
                    optimizer.zero_grad()
        return weights(*models)

    assert_exact(on_ranks(work, seconds=20), reference(count, always))


def test_no_sync_by_hand():
    def work(rank):
        accelerator, models = prepare(build(2, buffers=False))
        optimizer = sgd(nn.ModuleList(models).parameters())
        for index in range(BATCHES):
            with contextlib.nullcontext() if index % 2 else accelerator.no_sync(models[0]):
                accelerator.backward(loss_of(models, rank, index, always=0))
            accelerator.gather(torch.zeros(3))
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return weights(*models)

    assert_exact(on_ranks(work, seconds=20), reference(2, always=0))


@pytest.mark.parametrize("calls_backward", [False, True])
def test_a_teacher_that_no_optimizer_holds_leaves_a_micro_batch_local(calls_backward):
    def student_loss(student, rank, index):
        return None if rank and index % 4 == 2 else student(*batch_of(rank, index))

    def work(rank):
        accelerator, (student, _) = prepare(build(2))
        optimizer = accelerator.prepare(sgd(student.parameters()))
        for index in range(8):
            with accelerator.accumulate(student):
                if (loss := student_loss(student, rank, index)) is not None or calls_backward:
                    accelerator.backward(loss)
                accelerator.gather(torch.zeros(3))
                optimizer.step()
                optimizer.zero_grad()
        return weights(student)

    optimizer = sgd((net := Branching()).parameters())
    for start in range(0, 8, 2):
        step(optimizer, lambda rank, index: student_loss(net, rank, index), [start, start + 1])
    assert_exact(on_ranks(work, seconds=20), weights(net))


def test_a_model_with_a_later_backward_of_its_own_is_averaged_only_then():
    def work(rank):
        accelerator, models = prepare(build(2), average="contributors")
        optimizers = [accelerator.prepare(sgd(model.parameters())) for model in models]
        for index in range(8):
            with accelerator.accumulate(*models):
                for model, optimizer in zip(models, optimizers):
                    accelerator.backward(model(*batch_of(rank, index)))
                    optimizer.step()
                    optimizer.zero_grad()
        return weights(*models)

    for net in (nets := build(2)):
        optimizer = sgd(net.parameters())
        for start in range(0, 8, 2):
            step(optimizer, lambda rank, i, net=net: net(*batch_of(rank, i)), [start, start + 1], "contributors")
    assert_exact(on_ranks(work, seconds=20), weights(*nets))
