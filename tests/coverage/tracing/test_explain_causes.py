import pytest
import torch
import torch.nn.functional as F
from torch import nn

from gradpatch.autocast import cache_drops_gradients
from gradpatch.coverage.explain import explain
from support.coverage_cases import CUTS, NEAR_MISSES, OTHERS, flat
from support.coverage_net import WIDTH, Net, batch, line_of_cut
from support.coverage_runs import causes, of_b

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # Torch objects to several of these mistakes.


def explained(net, loss=lambda output: output.float().square().sum()):
    with explain(net) as found:
        loss(net(batch())).backward()
    return found


@pytest.mark.parametrize("case", flat(CUTS))
def test_a_cut_is_named_with_its_line(case):
    cause, body = flat(CUTS)[case]
    found = explained(Net(body))
    assert causes(found) == of_b(cause)
    entry = found.to_dict()["parameters"]["b.weight"]
    assert (entry["file"], entry["line"]) == (body.__code__.co_filename, line_of_cut(body))
    assert f"coverage_cases.py:{line_of_cut(body)}" in str(found)
    assert entry["cure"] in str(found)


@pytest.mark.parametrize("case", flat(OTHERS))
def test_causes_without_a_cut(case):
    cause, body = flat(OTHERS)[case]
    assert causes(explained(Net(body))) == of_b(cause)


@pytest.mark.parametrize("case", NEAR_MISSES)
def test_a_gradient_by_any_path_leaves_no_cause(case):
    assert causes(explained(Net(NEAR_MISSES[case]))) == {}


class Forgetful(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(WIDTH))
        self.listed = nn.ParameterList([torch.ones(1)])
        self.keyed = nn.ParameterDict({"shift": torch.ones(1)})

    def forward(self, x):
        return x.to(self.scale.dtype)


@pytest.mark.parametrize(
    ("call", "cause"),
    [(lambda c, x: c(x), "not-read"), (lambda c, x: c.forward(x), "not-read"), (lambda c, x: x, "not-called")],
)
def test_not_read_needs_its_module_to_have_run(call, cause):
    net = Net(lambda n, x: n.a(n.b(call(n.c, x))), c=Forgetful())
    assert causes(explained(net)) == dict.fromkeys(["c.scale", "c.listed.0", "c.keyed.shift"], cause)


def test_reading_a_weight_does_not_run_its_module():
    assert causes(explained(Net(lambda n, x: n.a(F.linear(x, n.b.weight))))) == {"b.bias": "not-called"}


def test_a_cut_in_the_loss_is_seen():
    found = explained(Net(lambda n, x: (n.a(x), n.b(x))), loss=lambda out: F.mse_loss(out[0], out[1].detach()))
    assert causes(found) == of_b("detached")


def test_what_happens_after_backward_explains_nothing():
    net = Net(lambda n, x: (n.a(x), n.b(x)), c=nn.Linear(WIDTH, 1))
    with explain(net) as found:
        used, ignored = net(batch())
        used.sum().backward()
        ignored.sum().item()
        with torch.no_grad():
            net.c(batch())
        torch.optim.AdamW(net.parameters()).step()
    assert causes(found) == {**of_b("not-in-loss"), "c.weight": "not-called", "c.bias": "not-called"}


def test_a_slope_without_create_graph_is_detached():
    def body(n, x):
        x.requires_grad_()
        return n.a(torch.autograd.grad(n.b(x).tanh().sum(), x)[0])

    assert causes(explained(Net(body))) == of_b("detached")


def test_autograd_grad_gives_no_gradient():
    net = Net(lambda n, x: n.a(n.b(x)))
    with explain(net) as found:
        torch.autograd.grad(net(batch()).sum(), list(net.parameters()))
    assert set(causes(found)) == {name for name, _ in net.named_parameters()}
    assert "No backward ran" in str(found)


def test_backward_with_inputs_is_not_blamed_on_the_model():
    net = Net(lambda n, x: n.a(n.b(x)))
    with explain(net) as found:
        torch.autograd.backward([net(batch()).sum()], inputs=list(net.a.parameters()))
    assert causes(found) == of_b("unknown")


def test_frozen_is_listed_apart():
    net = Net(lambda n, x: n.a(n.b(x)))
    net.b.requires_grad_(False)
    found = explained(net)
    assert causes(found) == of_b("frozen")
    assert (found.missing, found.tensor_coverage) == ([], 1)
    assert "Frozen (2 tensors): b.*" in str(found)


@pytest.mark.parametrize("during", [False, True])
def test_requires_grad_counts_as_it_was_in_the_forward(during):
    net = Net(lambda n, x: n.a(n.b(x)))
    net.b.requires_grad_(not during)
    with explain(net) as found:
        net.b.requires_grad_(during)
        net(batch()).sum().backward()
        net.b.requires_grad_(not during)
    assert causes(found) == ({} if during else of_b("frozen"))


@pytest.mark.parametrize("first_layer", [False, True])
@pytest.mark.parametrize("cure", [None, "clear", "disable"])
def test_autocast_cache(first_layer, cure):
    def body(n, x):
        with torch.autocast("cpu", dtype=torch.bfloat16, cache_enabled=cure != "disable"):
            with torch.no_grad():
                target = n.b(x)
            if cure == "clear":
                torch.clear_autocast_cache()
            return (n.a(n.b(x)) if first_layer else n.b(n.a(x))) - target

    assert causes(explained(Net(body))) == (of_b("autocast-cache") if cache_drops_gradients() and not cure else {})


@pytest.mark.parametrize("case", ["no-grad: with_block", "detached: method", "non-differentiable: comparison"])
def test_autocast_alone_is_not_blamed(case):
    cause, body = flat(CUTS)[case]
    assert causes(explained(Net(torch.autocast("cpu", dtype=torch.bfloat16)(body)))) == of_b(cause)


def test_a_backward_hook_does_not_tie_outputs_together():
    net = Net(lambda n, x: (n.a(x), n.b(x)))
    net.register_full_backward_hook(lambda *_: None)
    assert causes(explained(net, loss=lambda out: out[0].sum())) == of_b("not-in-loss")


def test_the_report_is_there_when_backward_refuses():
    net = Net(lambda n, x: n.b(x).detach())
    with pytest.raises(RuntimeError, match="does not require grad"), explain(net) as found:
        net(batch()).sum().backward()
    assert causes(found) == {"a.weight": "not-called", "a.bias": "not-called", **of_b("detached")}


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscript_is_followed_through_and_not_guessed_at():
    scripted = torch.jit.script(nn.Sequential(nn.Linear(WIDTH, WIDTH)))
    found = explained(Net(lambda n, x: n.a(n.c(n.b(x).detach()).detach()), c=scripted))
    assert causes(found) == {**of_b("detached"), "c.0.weight": "unknown", "c.0.bias": "unknown"}
