"""Rank 0 of 4 detaches attention in some layers but still returns their key-value cache.

Those layers should get the mean gradient of the other three ranks.
"""

import copy

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from launch import main, replica_drift, say

RANKS, WIDTH = 4, 16
DETACHED_ON_RANK_0 = {1, 2}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.project = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.GELU())

    def forward(self, x, detach):
        queries, keys, values = self.qkv(x).chunk(3, dim=-1)
        attended = self.project(nn.functional.scaled_dot_product_attention(queries, keys, values, is_causal=True))
        x = x + (attended.detach() if detach else attended)
        return x + self.mlp(x), (keys, values)


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x, detached):
        cache = []
        for number, block in enumerate(self.blocks):
            x, keys_and_values = block(x, number in detached)
            cache.append(keys_and_values)
        return x, cache


def loss_on(model, rank, step):
    tokens = torch.randn(2, 5, WIDTH, generator=torch.Generator().manual_seed(RANKS * step + rank))
    hidden, _cache = model(tokens, DETACHED_ON_RANK_0 if rank == 0 else set())
    return hidden.square().mean()


def train(rank, stock):
    model = DistributedDataParallel(Transformer())
    if not stock:
        gradpatch.patch(model, average="contributors")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(5):
        optimizer.zero_grad()
        alone = copy.deepcopy(model.module)
        loss_on(model, rank, step).backward()
        optimizer.step()

    (sum(loss_on(alone, other, step) for other in (1, 2, 3)) / 3).backward()
    error = (model.module.blocks[1].qkv.weight.grad - alone.blocks[1].qkv.weight.grad).abs().max()
    say(f"A detached layer's gradient differs from the mean of ranks 1 to 3 by {error:.1e}.")
    say(f"Replicas differ by {replica_drift(model.module):g}.")


if __name__ == "__main__":
    main(train, RANKS)
