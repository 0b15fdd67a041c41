"""The small model, and the parts, that the coverage tests build their cases from."""

import functools
import inspect

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 4


class Net(nn.Module):
    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        self.a, self.b = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        for name, member in members.items():
            setattr(self, name, member)

    def forward(self, x):
        return self.body(self, x)


def batch():
    return torch.linspace(-1, 1, 3 * WIDTH).view(3, WIDTH)


def line_of_cut(body):
    lines, first = inspect.getsourcelines(body)
    return first + next((i for i, line in enumerate(lines) if line.rstrip().endswith("# cut")), 0)


reentrant = functools.partial(checkpoint, use_reentrant=True)


class StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        with torch.no_grad():
            return (x.detach() > 0).float()

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class ThroughNumpy(StraightThrough):
    @staticmethod
    def forward(ctx, x):
        return torch.from_numpy(np.tanh(x.detach().numpy()))


class ReturnsNone(StraightThrough):
    @staticmethod
    def backward(ctx, gradient):
        return None
