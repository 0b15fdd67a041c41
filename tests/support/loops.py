"""A catalogue of awkward models and loops."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.reference import SMALL_BUCKETS, WIDTH, Layers, Training, one_head_each, size_of

CATALOGUE = {}


def loop(names="t a b c", others=dict, **settings):
    def register(step):
        CATALOGUE[step.__name__] = lambda: Training(Layers(names, **others()), step, **settings)
        return step

    return register


def reentrant(function, *inputs):
    return checkpoint(function, *inputs, use_reentrant=True)


# Which parameters a step reaches


@loop()
def never_called(turn):
    turn.backward(turn.loss("ta"))


@loop(ranks=3, ddp=SMALL_BUCKETS, steps=20)
def different_layers_in_different_orders(turn):
    turn.backward(turn.loss(turn.random.sample("tabc", turn.random.randint(1, 4))))


@loop(ddp=SMALL_BUCKETS, steps=70)
def phases_of_training(turn):
    turn.backward(turn.loss("ta" if turn.step < 20 else "tb" if turn.step < 60 else "tac"))


@loop(ddp={"find_unused_parameters": True})
def checkpointed_output_left_out(turn):
    kept, spare = turn.model(lambda m, x: (m.a(m.t(x)), reentrant(m.b, m.t(x))), turn.batch())
    turn.backward(size_of(kept) + (size_of(spare) if turn.chance(0.4) else 0))


@dataclass
class Output:
    hidden: torch.Tensor
    cache: tuple


@loop(ranks=4)
def detached_on_one_rank_yet_returned(turn):
    def route(m, x):
        keys = m.a(m.t(x))
        return Output(m.c(m.t(x) + (m.b(keys).detach() if turn.rank == 0 else m.b(keys))), (keys,))

    turn.backward(size_of(turn.model(route, turn.batch()).hidden))


@loop(others=lambda: {"scale": nn.Parameter(torch.tensor(1.5))})
def parameter_read_by_the_loss(turn):
    turn.backward(turn.loss("ta") * (turn.module.scale if turn.chance(0.6) else 1))


@loop(others=lambda: {"out": nn.Linear(WIDTH, 1)})
def gradient_penalty(turn):
    x = turn.batch().requires_grad_()
    (slope,) = torch.autograd.grad(turn.model(Layers.through, ["a", "out"], x).sum(), x, create_graph=True)
    turn.backward(size_of(slope))


@loop()
def zero_counts_as_given(turn):
    turn.backward(turn.loss("ta") * (turn.rank != 0))


class Swallow(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return None


@loop(set_to_none=False)
def undefined_does_not_count(turn):
    cut = Swallow.apply if turn.chance(0.6) else torch.clone
    turn.backward(size_of(turn.model(lambda m, x: m.a(cut(m.t(x))), turn.batch())))


@loop()
def rank_reaches_no_parameter(turn):
    x = turn.batch().requires_grad_()
    turn.backward(size_of(turn.model(lambda m, x: m.a(x) if turn.chance(0.5) else 2 * x, x)))


@loop()
def model_returns_a_constant(turn):
    def route(m, x):
        return size_of(m.a(x)) if turn.chance(0.5) else torch.tensor(0.0, requires_grad=True)

    turn.backward(turn.model(route, turn.batch()))


@loop()
def backward_to_chosen_inputs(turn):
    turn.backward(turn.loss("tab"), inputs=list(getattr(turn.module, turn.random.choice("tab")).parameters()))


class FusedLinear(torch.autograd.Function):
    """Adds the weight's gradient to `.grad` by itself, as fused kernels do."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        if ctx.weight.grad is None:
            ctx.weight.grad = torch.zeros_like(ctx.weight)
        ctx.weight.grad.addmm_(gradient.T, ctx.x)
        return gradient @ ctx.weight, None


