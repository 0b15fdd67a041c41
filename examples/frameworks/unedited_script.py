"""A DDP script that knows nothing of gradpatch, and fails by itself because each step skips some blocks.

torchrun --nproc-per-node 2 -m gradpatch run --report coverage.json examples/frameworks/unedited_script.py
gradpatch report coverage.json
"""

import random

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class StochasticDepth(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(4))
        self.head = nn.Linear(8, 1)
        self.forgotten_head = nn.Linear(8, 1)  # The report points this one out.

    def forward(self, x):
        for block in self.blocks:
            if random.random() < 0.5:
                x = x + block(x)
        return self.head(x)


def main():
    dist.init_process_group("gloo")
    random.seed(dist.get_rank())
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(StochasticDepth())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02)
    for step in range(40):
        x = torch.randn(32, 8)
        loss = nn.functional.mse_loss(model(x), x.sum(1, keepdim=True))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 13 == 0 and dist.get_rank() == 0:
            print(f"step {step}: loss {loss:.2f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
