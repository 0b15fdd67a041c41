"""A branch that is never called."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from launch import main, replica_drift, say


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 32), nn.ReLU())
        self.head = nn.Linear(32, 2)
        self.auxiliary_head = nn.Linear(32, 5)  # Left over from pretraining.

    def forward(self, x):
        return self.head(self.body(x))


def train(rank, stock):
    model = DistributedDataParallel(Classifier())
    if not stock:
        gradpatch.patch(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    torch.manual_seed(rank)
    for _ in range(30):
        x = torch.randn(32, 8)
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), (x[:, 0] > 0).long())
        loss.backward()
        optimizer.step()
    say(f"Loss {loss:.3f}. The unused head's gradient is {model.module.auxiliary_head.weight.grad}.")
    say(f"Replicas differ by {replica_drift(model.module):g}.")


if __name__ == "__main__":
    main(train)
