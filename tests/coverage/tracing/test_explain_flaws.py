"""What `explain` says of gradients that teach nothing, and of where to look."""

import collections
import inspect
import re
from pathlib import Path

import pytest
import torch
from torch import nn

from gradpatch import explain
from gradpatch.testing import assert_full_coverage
from support import coverage_net
from support.coverage_net import WIDTH, Net, batch, line_of_cut, reentrant
from support.coverage_runs import causes, global_state, of_b
from support.flawed_nets import FLAWED, SOUND, chain, dead_relu, lora, masked_root

LABELS = torch.tensor([0, 1, 2])


def explained(net, loss=lambda output: output.square().sum()):
    with explain(net) as found:
        loss(net(batch())).backward()
    return found


def entry_of(found, name="b.weight"):
    return found.to_dict()["parameters"][name]


@pytest.mark.parametrize("name", FLAWED | SOUND)
def test_it_gives_the_runs_verdicts_for_one_step(name):
    build, reasons = (FLAWED | SOUND)[name]
    found = explained(build())
    assert (found.not_learning, found.tensor_coverage, causes(found)) == (reasons, 1, {})


@pytest.mark.parametrize(
    ("name", "operation"),
    [("dead_relu", "relu"), ("masked_root", "sqrt"), ("underflow", "float"), ("ignored_labels", "cross_entropy")],
)
def test_it_names_the_operation_and_the_line(name, operation):
    net = FLAWED[name][0]()
    line = net.body.__code__.co_firstlineno
    assert re.search(rf"from the backward of {operation}\(\) at \S*flawed_nets.py:{line}\n", str(explained(net)))


def test_a_zero_start_hides_no_dead_layer_and_is_excused_inside_a_checkpoint():
    zeros = {"up": nn.Parameter(torch.zeros(WIDTH, WIDTH)), "c": nn.Linear(WIDTH, WIDTH)}
    net = Net(lambda n, x: (h := n.a(x) + n.c(x) @ n.up) + (n.b(h) - 9).relu(), **zeros)
    assert explained(net).not_learning == of_b("zero-gradient")
    net = Net(lambda n, x: reentrant(lambda h: h + n.b(h) @ n.up, n.a(x)), up=zeros["up"])
    assert explained(net).not_learning == {}


def test_grad_scalers_overflow_is_told_from_nan():
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    found = explained(Net(chain), lambda output: scaler.scale(output.half().float().sum()))
    assert found.not_learning == {} and "overflowed under GradScaler" in str(found)
    assert explained(masked_root(), lambda output: scaler.scale(output.sum())).not_learning == of_b("non-finite")
    root_of_zero = Net(lambda n, x: n.a(x) + (n.b(x) - n.b(x)).square().sqrt())
    assert explained(root_of_zero, lambda output: scaler.scale(output.sum())).not_learning == of_b("non-finite")


def test_a_step_inside_the_block_shows_what_no_optimizer_holds():
    net, before = Net(chain), global_state()
    optimizer = torch.optim.SGD(net.a.parameters(), lr=0.1)
    with explain(net) as found:
        net(batch()).sum().backward()
        optimizer.step()
        net.zero_grad()
    assert found.not_learning == of_b("no-optimizer")
    assert global_state() == before and not net.b.weight._backward_hooks


@pytest.mark.filterwarnings("error")
def test_strict_fails_on_them():
    net, fresh = dead_relu(), lora()
    assert_full_coverage(net, lambda: net(batch()).sum().backward())
    assert_full_coverage(net, lambda: net(batch()).sum().backward(), ["b.*"], strict=True)
    assert_full_coverage(fresh, lambda: fresh(batch()).sum().backward(), strict=True)
    with pytest.raises(AssertionError, match=r"(?s)'b\.weight', 'b\.bias'.*zero-gradient"):
        assert_full_coverage(net, lambda: net(batch()).sum().backward(), strict=True)


def accuracy(logits):
    return (logits.argmax(-1) == LABELS).float().mean().item()


def logs_before_the_loss(n, x):
    n.log = {}
    n.log["accuracy"] = (n.b(x).argmax(-1) == LABELS).float().mean().item()
    return n.a(x)


def logs_through_a_helper(n, x):
    best, hits = 0, accuracy(n.b(x))
    if hits > best:
        n.best = hits
    return n.a(x)


def returns_it_beside_the_loss(n, x):
    def step():
        hits = accuracy(n.b(x))
        return n.a(x), hits

    loss, n.hits = step()
    return loss / 2


def returns_it_in_a_dict(n, x):
    def step():
        return {"hits": accuracy(n.b(x)), "loss": n.a(x)}

    out = step()
    return out["loss"] / 2


