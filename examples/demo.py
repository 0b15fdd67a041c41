"""Train a multi-task model on scikit-learn's digits, on two ranks. Each batch has labels for only some tasks."""

import copy
import random
import sys

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from launch import largest_difference, replica_drift, run, say

RANKS, STEPS, BATCH, HELD_OUT = 2, 400, 32, 360
TASKS = {  # The number of classes, and the label of a digit.
    "digit": (10, lambda digit: digit),
    "is_even": (2, lambda digit: (digit % 2 == 0).long()),
    "above_four": (2, lambda digit: (digit > 4).long()),
    "has_a_loop": (2, lambda digit: torch.isin(digit, torch.tensor([0, 6, 8, 9])).long()),
}


class MultiTask(nn.Module):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(64, 128), nn.Tanh(), nn.Linear(128, 64), nn.Tanh())
        self.heads = nn.ModuleDict({task: nn.Linear(64, classes) for task, (classes, _) in TASKS.items()})
        self.decoder = nn.Linear(64, 64)  # Nothing calls it. The coverage table will say so.

    def forward(self, images, tasks):
        features = self.trunk(images)
        return {task: self.heads[task](features) for task in tasks}


def load():
    data = load_digits()
    order = torch.randperm(len(data.target), generator=torch.Generator().manual_seed(0))
    images, digits = torch.tensor(data.data / 8 - 1)[order], torch.tensor(data.target)[order]
    return (images[HELD_OUT:], digits[HELD_OUT:]), (images[:HELD_OUT], digits[:HELD_OUT])


def loss_on(model, data, rank, step):
    sampler = random.Random(RANKS * step + rank)
    images, digits = data
    rows = sampler.sample(range(len(digits)), BATCH)
    logits = model(images[rows], sampler.sample(list(TASKS), sampler.randint(1, 2)))
    return sum(nn.functional.cross_entropy(logits[task], TASKS[task][1](digits[rows])) for task in logits)


def accuracies(model, data):
    images, digits = data
    with torch.no_grad():
        logits = model(images, TASKS)
    return {task: (logits[task].argmax(1) == label(digits)).double().mean() for task, (_, label) in TASKS.items()}


def new_optimizer(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3)


def train_in_one_process(model, data):
    optimizer = new_optimizer(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(loss_on(model, data, rank, step) for rank in range(RANKS)) / RANKS).backward()
        optimizer.step()
    return model


def train(rank, stock):
    training, held_out = load()
    module = MultiTask().double()  # So that rounding does not blur the comparison with one process.
    untrained = copy.deepcopy(module)
    model = DistributedDataParallel(module)
    if not stock:
        gradpatch.patch(model)
    optimizer = new_optimizer(model)
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = loss_on(model, training, rank, step)
        loss.backward()
        optimizer.step()
        if (step + 1) % 80 == 0:
            digit = accuracies(module, held_out)["digit"]
            say(f"step {step + 1:3}/{STEPS}  loss {loss:.3f}  held-out digit accuracy {digit:.1%}")

    drift, coverage = replica_drift(module), gradpatch.report(model, gather=True)
    if rank == 0:
        scores = ", ".join(f"{task} {score:.1%}" for task, score in accuracies(module, held_out).items())
        difference = largest_difference(module, train_in_one_process(untrained, training))
        say(f"\nHeld-out accuracy: {scores}")
        say(f"Largest weight difference between the ranks: {drift:g}")
        say(f"Largest weight difference from one process: {difference:.1e}")
        say(f"\n{coverage}")


if __name__ == "__main__":
    print("1. Stock DDP", flush=True)
    run(train, True, RANKS)
    print("\n2. The same script with gradpatch.patch(model)", flush=True)
    sys.exit(0 if run(train, False, RANKS) else 1)
