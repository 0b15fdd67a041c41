"""What `explain` must leave alone, and the wrappers that it must see through."""

import copy
import gc
import pickle
import threading
import warnings
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from gradpatch.coverage.explain import explain
from gradpatch.testing import assert_full_coverage
from support.coverage_cases import CUTS, NEAR_MISSES, flat
from support.coverage_net import WIDTH, Net, batch
from support.coverage_runs import causes, global_state, of_b
from support.ranks import on_ranks


def detaches_b(n, x):
    return n.a(n.b(x).detach())


def uses_both(n, x):
    return n.a(n.b(x))


def assert_same_step(net, inputs):
    def step(model):
        torch.manual_seed(0)
        output = model(inputs.clone())
        output.square().sum().backward()
        return [output, torch.get_rng_state(), *(parameter.grad for parameter in model.parameters())]

    duplicate = copy.deepcopy(net)
    with explain(net) as found:
        traced = step(net)
    torch.testing.assert_close(traced, step(duplicate), rtol=0, atol=0)
    return found


@pytest.mark.filterwarnings("ignore")
def test_no_case_changes_a_gradient_or_the_random_state():
    for body in [*(body for _, body in flat(CUTS).values()), *NEAR_MISSES.values()]:
        assert_same_step(nn.Sequential(nn.Dropout(), Net(body), nn.Dropout()), batch())


@pytest.mark.filterwarnings("ignore")
def test_a_teacher_keeps_its_fused_kernels():
    def body(n, x):
        hidden = n.b(x)
        with torch.no_grad():  # The fused path gives zeros at padded positions, and the other one does not.
            target = n.teacher(src=hidden, src_key_padding_mask=torch.tensor([[False, False, True]]))
        return n.a(x) - target

    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True), 1).eval()
    found = assert_same_step(Net(body, teacher=teacher), batch()[None])
    assert set(causes(found).values()) == {"no-grad"}
    assert found.tensor_coverage == 2 / 16


@pytest.mark.parametrize("failure", [None, ValueError, KeyboardInterrupt])
def test_nothing_is_left_behind(failure):
    def body(n, x):
        if failure:
            raise failure
        return uses_both(n, x)

    net, before, filters = Net(body), global_state(), list(warnings.filters)
    try:
        with explain(net) as found:
            net(batch()).sum().backward()
    except (ValueError, KeyboardInterrupt) as error:
        assert type(error) is failure
    assert (global_state(), warnings.filters) == (before, filters)
    assert found.tensor_coverage == (0 if failure else 1)
    weight = weakref.ref(net.a.weight)
    del net
    gc.collect()
    assert weight() is None


def test_the_model_can_be_pickled_inside_the_block():
    net = Net(uses_both)
    with explain(net):
        clone = pickle.loads(pickle.dumps(net))
    assert torch.equal(clone(batch()), net(batch()))


def test_activations_are_not_kept_alive():
    net = Net(uses_both)
    with explain(net):
        hidden = net(batch()).exp()
        memory = weakref.ref(hidden.untyped_storage())
        del hidden
        assert memory() is None


def test_an_older_gradient_does_not_count():
    net = Net(uses_both)
    net(batch()).sum().backward()
    net.body = detaches_b
    with explain(net) as found:
        net(batch()).sum().backward()
        net.a.zero_grad()
    assert causes(found) == of_b("detached")


def test_blocks_nest_and_other_modes_keep_their_place():
    net = Net(detaches_b)
    with torch.device("cpu"), explain(net) as whole, explain(net.b) as part, torch.device("cpu"):
        net(batch()).sum().backward()
    assert causes(whole) == of_b("detached")
    assert causes(part) == {"weight": "detached", "bias": "detached"}


def test_unusual_parameters():
    def body(n, x):
        rows = n.table(torch.tensor([0, 1, 1]))
        return n.rnn(n.lazy(n.normed(x + rows)))[0] + torch.sparse.mm(n.sparse, x.T).T

    net = Net(
        body,
        table=nn.Embedding(2, WIDTH, sparse=True),
        normed=nn.utils.parametrizations.weight_norm(nn.Linear(WIDTH, WIDTH)),
        lazy=nn.LazyLinear(WIDTH),
        idle=nn.LazyLinear(WIDTH, bias=False),
        rnn=nn.GRU(WIDTH, WIDTH),
        sparse=nn.Parameter(torch.eye(WIDTH).to_sparse()),
    )
    net.a.weight, net.a.bias = net.rnn.weight_ih_l0, None
    with explain(net) as found:
        net(batch()).sum().backward()
    assert causes(found) == {**of_b("not-called"), "idle.weight": "not-called"}


