"""Forwards that leave `n.b` without a gradient, by cause, and forwards that only look as if they did.

A line that ends in `# cut` is the one that the explanation must point at. For a lambda, it is the lambda's line.
"""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from support.coverage_net import WIDTH, ReturnsNone, StraightThrough, ThroughNumpy, reentrant


def with_block(n, x):
    with torch.no_grad():
        target = n.b(x)  # cut
    return n.a(x) - target


def grad_switched_off(n, x):
    torch.set_grad_enabled(False)
    target = n.b(x)  # cut
    torch.set_grad_enabled(True)
    return n.a(x) - target


def inference(n, x):
    with torch.inference_mode():
        target = n.b(x)  # cut
    return n.a(x) - target


def decorated(n, x):
    @torch.no_grad()
    def teacher():
        return n.b(x)  # cut

    return n.a(x) - teacher()


def result_under_no_grad(n, x):
    hidden = n.b(x)
    with torch.no_grad():
        hidden = hidden.softmax(-1)  # cut
    return n.a(hidden)


def added_in_place_under_no_grad(n, x):
    out, extra = n.a(x), n.b(x)
    with torch.no_grad():
        out += extra  # cut
    return out


def no_grad_and_dropped(n, x):
    with torch.no_grad():
        n.b(x)  # cut
    return n.a(x)


def no_grad_inside_checkpoint(n, x):
    def block(hidden):
        with torch.no_grad():
            target = n.b(hidden)  # cut
        return hidden * target

    return reentrant(block, n.a(x))


def checkpoint_inside_no_grad(n, x):
    with torch.no_grad():
        target = reentrant(n.b, x)  # cut
    return n.a(x) - target


def detached_in_place(n, x):
    hidden = n.b(x).tanh()
    hidden.detach_()  # cut
    return n.a(hidden)


def first_of_two_cuts(n, x):
    hidden = n.b(x).detach()  # cut
    return n.a(x) * hidden.argmax()


def logged_and_detached(n, x):
    hidden = n.b(x)
    hidden.mean().item()
    return n.a(hidden.detach())  # cut


def detached_into_a_view(n, x):
    buffer = torch.zeros_like(x)
    buffer[0].copy_(n.b(x)[0].detach())  # cut
    return n.a(buffer)


def detached_by_assignment(n, x):
    buffer = torch.zeros_like(x)
    buffer[0] = n.b(x)[0].data  # cut
    return n.a(buffer)


def assigned_to_data(n, x):
    hidden = torch.empty_like(x)
    hidden.data = n.b(x)  # cut
    return n.a(hidden)


def detached_inside_checkpoint(n, x):
    def block(hidden):
        with torch.no_grad():
            hidden.norm()
        return hidden * n.b(hidden).detach()  # cut

    return reentrant(block, n.a(x))


def branch_on_result(n, x):
    scale = 2 if n.b(x).sum() > 0 else 3  # cut
    return n.a(x) * scale


def dropped(n, x):
    n.b(x).tanh()
    return n.a(x)


def kept_for_logging(n, x):
    n.last = n.b(x).detach()
    return n.a(x)


def only_checked(n, x):
    hidden = n.b(x)
    assert hidden.abs().max() < 100, hidden
    print(hidden, hidden.mean().item())
    if torch.isfinite(hidden).all():
        torch.distributions.Normal(hidden, 1.0)
    return n.a(x)


def only_its_shape(n, x):
    hidden = n.b(x)
    return n.a(x).view_as(hidden).to(hidden) + torch.zeros_like(hidden) + hidden.new_ones(hidden.shape)


def also_a_teacher(n, x):
    with torch.no_grad():
        target = n.b(x)
    n.b(x)
    return n.a(x) - target


def used_with_and_without_grad(n, x):
    with torch.no_grad():
        target = n.b(x)
    return n.b(n.a(x)) - target


def grad_enabled_again(n, x):
    with torch.no_grad(), torch.enable_grad():
        hidden = n.b(x)
    return n.a(hidden)


