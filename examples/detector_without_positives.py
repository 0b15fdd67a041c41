"""A detector whose box output stays out of the loss when a batch has no positives."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from launch import main, replica_drift, say


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = nn.Sequential(nn.Linear(6, 32), nn.ReLU())
        self.scores, self.boxes = nn.Linear(32, 1), nn.Linear(32, 4)

    def forward(self, anchors):
        features = self.backbone(anchors)
        return {"scores": self.scores(features).squeeze(1), "boxes": self.boxes(features)}


def train(rank, stock):
    model = DistributedDataParallel(Detector())
    if not stock:
        gradpatch.patch(model)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    torch.manual_seed(rank)
    empty_batches = 0
    for _ in range(60):
        anchors = torch.randn(16, 6)
        positive = anchors[:, 0] > 1.7
        optimizer.zero_grad()
        output = model(anchors)
        loss = nn.functional.binary_cross_entropy_with_logits(output["scores"], positive.float())
        if positive.any():
            loss = loss + nn.functional.smooth_l1_loss(output["boxes"][positive], anchors[positive, 2:])
        else:
            empty_batches += 1
        loss.backward()
        optimizer.step()
    say(f"Rank 0 had no positives in {empty_batches} of 60 batches.")
    say(f"Replicas differ by {replica_drift(model.module):g}.")


if __name__ == "__main__":
    main(train)
