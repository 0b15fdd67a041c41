"""A graph network whose sampled batch lacks some edge types on some ranks."""

import random

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from launch import main, replica_drift, say

EDGE_TYPES = {"cites": 1.0, "writes": -0.5, "reviews": 0.25}  # How much of a neighbour's first feature counts.
NODES = 40


class RelationalLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.messages = nn.ModuleDict({kind: nn.Linear(4, 1) for kind in EDGE_TYPES})

    def forward(self, features, edges):
        total = features.new_zeros(NODES, 1)
        for kind, (sources, targets) in edges.items():
            total = total.index_add(0, targets, self.messages[kind](features[sources]))
        return total


def sample_batch(sampler):
    features, labels = torch.randn(NODES, 4), torch.zeros(NODES, 1)
    edges = {kind: torch.randint(NODES, (2, 30)) for kind in sampler.sample(list(EDGE_TYPES), 2)}
    for kind, (sources, targets) in edges.items():
        labels.index_add_(0, targets, EDGE_TYPES[kind] * features[sources, :1])
    return features, edges, labels


def train(rank, stock):
    model = DistributedDataParallel(RelationalLayer())
    if not stock:
        gradpatch.patch(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    sampler = random.Random(rank)
    torch.manual_seed(rank)
    for _ in range(80):
        features, edges, labels = sample_batch(sampler)
        optimizer.zero_grad()
        nn.functional.mse_loss(model(features, edges), labels).backward()
        optimizer.step()
    for kind, truth in EDGE_TYPES.items():
        say(f"{kind}: learned {model.module.messages[kind].weight[0, 0]:.2f}, true {truth:.2f}")
    say(f"Replicas differ by {replica_drift(model.module):g}.")


if __name__ == "__main__":
    main(train)
