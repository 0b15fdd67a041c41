"""What a GPU needs and a CPU forgives, as far as a CPU can show it: streams, kernel launches and waits."""

import collections
import threading
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import gradpatch
from gradpatch import hooks
from gradpatch._torch import tensors
from gradpatch.engines.ddp.engine import engine_of
from support.collectives import record_collectives
from support.pool import on_reused_ranks
from support.reference import SMALL_BUCKETS, WIDTH, Layers, gradients_of, loss_of, mean_gradients, patched_layers


def buckets_sent_before(parameter, log, backward):
    sent, start = [], len(log)
    handle = parameter.register_hook(lambda _: sent.append(len(log) - start))
    backward()
    handle.remove()
    return sent[0]


def test_a_second_stream_holds_the_buckets_only_in_the_steps_that_use_it():
    def work(rank):
        model, _ = patched_layers("t a b c", ddp=SMALL_BUCKETS)
        loss_of(model, "ta", rank).backward()
        streams = ["usual"] * 6 + ["side" if rank else "usual"] * 2
        engine_of(model).reducer.ready_order.stream_of.update(enumerate(streams))
        log, first = record_collectives(), model.module.t[0].weight
        return [buckets_sent_before(first, log, loss_of(model, names, rank).backward) > 0 for names in ("tac", "ta")]

    assert on_reused_ranks(work) == [[True, True], [False, True]]


class NoWeightGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, *weights):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None, None


def test_no_bucket_leaves_before_a_defined_gradient_has_ordered_the_stream():
    def route(m, x):
        return NoWeightGradients.apply(m.t(x), *m.a.parameters())

    def work(rank):
        model, _ = patched_layers("t a", ddp=SMALL_BUCKETS)
        loss_of(model, "ta", rank).backward()
        engine_of(model).reducer.ready_order.streams.add("not the forward's")
        log = record_collectives()
        sent = []
        model.module.t.register_forward_hook(
            lambda *call: call[2].register_hook(lambda _: sent.append(len(log))) and None
        )
        model(route, torch.ones(WIDTH)).sum().backward()
        return sent

    assert on_reused_ranks(work) == [[0], [0]]


def test_the_hook_protects_its_copies_on_the_callbacks_stream():
    def work(rank):
        model = DistributedDataParallel(Layers("t a"))
        model.register_comm_hook(hooks.MaskedAverageState(model), hooks.masked_average_hook)
        (loss_of(model, "ta", rank) + gradpatch.safety_loss(model)).backward()
        earlier = [parameter.grad.clone() for parameter in model.module.a.parameters()]
        with mock.patch.object(hooks, "_kept_for_this_stream", side_effect=lambda copy: copy) as keep:
            (loss_of(model, "t", rank) + gradpatch.safety_loss(model)).backward()
        assert_close(sorted((call.args[0] for call in keep.call_args_list), key=lambda copy: -copy.dim()), earlier)

    on_reused_ranks(work)
    copy = mock.Mock(is_cpu=False, is_sparse=False, device=torch.device("cuda", 1))
    with mock.patch.object(torch.cuda, "current_stream", lambda device: f"stream of {device}"):
        assert hooks._kept_for_this_stream(copy) is copy
    copy.record_stream.assert_called_once_with("stream of cuda:1")


def test_a_huge_tensor_stays_out_of_the_foreach_kernels(monkeypatch):
    for name in ("copy_", "zero_", "mul_", "norm"):
        monkeypatch.setattr(torch, f"_foreach_{name}", None)
    huge = [torch.empty(1 << 31, device="meta")]
    tensors.copy_all(huge, huge), tensors.zero_all(huge), tensors.scale_all(huge, [2.0])
    assert len(tensors.norms_of_all(huge) + tensors.magnitudes_of_all(huge)) == 2

    monkeypatch.setattr(tensors, "_MOST_FOREACH_ELEMENTS", 1)
    targets = [torch.ones(2), torch.ones(2)]
    tensors.copy_all(targets, [torch.tensor([3.0, -4.0])] * 2), tensors.scale_all(targets, [2.0, 3.0])
    tensors.zero_all(targets[1:])
    assert list(map(float, tensors.norms_of_all(targets) + tensors.magnitudes_of_all(targets))) == [10, 0, 14, 0]


def calls_in_a_dropped_batch(layers, rank):
    """How often gradpatch calls each method of a tensor that launches a kernel or waits for one."""
    names = [f"layer{number}" for number in range(layers)]
    model, optimizer = patched_layers(" ".join(names), average="contributors")
    calls = collections.Counter()

    def counting(name):
        method = getattr(torch.Tensor, name)
        return lambda *args, **kwargs: calls.update([name]) or method(*args, **kwargs)

    for _ in range(2):
        loss_of(model, names, rank).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
    want, loss = mean_gradients(model.module, [(names, 0)]), loss_of(model, names, rank)
    watched = ("zero_", "mul_", "any", "__bool__", "item", "tolist")
    with mock.patch.multiple(torch.Tensor, create=True, **{name: counting(name) for name in watched}):
        gradpatch.backward(model, None if rank else loss)
    assert_close(gradients_of(model.module), want)
    return calls


def test_a_dropped_batch_launches_and_waits_as_often_with_many_tensors_as_with_few():
    for few, many in on_reused_ranks(lambda rank: [calls_in_a_dropped_batch(layers, rank) for layers in (2, 20)]):
        assert few == many and few["tolist"] <= 1


def test_every_slot_that_a_vectorised_kernel_could_take_is_aligned():
    def work(rank):
        sizes = [3, 8, 1, 4, 8193, 8196, 6, 12]
        module = Layers("", weights=nn.ParameterList(torch.ones(size) for size in sizes))
        model = gradpatch.patch(DistributedDataParallel(module))
        for _ in range(2):
            model(lambda m: sum(weight.sum() for weight in m.weights)).backward()
        (bucket,) = engine_of(model).reducer.buckets
        return sorted(slot.numel() for slot in bucket.slots if slot.data_ptr() % 16 == slot.nbytes % 16 == 0)

    assert on_reused_ranks(work) == [[4, 8, 12, 8196]] * 2


def test_a_checkpoint_that_recomputes_on_another_thread_does_not_become_the_training_thread():
    def work(rank):
        model, _ = patched_layers()
        loss = checkpoint(model, Layers.through, "ta", torch.ones(WIDTH, requires_grad=True), use_reentrant=True).sum()
        (autograd_thread := threading.Thread(target=loss.backward)).start()
        autograd_thread.join()
        return engine_of(model).group.control.stalls.progress.thread == threading.get_ident()

    assert on_reused_ranks(work) == [True, True]


@pytest.mark.parametrize("patch_again", [False, True])
def test_unpatching_while_out_of_memory_leaves_the_stock_buckets_for_the_next_forward(patch_again):
    def work(rank):
        model, _ = patched_layers()
        before = model.reducer
        try:
            raise torch.cuda.OutOfMemoryError
        except torch.cuda.OutOfMemoryError:
            gradpatch.unpatch(model)
        assert model.reducer is before and not gradpatch.status(model).patched
        if patch_again:
            gradpatch.patch(model)
        loss_of(model, "tabc", rank).backward()
        assert_close(gradients_of(model.module), mean_gradients(model.module, [("tabc", 0), ("tabc", 1)]))
        return type(model.reducer) is torch.distributed.Reducer, len(model._forward_pre_hooks)

    assert on_reused_ranks(work) == [(not patch_again, patch_again)] * 2
