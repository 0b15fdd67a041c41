"""Batches of unequal size, and one process that sums the loss of every item and divides once."""

import random

import torch

from support.one_process import RANKS, Branching, sgd, weights


def items_of(rank, index, sizes=(0, 1, 2, 30)):
    """A batch for `Branching`. Its loss is 0 / 0 if it is empty."""
    choose = random.Random(f"{rank} {index}").choice
    x = torch.randn(choose(sizes), 4, generator=torch.Generator().manual_seed(100 * rank + index))
    return x, choose(range(3))


def backward_over_items(model, batches):
    model.zero_grad()
    batches = [(x, head) for x, head in batches if len(x)]
    for x, head in batches:
        (model(x, head) * len(x) / sum(len(x) for x, _ in batches)).backward()
    return [parameter.grad for parameter in model.parameters()]


def trained_on_items(batches, accumulate=1, ranks=RANKS, **sizes):
    model = Branching()
    optimizer = sgd(model.parameters())
    for start in range(0, batches, accumulate):
        indices = range(start, start + accumulate)
        backward_over_items(model, [items_of(rank, index, **sizes) for rank in range(ranks) for index in indices])
        optimizer.step()
    return weights(model)
