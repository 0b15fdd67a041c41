"""A target computed under no_grad inside autocast. Before torch 2.11, that stops the weights from learning."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from launch import main, replica_drift, say


class SelfDistiller(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 8))
        self.norm = nn.LayerNorm(8)

    def forward(self, x):
        with torch.no_grad():  # Autocast caches the encoder's weights here, without a path for their gradients.
            target = self.encoder(x)
        return nn.functional.mse_loss(self.norm(self.encoder(x + torch.randn_like(x)).float()), target.float())


def train(rank, stock):
    model = DistributedDataParallel(SelfDistiller())
    if not stock:
        gradpatch.patch(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    torch.manual_seed(rank)
    for _ in range(10):
        optimizer.zero_grad()
        with torch.autocast("cpu", dtype=torch.bfloat16):
            loss = model(torch.randn(16, 8))
        loss.backward()
        optimizer.step()
    if torch.__version__ >= "2.11":
        say(f"torch {torch.__version__} no longer has this bug, so stock DDP works too. Try torch 2.10 or older.")
    say(f"The encoder's gradient has norm {model.module.encoder[0].weight.grad.norm():.3f}.")
    say(f"Replicas differ by {replica_drift(model.module):g}.")


if __name__ == "__main__":
    main(train)