def test_a_tensor_that_refuses_questions_costs_only_the_explanation():
    class Secretive(torch.Tensor):
        @property
        def grad_fn(self):
            raise KeyError("no")

    net = Net(detaches_b)
    with explain(net) as found:
        net(batch().as_subclass(Secretive)).sum().backward()
    assert causes(found) == of_b("unknown")


def test_a_module_on_another_thread_is_not_guessed_at():
    net = Net(lambda n, x: n.a(x))
    with explain(net) as found:
        thread = threading.Thread(target=net.b, args=[batch()])
        thread.start()
        thread.join()
        net(batch()).sum().backward()
    assert causes(found) == of_b("unknown")


def test_a_forward_before_the_block_is_not_guessed_at():
    net = Net(detaches_b)
    output = net(batch())
    with explain(net) as found:
        output.sum().backward()
    assert causes(found) == of_b("unknown")


def test_misuse_is_named():
    with pytest.raises(gradpatch.GradPatchError, match=r"torch\.nn\.Module, not list"), explain([Net(uses_both)]):
        pass
    with pytest.raises(gradpatch.GradPatchError, match="after the `with"), explain(Net(uses_both)) as found:
        str(found)
    with pytest.raises(gradpatch.GradPatchError, match="step must be a function"):
        assert_full_coverage(Net(uses_both), None)


def test_a_compiled_model_is_explained_and_not_compiled_again():
    def work(rank):
        warnings.filterwarnings("error", ".*global hooks")
        graphs = []
        model = torch.compile(Net(detaches_b), backend=lambda graph, _: graphs.append(graph) or graph)
        model(batch()).sum().backward()
        with explain(model) as found:
            model(batch()).sum().backward()
        model(batch()).sum().backward()
        return causes(found), len(graphs)

    cause = "detached" if hasattr(torch.compiler, "set_stance") else "unknown"
    assert on_ranks(work, 1) == [(of_b(cause), 1)]


@pytest.mark.parametrize("route", ["patch", "find_unused_parameters", "safety_loss"])
def test_each_rank_is_judged_by_its_own_backward(route):
    def work(rank):
        net = Net(lambda n, x: {"a": n.a(x), "b": n.b(x)})
        model = DistributedDataParallel(net, find_unused_parameters=route == "find_unused_parameters")
        if route == "patch":
            gradpatch.patch(model)

        def step():
            outputs = model(batch())
            loss = outputs["a"].sum() + (outputs["b"].sum() if rank else 0)
            (loss + gradpatch.safety_loss(net, outputs) if route == "safety_loss" else loss).backward()

        if rank:
            return step()
        with explain(model) as found:
            step()
        return causes(found), net.b.weight.grad is not None

    assert on_ranks(work)[0] == (of_b("not-in-loss"), True)


def test_all_gather_is_named_as_the_cut():
    def body(n, x):
        gathered = [torch.empty_like(x) for _ in range(2)]
        dist.all_gather(gathered, n.b(x))
        return n.a(torch.cat(gathered))

    def work(rank):
        net = Net(body)
        with explain(net) as found:
            net(batch()).sum().backward()
        return found.to_dict()["parameters"]["b.bias"]

    entry = on_ranks(work)[0]
    assert (entry["cause"], entry["detail"]) == ("detached", "torch.distributed.all_gather()")
    assert (entry["file"], entry["line"]) == (__file__, body.__code__.co_firstlineno + 2)


def test_assert_full_coverage_fails_with_the_explanation():
    net = Net(detaches_b)
    with pytest.raises(AssertionError, match=r"(?s)'b.weight', 'b.bias'.*detached.*test_explain_block.py:\d+"):
        assert_full_coverage(net, lambda: net(batch()).sum().backward())
    with pytest.raises(AssertionError, match=r"(?s)loss does not require grad.*detached"):
        assert_full_coverage(net, lambda: net(batch()).detach().sum().backward())
    with pytest.raises(AssertionError, match="No backward ran"):
        assert_full_coverage(net, lambda: net(batch()))
    with pytest.raises(RuntimeError, match="scalar outputs"):
        assert_full_coverage(net, lambda: net(batch()).backward())


def test_assert_full_coverage_excuses_frozen_and_expected():
    net = Net(detaches_b)

    def step():
        net(batch()).sum().backward()

    assert assert_full_coverage(net, step, "b.*").tensor_coverage == 1
    with pytest.raises(AssertionError, match=r"glob 'b' matches no parameter. Did you mean 'b\.\*'"):
        assert_full_coverage(net, step, expect_missing=["b"])
    net.b.requires_grad_(False)
    with pytest.warns(gradpatch.GradPatchWarning, match="'typo' matches no parameter"):
        assert_full_coverage(net, step, iter(["typo"]))