def collects_predictions(n, x):
    n.predictions = []
    n.predictions.extend(n.b(x).argmax(-1).cpu().numpy())
    n.level = n.b(x).mean().item()
    return n.a(x)


@pytest.mark.parametrize(
    "body",
    [
        logs_before_the_loss,
        logs_through_a_helper,
        returns_it_beside_the_loss,
        returns_it_in_a_dict,
        collects_predictions,
    ],
)
def test_a_metric_is_not_blamed_for_a_forgotten_loss(body):
    assert causes(explained(Net(body))) == of_b("not-in-loss")


def logged_then_in_the_loss(n, x):
    hidden = n.b(x)
    n.logged = hidden.mean().item()
    penalty = hidden.square().mean().item()  # cut
    n.also_logged = hidden.std().item()
    weighted = 0.1 * penalty
    return n.a(x) + weighted


def listed_then_in_the_loss(n, x):
    terms = []
    for row in n.b(x):
        terms.append(row.sum().item())  # cut
    return n.a(x) + torch.tensor(terms).mean()


def summed_from_a_dict(n, x):
    def terms():
        main = n.a(x)
        return {"main": main, "aux": n.b(x).sum().item()}  # cut

    losses = terms()
    return sum(losses.values())


def added_in_place(n, x):
    loss = n.a(x)
    loss += n.b(x).sum().item()  # cut
    return loss


def routes_by_a_number(n, x):
    choice = n.b(x).argmax().item()  # cut
    return [n.a][choice * 0](x)


def steers_a_branch(n, x):
    if n.b(x).sum() > -99:  # cut
        return n.a(x)
    return x


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (logged_then_in_the_loss, "detached"),
        (listed_then_in_the_loss, "detached"),
        (summed_from_a_dict, "detached"),
        (added_in_place, "detached"),
        (routes_by_a_number, "non-differentiable"),
        (steers_a_branch, "non-differentiable"),
    ],
)
def test_the_number_that_goes_into_the_loss_is_blamed(body, cause):
    entry = entry_of(explained(Net(body)))
    assert (entry["cause"], entry["line"]) == (cause, line_of_cut(body))


def test_what_never_ran_points_to_the_forward_that_passed_it_over():
    found = explained(Net(lambda n, x: n.a(x), scale=nn.Parameter(torch.ones(1))))
    place = (coverage_net.__file__, inspect.getsourcelines(Net.forward)[1])
    for name, detail in [("b.weight", "skipped by Net.forward"), ("scale", "unused in Net.forward")]:
        assert tuple(entry_of(found, name)[key] for key in ("file", "line", "detail")) == (*place, detail)


def test_a_model_that_is_entered_elsewhere_points_to_that_method():
    class Module(Net):
        def training_step(self):
            return self.a(batch()).sum()

    with explain(net := Module(None)) as found:
        net.training_step().backward()
    entry = entry_of(found)
    assert (entry["detail"], entry["line"]) == (
        "skipped by Module.training_step",
        Module.training_step.__code__.co_firstlineno,
    )


Pair = collections.namedtuple("Pair", "main aux")


@pytest.mark.parametrize(
    ("pack", "pick", "path"),
    [(lambda *both: both, 0, "[1]"), (Pair, 0, ".aux"), (lambda a, b: {"a": a, "b": [b]}, "a", "['b'][0]")],
)
def test_it_says_which_output_was_dropped(pack, pick, path):
    found = explained(Net(lambda n, x: pack(n.a(x), n.b(x).tanh())), lambda output: output[pick].sum())
    assert f"Net's output{path} is dropped" in str(found)


def test_one_no_grad_is_one_row_and_paths_are_relative(monkeypatch):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)

        def forward(self, x):
            x = self.first(x)
            return self.second(x)

    def body(n, x):
        with torch.no_grad():  # cut
            x = n.c(x)
        return chain(n, x)

    monkeypatch.chdir(Path(__file__).parent)
    (row,) = [line for line in str(explained(Net(body, c=Two()))).splitlines() if line.startswith("c.")]
    assert row.startswith("c.* ") and row.endswith(f"no_grad at test_explain_flaws.py:{line_of_cut(body)}")


def test_layers_in_a_plain_container_are_named():
    net = Net(lambda n, x: n.layers[0](chain(n, x)), layers=[nn.Linear(WIDTH, WIDTH)])
    net.heads, net.aliases = {"box": nn.Linear(1, 1)}, [net.a]
    net.teacher, net.a.parent = [nn.Linear(1, 1).requires_grad_(False)], [net]
    assert "checkpoint: 'layers[0]', \"heads['box']\". Use nn.ModuleList" in str(explained(net))
