"""The features that people use beside DDP."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune
from torch.optim.swa_utils import AveragedModel
from torch.testing import assert_close

import gradpatch
from support.pool import on_reused_ranks
from support.ranks import assert_replicas_equal, on_ranks
from support.reference import (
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


def test_ignored_parameters_stay_local():
    def work(rank):
        torch.manual_seed(0)
        module = Layers("t a")
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["a.0.weight"])
        model = gradpatch.patch(DistributedDataParallel(module))
        optimizer = torch.optim.SGD(model.parameters(), lr=0)
        want = mean_gradients(module, [("ta", 0), ("ta", 1)])
        want["a.0.weight"] = mean_gradients(module, [("ta", rank)])["a.0.weight"]
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model, "ta", rank).backward()
            optimizer.step()
            assert_close(gradients_of(module), want)

    on_reused_ranks(work)


def test_an_ema_copy_is_left_alone():
    def work(rank):
        model, optimizer = patched_layers()
        average, weights = AveragedModel(model.module), []
        for _ in range(3):
            optimizer.zero_grad()
            loss_of(model, "t" + "ab"[rank], rank).backward()
            optimizer.step()
            average.update_parameters(model.module)
            weights.append(model.module.a[0].weight.detach().clone())
            if rank == 0:
                loss_of(average, "tc", 0).backward()
        assert_close(average.module.a[0].weight, sum(weights) / 3)
        assert_replicas_equal(model, average)

    on_reused_ranks(work)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_create_graph_keeps_the_local_graph_and_gives_the_average():
    def step(turn):
        turn.backward(turn.loss("t" + turn.random.choice("ab")), create_graph=turn.distributed)
        assert not turn.distributed or turn.module.t[0].weight.grad.grad_fn is not None

    Training(Layers("t a b"), step).check("contributors")


def test_lbfgs():
    def work(rank):
        model, _ = patched_layers()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=4, tolerance_change=0)

        def closure():
            optimizer.zero_grad()
            loss = loss_of(model, "t" + "ab"[rank], rank)
            loss.backward()
            return loss

        assert optimizer.step(closure) > optimizer.step(closure)
        assert_replicas_equal(model)

    on_reused_ranks(work)


def test_pruning_and_functional_call_are_no_replacement():
    def work(rank):
        model, _ = patched_layers("t")
        prune.identity(model.module.t[0], "weight")
        bias = torch.zeros(WIDTH, requires_grad=True)
        size_of(
            torch.func.functional_call(
                model, {"module.t.0.bias": bias}, (Layers.through, "t", torch.ones(WIDTH) * rank)
            )
        ).backward()
        assert bias.grad is not None and model.module.t[0].bias.grad is None
        return model.module.t[0].weight_orig.grad

    first, second = on_reused_ranks(work)
    assert torch.equal(first, second) and first.any()


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Linear(WIDTH, WIDTH)
        self.heads = nn.ModuleList(nn.Linear(WIDTH, 1) for _ in range(3))

    def forward(self, x, second):
        return self.heads[1 if second else 0](self.trunk(x).tanh())


def compile_inside(module, options):
    return gradpatch.patch(DistributedDataParallel(torch.compile(module)), **options)


def compile_outside(module, options):
    return torch.compile(gradpatch.patch(DistributedDataParallel(module), **options))


@pytest.mark.parametrize("wrap", [compile_inside, compile_outside])
@pytest.mark.slow
def test_inductor(wrap):
    def step(turn):
        turn.backward(size_of(turn.model(turn.batch(), turn.rank == 1)))

    torch.manual_seed(0)
    training = Training(Heads(), step, wrap=wrap, steps=4)

    def work(rank):
        from torch._inductor import config

        config.compile_threads = 1
        training.check_rank(rank, "contributors")

    on_ranks(work, seconds=300)


def test_a_whole_training_step_compiled():
    compiled = torch.compile(lambda model, x, second: size_of(model(x, second)).backward(), backend="eager")

    def step(turn):
        if turn.distributed:
            compiled(turn.model, turn.batch(), turn.rank == 1)
        else:
            turn.backward(size_of(turn.model(turn.batch(), turn.rank == 1)))

    training = Training(Heads(), step, steps=4)
    on_ranks(lambda rank: training.check_rank(rank, "world"))


def test_one_rank():
    Training(Layers("t a b c"), one_head_each, ranks=1).check()