def straight_through_by_hand(n, x):
    soft = n.b(x).sigmoid()
    return n.a(soft + ((soft > 0.5).float() - soft).detach())


# These name a line.
CUTS = {
    "no-grad": {
        body.__name__: body
        for body in (
            with_block,
            grad_switched_off,
            inference,
            decorated,
            result_under_no_grad,
            added_in_place_under_no_grad,
            no_grad_and_dropped,
            no_grad_inside_checkpoint,
            checkpoint_inside_no_grad,
        )
    },
    "detached": {
        "method": lambda n, x: n.a(n.b(x).detach()),
        "function": lambda n, x: n.a(torch.detach(input=n.b(x))),
        "aten": lambda n, x: n.a(torch.ops.aten.detach.default(n.b(x))),
        "data": lambda n, x: n.a(n.b(x).data),
        "item": lambda n, x: n.a(x) + 0.1 * n.b(x).sum().item(),
        "float": lambda n, x: n.a(x) * float(n.b(x).sum()),
        "math": lambda n, x: n.a(x) * math.exp(n.b(x).sum()),
        "tolist": lambda n, x: n.a(torch.tensor(n.b(x).tolist())),
        "numpy": lambda n, x: n.a(torch.from_numpy(n.b(x).detach().numpy() * 2)),
        "forced numpy": lambda n, x: n.a(torch.as_tensor(n.b(x).numpy(force=True) * 2)),
        "tensor": lambda n, x: n.a(torch.tensor(n.b(x), requires_grad=True)),
        "list of losses": lambda n, x: n.a(x) + torch.tensor([row.sum() for row in n.b(x)]).mean(),
        "as_tensor of a list": lambda n, x: n.a(x) + torch.as_tensor([n.b(x).sum()]),
        "legacy constructor": lambda n, x: n.a(x) + torch.Tensor([n.b(x).sum()]),
        "new_tensor": lambda n, x: n.a(x.new_tensor(n.b(x))),
        "new leaf": lambda n, x: n.a(n.b(x).detach().clone().requires_grad_()),
        "Parameter": lambda n, x: n.a(nn.Parameter(n.b(x))),
        "Variable": lambda n, x: n.a(torch.autograd.Variable(n.b(x))),
        "the weights": lambda n, x: n.a(F.linear(x, n.b.weight.data, n.b.bias.detach())),
        "deepcopy": lambda n, x: n.a(copy.deepcopy(n.b)(x)),
        "after a custom function": lambda n, x: n.a(ThroughNumpy.apply(n.b(x)).detach()),
        "after a straight-through": lambda n, x: n.a(StraightThrough.apply(n.b(x)).detach()),
        "before a checkpoint": lambda n, x: checkpoint(n.a, n.b(x).detach(), use_reentrant=False),
        "after a checkpoint": lambda n, x: n.a(x) + reentrant(n.b, n.a(x)).detach(),
        "forward called directly": lambda n, x: n.a(n.b.forward(x).detach()),
        **{
            body.__name__: body
            for body in (
                detached_in_place,
                first_of_two_cuts,
                logged_and_detached,
                detached_into_a_view,
                detached_by_assignment,
                assigned_to_data,
                detached_inside_checkpoint,
            )
        },
    },
    "non-differentiable": {
        "argmax": lambda n, x: n.a(F.one_hot(n.b(x).argmax(-1), WIDTH).float()),
        "comparison": lambda n, x: n.a(x) * (n.b(x) > 0),
        "where": lambda n, x: torch.where(torch.ge(n.b(x), 0), n.a(x), 0),
        "long": lambda n, x: n.a(n.b(x).long().float()),
        "to": lambda n, x: n.a(x) * n.b(x).to(torch.int32),
        "topk indices": lambda n, x: n.a(x).gather(1, n.b(x).topk(2).indices),
        "max indices": lambda n, x: n.a(x)[:, n.b(x).max(-1)[1]],
        "argsort": lambda n, x: n.a(x) * n.b(x).argsort(),
        "multinomial": lambda n, x: n.a(x) * torch.multinomial(n.b(x).softmax(-1), 1),
        "slice bound": lambda n, x: n.a(x)[n.b(x).argmax() // 100 :],
        "then item": lambda n, x: n.a(x) * n.b(x).argmax().item(),
        "then detach": lambda n, x: n.a(x) * n.b(x).argmax().detach(),
        "inside a checkpoint": lambda n, x: reentrant(lambda h: h * n.b(h).argmax(), n.a(x)),
        "branch": branch_on_result,
    },
    "checkpoint-input": {
        "module": lambda n, x: n.a(reentrant(n.b, x)),
        "closure": lambda n, x: n.a(reentrant(lambda: n.b(x).tanh())),
        "input detached": lambda n, x: n.a(x) + reentrant(n.b, n.a(x).detach()),
        "input inside a list": lambda n, x: n.a(x) + reentrant(lambda hs: n.b(hs[0]), [n.a(x)]),
        "nested": lambda n, x: n.a(reentrant(lambda h: reentrant(n.b, h), x)),
    },
}

OTHERS = {
    "not-called": {
        "left out": lambda n, x: n.a(x),
        "asked for its type": lambda n, x: n.a(x.to(n.b.weight).type_as(n.b.bias).to(n.b.weight.dtype)),
        "saved and clamped": lambda n, x: (n.state_dict(), n.b.bias.data.clamp_(-1, 1), n.a(x))[-1],
        "asked for its shape": lambda n, x: n.a(x) + torch.zeros_like(n.b.bias) * len(n.b.weight),
    },
    "not-in-loss": {
        **{body.__name__: body for body in (dropped, kept_for_logging, only_checked, only_its_shape, also_a_teacher)},
        "other half of a tuple": lambda n, x: (n.a(x), n.b(x))[0],
        "metric": lambda n, x: (n.a(x), n.b(x).argmax())[0],
        "custom function": lambda n, x: (n.a(x), ThroughNumpy.apply(n.b(x)))[0],
        "inside a checkpoint": lambda n, x: reentrant(lambda h: (h * 2, n.b(h))[0], n.a(x)),
        "checkpointed": lambda n, x: (n.a(x), checkpoint(n.b, x, use_reentrant=False))[0],
    },
    "unknown": {
        "backward returns None": lambda n, x: n.a(ReturnsNone.apply(n.b(x))),
        "under vmap": lambda n, x: (n.a(x), torch.vmap(n.b)(x))[0],
    },
}

NEAR_MISSES = {
    "detached on one path": lambda n, x: n.a(n.b(x).detach()) + n.b(x),
    "logged": lambda n, x: n.a(n.b(x)) * (n.b(x).sum().item() is not None),
    "mask of itself": lambda n, x: n.a(n.b(x) * (n.b(x) > 0)),
    "topk values": lambda n, x: n.a(x) * n.b(x).topk(1).values,
    "zero gradient": lambda n, x: n.a(x) + 0 * n.b(x).round(),
    "read without a call": lambda n, x: n.a(F.linear(x, n.b.weight, n.b.bias)),
    "as_tensor": lambda n, x: n.a(torch.as_tensor(n.b(x), dtype=torch.float64).float()),
    "custom function": lambda n, x: n.a(ThroughNumpy.apply(StraightThrough.apply(n.b(x)))),
    "checkpoint with a live input": lambda n, x: reentrant(n.b, n.a(x)),
    "checkpoint that is not reentrant": lambda n, x: n.a(checkpoint(n.b, x, use_reentrant=False)),
    "vmap": lambda n, x: n.a(torch.vmap(n.b)(x)),
    **{body.__name__: body for body in (used_with_and_without_grad, grad_enabled_again, straight_through_by_hand)},
}


def flat(table):
    return {f"{cause}: {name}": (cause, body) for cause, bodies in table.items() for name, body in bodies.items()}
