"""`safety_loss` and `masked_average_hook`, on DDP that is not patched."""

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradpatch import GradPatchError, safety_loss
from gradpatch.hooks import MaskedAverageState, masked_average_hook
from support.loops import Output, look_up, table
from support.pool import on_reused_ranks
from support.reference import SMALL_BUCKETS, Layers, Training, one_head_each, size_of


def stock(**flags):
    def wrap(module, options):
        model = DistributedDataParallel(module, **flags, **SMALL_BUCKETS)
        if options["average"] == "contributors":
            model.register_comm_hook(MaskedAverageState(model), masked_average_hook)
        return model

    return wrap


def with_safety(turn, loss, *sources):
    turn.backward(loss + safety_loss(*sources) if turn.distributed else loss)


def over_parameters(turn):
    with_safety(turn, turn.loss("t" + turn.random.choice("abc")), turn.model)


def over_outputs(turn):
    out = turn.model(lambda m, x: Output(m.a(m.t(x)), ({"spare": m.b(x)}, [m.c(x)])), turn.batch())
    with_safety(turn, size_of(out.hidden if turn.chance(0.6) else out.cache[0]["spare"]), out)


def accumulating(turn):
    over_parameters(turn)
    with turn.no_sync():
        one_head_each(turn)
    over_parameters(turn)


def sparse(turn):
    for _ in range(2):
        x = turn.model(lambda m, x: m.a(look_up(turn, m, x) if turn.chance(0.4) else x), turn.batch())
        with_safety(turn, size_of(x), turn.model)


@pytest.mark.parametrize("average", ["world", "contributors"])
@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("step", [over_parameters, over_outputs, accumulating, sparse])
def test_safety_loss_completes_the_buckets(step, views, average):
    module = Layers("t a b c", **(table() if step is sparse else {}))
    Training(module, step, ranks=3, wrap=stock(gradient_as_bucket_view=views), zeros_for_none=True).check(average)


@pytest.mark.parametrize("views", [False, True])
@pytest.mark.parametrize("passes", [1, 3])
def test_hook_beside_find_unused_parameters(passes, views):
    def step(turn):
        for _ in range(passes):
            one_head_each(turn)

    wrap = stock(find_unused_parameters=True, gradient_as_bucket_view=views)
    Training(Layers("t a b c"), step, ranks=3, wrap=wrap).check("contributors")


def test_hook_on_a_bfloat16_model():
    def work(rank):
        model = stock()(Layers("t a").bfloat16(), {"average": "contributors"})
        (model(lambda m: m.t[0].bias.sum() + (m.a[0].bias.sum() * 3 if rank else 0)) + safety_loss(model)).backward()
        return model.module.t[0].bias.grad[0].item(), model.module.a[0].bias.grad[0].item()

    assert on_reused_ranks(work) == [(1, 3)] * 2


@pytest.mark.parametrize("value", [float("inf"), float("nan"), 60000.0])
def test_exactly_zero_whatever_the_values(value):
    weight = torch.full((100,), value, dtype=torch.float16, requires_grad=True)
    zero = safety_loss(weight, [weight * 2])
    assert zero.item() == 0 and zero.requires_grad and zero.dtype == torch.float16
    zero.backward()
    assert weight.grad is None


def test_no_value_is_read():
    module = nn.Linear(3, 3)
    module.weight.untyped_storage().resize_(0)
    with torch.profiler.profile() as profile:
        safety_loss(module.parameters()).backward()
    assert not {event.name for event in profile.events()} & {"aten::sum", "aten::mul", "aten::add", "aten::copy_"}


def test_sources_with_nothing_to_train():
    assert safety_loss(None, {"label": torch.ones(2), "text": "x"}).item() == 0
    with pytest.raises(GradPatchError, match="pass the model"):
        safety_loss()


def test_hook_with_the_wrong_state():
    with pytest.raises(GradPatchError, match="MaskedAverageState"):
        masked_average_hook(None, None)
    with pytest.raises(GradPatchError, match="takes the DDP model"):
        MaskedAverageState(None)
