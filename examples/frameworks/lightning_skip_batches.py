"""A two-task LightningModule whose ranks pick their own task and drop their own bad batches.

python examples/frameworks/lightning_skip_batches.py
"""

import lightning
import torch
from gradpatch.integrations.lightning import GradPatchCallback
from torch import nn
from torch.utils.data import DataLoader


class TwoTasks(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.trunk = nn.Sequential(nn.Linear(8, 32), nn.ReLU())
        self.heads = nn.ModuleDict({"sum": nn.Linear(32, 1), "max": nn.Linear(32, 1)})

    def training_step(self, batch):
        task, x, target = batch
        if x.isnan().any():
            return None  # Without the callback, Lightning refuses this on more than one rank.
        return nn.functional.mse_loss(self.heads[task](self.trunk(x)).squeeze(1), target)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02)


def make_batch(index):
    x = torch.randn(32, 8)
    task, target = ("sum", x.sum(1)) if index % 3 else ("max", x.amax(1))
    if index % 7 == 0:
        x[0, 0] = torch.nan
    return task, x, target


def main():
    lightning.seed_everything(0)
    model, callback = TwoTasks(), GradPatchCallback()
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp_spawn",
        callbacks=[callback],
        max_epochs=2,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
    )
    trainer.fit(model, DataLoader([make_batch(index) for index in range(60)], batch_size=None))
    with torch.no_grad():
        print(f"loss on new data: {model.training_step(make_batch(1)):.3f}")
    print(f"parameters that never learned: {callback.report().missing}")


if __name__ == "__main__":
    main()
