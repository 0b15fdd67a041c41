"""A model under FSDP2 whose vision tower runs only for batches with an image.

Under stock FSDP2, a rank with a text-only batch skips the tower's all-gather, and the job hangs.
"""

import datetime

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import gradpatch
import launch


class Captioner(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Linear(8, 8)
        self.language = nn.Linear(8, 1)

    def forward(self, text, image):
        return self.language(text if image is None else text + self.tower(image))


def train(rank, stock):
    # A short timeout, so that the hang soon ends.
    group = dist.new_group(timeout=datetime.timedelta(seconds=5))
    model, mesh = Captioner(), DeviceMesh.from_group(group, "cpu")
    fully_shard(model.tower, mesh=mesh)
    fully_shard(model, mesh=mesh)
    if not stock:
        gradpatch.patch(model)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(rank)
    for step in range(100):
        text, image = torch.randn(16, 8), torch.randn(16, 8) if step % 2 == rank else None
        target = text[:, :1] if image is None else text[:, :1] + image[:, :1]
        loss = (model(text, image) - target).square().mean()
        dist.all_reduce(logged := loss.detach() / dist.get_world_size())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    launch.say(f"Loss {logged:.4f} after 100 steps, in each of which one rank had no image.")


if __name__ == "__main__":
    launch.main(train)
