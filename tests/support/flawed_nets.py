"""Models in which every parameter gets a gradient, with the reasons for which some still do not learn."""

import torch
import torch.nn.functional as F
from torch import nn

from support.coverage_net import WIDTH, Net
from support.coverage_runs import of_b


def chain(n, x):
    return n.b(n.a(x))


def dead_relu():
    return Net(lambda n, x: n.a(x) + (n.b(x) - 9).relu())


def masked_root():
    return Net(lambda n, x: n.a(x) + torch.where(x > 9, (n.b(x) - 9).sqrt(), 0))


def underflow():
    return Net(lambda n, x: n.a(x) + 1e-12 * n.b(x).half().float())


def ignored_labels():
    return Net(lambda n, x: n.a(x) + F.cross_entropy(n.b(x), torch.full((len(x),), -100), reduction="sum"))


def routed():
    def body(n, x):
        chosen = 2 * (x[:, 0] > 0).long()
        return torch.einsum("ti,tio->to", chain(n, x), n.experts[chosen]) + n.biases[chosen]

    return Net(body, experts=nn.Parameter(torch.randn(4, WIDTH, WIDTH)), biases=nn.Parameter(torch.zeros(4, WIDTH)))


def lora():
    return Net(lambda n, x: n.a(x) + n.b(x) @ n.up, up=nn.Parameter(torch.zeros(WIDTH, WIDTH)))


def zero_gates():
    """Two in a row, as in adaLN-Zero."""
    zeros = {name: nn.Parameter(torch.zeros(WIDTH)) for name in ("gate", "last")}
    return Net(lambda n, x: 1 + (n.a(x) + n.gate.tanh() * n.b(x)) * n.last, **zeros)


def unseen_rows():
    return Net(lambda n, x: chain(n, x + n.table(torch.tensor([1]))), table=nn.Embedding(9, WIDTH))


def unused_channels_and_prompts():
    def body(n, x):
        return chain(n, x + n.prompts[0]) + n.c(x[None])[0, :1]

    return Net(body, c=nn.Conv1d(3, 3, 3, padding=1), prompts=nn.Parameter(torch.randn(9, 3, WIDTH)))


FLAWED = {
    "dead_relu": (dead_relu, of_b("zero-gradient")),
    "masked_root": (masked_root, of_b("non-finite")),
    "underflow": (underflow, of_b("zero-gradient")),
    "ignored_labels": (ignored_labels, of_b("zero-gradient")),
    "routed": (routed, {"experts": "idle-slices", "biases": "idle-slices"}),
}
SOUND = {build.__name__: (build, {}) for build in (lora, zero_gates, unseen_rows, unused_channels_and_prompts)}