class KernelScale(torch.autograd.Function):
    """Adds into `.grad` through its memory, as a CUDA kernel does, so that no version changes."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.x, ctx.weight = x, weight
        return x * weight

    @staticmethod
    def backward(ctx, gradient):
        if ctx.weight.grad is None:
            ctx.weight.grad = torch.zeros_like(ctx.weight)
        ctx.weight.grad.numpy()[...] += (gradient * ctx.x).sum(0).detach().numpy()
        return gradient * ctx.weight, None


@loop(set_to_none=False, ddp=SMALL_BUCKETS)
def gradient_written_by_a_fused_kernel(turn):
    def route(m, x):
        return FusedLinear.apply(m.t(x), m.a[0].weight) if turn.chance(0.8) else m.t(x)

    for _ in range(2):
        turn.backward(size_of(turn.model(route, turn.batch())))


@loop(ddp=SMALL_BUCKETS)
def gradients_set_by_hand(turn):
    parameters = list(getattr(turn.module, turn.random.choice("ab")).parameters())
    for parameter, gradient in zip(parameters, torch.autograd.grad(turn.loss("ab"), parameters)):
        parameter.grad = gradient.contiguous()
    turn.backward(None, explicit=True)


# Kinds of parameter


def table():
    return {"table": nn.Embedding(7, WIDTH, sparse=True)}


def look_up(turn, m, x):
    return x + m.table(torch.tensor([turn.random.randrange(7) for _ in x], device=x.device))


@loop(others=table, ranks=3, set_to_none=False)
def sparse_embedding(turn):
    for _ in range(2):
        route = lambda m, x: m.a(look_up(turn, m, x) if turn.chance(0.4) else x)  # noqa: E731
        turn.backward(size_of(turn.model(route, turn.batch())))


@loop(others=table, steps=20)
def sparse_on_one_rank_and_dense_on_another(turn):
    def route(m, x):
        return x @ m.table.weight.T if turn.step < 4 or turn.chance(0.5) else look_up(turn, m, x)

    turn.backward(size_of(turn.model(route, turn.batch())))


def tied():
    first, second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
    second.weight = first.weight
    return {"first": first, "second": second}


@loop(others=tied, ddp=SMALL_BUCKETS)
def tied_weights(turn):
    turn.backward(turn.loss(turn.random.choices(["first", "second", "a"], k=2)))


THIRD_TYPE = torch.cfloat if torch.__version__ >= "2.13" else torch.float  # An older DDP cannot wrap complex on gloo.


def three_types():
    return {"double_": nn.Linear(WIDTH, 2).double(), "third": nn.Linear(WIDTH, 2, dtype=THIRD_TYPE)}


@loop(others=three_types, dtype=None, tolerance=1e-5)
def mixed_dtypes(turn):
    def route(m, x):
        x = m.t(x)
        return size_of(m.double_(x.double()) if turn.chance(0.5) else m.third(x.to(THIRD_TYPE)))

    turn.backward(turn.model(route, turn.batch()))


@loop(others=lambda: {"conv": nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)})
def channels_last(turn):
    def route(m, x):
        return m.conv(m.t(x).expand(2, 4, 3, WIDTH).transpose(1, 2)) if turn.chance(0.7) else m.t(x)

    turn.backward(size_of(turn.model(route, turn.batch())))


@loop(others=lambda: {"conv": nn.Conv2d(3, 4, 2)}, ranks=3)
def channels_last_in_mid_run(turn):
    if turn.step == 3:
        turn.module.to(memory_format=torch.channels_last)
    channels_last(turn)


@loop(others=lambda: {"nothing": nn.Parameter(torch.ones(0, 3))})
def empty_parameter(turn):
    turn.backward(turn.loss("ta") + turn.module.nothing.sum())


def large_heads():
    return {name: nn.Linear(WIDTH, 33_000) for name in ["x", "y", "z"]}


@loop(others=large_heads, ranks=3, steps=4)
def large_heads_that_one_rank_alone_uses(turn):
    for _ in range(1 + turn.step % 2):
        turn.backward(turn.loss("t" + turn.random.choice("xyz")))


# Checkpointing


@loop(ddp=SMALL_BUCKETS, steps=20)
def layerdrop_in_reentrant_checkpoints(turn):
    def route(m, x):
        x = m.t(x)
        for name in "abc":
            x = x + reentrant(getattr(m, name), x) if turn.chance(0.8) else x
        return x

    turn.backward(size_of(turn.model(route, turn.batch())))


@loop(ddp=SMALL_BUCKETS)
def shared_layer_delivers_ever_more_often(turn):
    def route(m, x):
        x = m.t(x)
        for _ in range(1 + turn.step // 2 * turn.rank):
            x = reentrant(m.a, x)
        return m.a(x)

    for _ in range(2):
        turn.backward(size_of(turn.model(route, turn.batch())))


@loop(ddp=SMALL_BUCKETS)
def nested_checkpoints(turn):
    def route(m, x):
        return reentrant(lambda y: m.c(reentrant(m.b, y)), checkpoint(m.a, m.t(x), use_reentrant=False))

    turn.backward(size_of(turn.model(route, turn.batch())))


@loop(ddp=SMALL_BUCKETS)
def outputs_hidden_in_a_closure(turn):
    def route(m, x):
        y = reentrant(m.b, reentrant(m.a, m.t(x)))
        return lambda: y

    turn.backward(size_of(turn.model(route, turn.batch())()))


@loop(ddp=SMALL_BUCKETS)
def whole_wrapper_checkpointed(turn):
    head, x = turn.random.choice("ab"), turn.batch().requires_grad_()
    y = checkpoint(lambda x: turn.model(Layers.through, "t" + head, x), x, use_reentrant=turn.step % 2 == 0)
    turn.backward(size_of(y))


# Shapes of the loop


@loop(ranks=3)
def accumulation_under_no_sync(turn):
    with turn.no_sync():
        one_head_each(turn)
        one_head_each(turn)
    one_head_each(turn)


@loop(ranks=3)
def accumulation_with_and_without_no_sync(turn):
    one_head_each(turn)
    with turn.no_sync():
        one_head_each(turn)
    one_head_each(turn)
    one_head_each(turn)


@loop()
def local_gradients_cleared_by_zero_grad(turn):
    with turn.no_sync():
        turn.backward(turn.loss("tc"))
    turn.module.zero_grad()
    turn.backward(turn.loss("t" + turn.random.choice("ac")))


@loop()
def saliency_map_on_one_rank(turn):
    if turn.rank == 0:
        size_of(turn.module(Layers.through, "tb", turn.batch())).backward()
        turn.module.zero_grad()
    one_head_each(turn)


@loop()
def autograd_grad_on_one_rank(turn):
    loss = turn.loss("ta")
    if turn.rank == 0:
        torch.autograd.grad(loss, list(turn.module.a.parameters()), retain_graph=True)
    turn.backward(loss)


@loop()
def two_forwards_one_backward(turn):
    turn.backward(turn.loss("ta") + turn.loss("t" + turn.random.choice("ab")))


class Opaque:
    __slots__ = ("first", "second")


@loop()
def two_backwards_through_an_opaque_output(turn):
    def route(m, x):
        box = Opaque()
        box.first, box.second = m.a(m.t(x)), {"deep": [(m.b(x) * 2).view(-1)]}
        return box

    box = turn.model(route, turn.batch())
    turn.backward(size_of(box.first))
    turn.backward(size_of(box.second["deep"][0].mul_(3)))


@loop()
def evaluation_between_forward_and_backward(turn):
    loss = turn.loss("t" + turn.random.choice("ab"))
    with torch.no_grad():
        turn.loss("tc")
    turn.backward(loss)


@loop(others=lambda: {"frozen": nn.Linear(WIDTH, WIDTH).requires_grad_(False)}, steps=20)
def frozen_and_unfrozen(turn):
    turn.module.frozen.requires_grad_(turn.step >= 3)
    turn.module.a.requires_grad_(not 6 <= turn.step < 10)
    turn.backward(turn.loss(["frozen", "a", "b"]))


@loop(set_to_none=False)
def frozen_between_forward_and_backward(turn):
    loss = turn.loss("ta")
    turn.module.a.requires_grad_(turn.chance(0.5))
    turn.backward(loss)
    turn.module.a.requires_grad_(True)


@loop(set_to_none=False)
def cast_there_and_back(turn):
    if turn.step % 4 == 3 and (turn.distributed or turn.rank == 0):
        turn.module.float().double()
    one_head_each(turn)


# A rank with nothing to give


@loop(ranks=3)
def dropped_batches(turn):
    loss = turn.loss("t" + turn.random.choice("abc"))
    nothing = turn.random.choice([None, 0.0, loss.detach(), torch.zeros((), requires_grad=True)])
    turn.backward(nothing if turn.chance(0.4) or turn.step == 5 else loss, explicit=True)


@loop(ddp=SMALL_BUCKETS, steps=3)
def dropped_second_pass_with_gradients_in_one_buffer(turn):
    if turn.distributed:
        first, second = turn.module.t[0].weight, turn.module.a[0].weight
        first.grad, second.grad = first.new_zeros(2, WIDTH, WIDTH)
    turn.backward(turn.loss("ta"))
    turn.backward(turn.loss("ta") if turn.rank else None, explicit=True)


@loop(others=lambda: {"norm": nn.BatchNorm1d(WIDTH)})
def skipped_forwards_with_buffers(turn):
    def attempt():
        loss = turn.loss(["t", "norm", "a"]) if turn.chance(0.6) else None
        turn.backward(loss, explicit=loss is None)

    with turn.no_sync():
        attempt()
    attempt()
    if turn.step % 3 == 0:
        with torch.no_grad():
            turn.loss("t")


@loop(others=lambda: {"norm": nn.BatchNorm1d(WIDTH)})
def backwards_inside_forward(turn):
    def route(m, x):
        for head in "ab":
            turn.backward(size_of(m.through(["t", "norm", head], x)) if turn.chance(0.6) else None, explicit=True)

    turn.model(route, turn.batch())


@loop()
def loss_computed_past_the_wrapper(turn):
    turn.backward(size_of(turn.module.through("t" + turn.random.choice("ab"), turn.batch())), explicit=True)


class ReduceInBackward(torch.autograd.Function):
    """Like SyncBatchNorm. The token has a bucket's size, so a wrong pairing would pass gloo's own check."""

    @staticmethod
    def forward(ctx, x, distributed):
        ctx.distributed = distributed
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        if ctx.distributed:
            token = gradient.new_ones(WIDTH * WIDTH + WIDTH)
            dist.all_reduce(token)
            assert (token == dist.get_world_size()).all(), "paired with another collective"
        return gradient, None


def route_with_collective(turn, m, x):
    x = ReduceInBackward.apply(m.t(x), turn.distributed)
    return m.b(m.a(x) if turn.chance(0.7) else x)


@loop(ddp=SMALL_BUCKETS)
def collective_in_backward(turn):
    turn.backward(size_of(turn.model(lambda m, x: route_with_collective(turn, m, x), turn.batch())))


@loop(ddp=SMALL_BUCKETS, options={"overlap": False})
def late_collective_without_overlap(turn):
    collective_in_backward(turn) if turn.step > 4 else turn.backward(turn.loss("tab"))


@loop(ddp=SMALL_BUCKETS)
def late_collective_in_one_place_on_all_ranks(turn):
    def route(m, x):
        return m.b(ReduceInBackward.apply(m.a(m.t(x)), turn.distributed and turn.step > 4))

    turn.backward(size_of(turn.model(route, turn.batch())))
