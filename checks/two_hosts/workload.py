"""The model and the data, and what one process makes of them. Plain torch: the reference must not use gradpatch."""

import torch
from torch import Tensor, nn

STEPS = 30
_WIDTH = 64


class Branching(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor(0.5))  # Gives DDP's forward a collective of its own.
        self.trunk = nn.Linear(_WIDTH, _WIDTH)
        self.heads = nn.ModuleList(nn.Linear(_WIDTH, _WIDTH) for _ in range(7))
        self.rare = nn.Linear(_WIDTH, _WIDTH)
        self.never_used = nn.Linear(_WIDTH, _WIDTH)

    def forward(self, step: int, rank: int) -> Tensor:
        """The loss of this rank's batch. Ranks take different heads, and some heads rest in each step."""
        generator = torch.Generator().manual_seed(1000 * step + rank)
        inputs, targets = torch.randn(2, 8, _WIDTH, generator=generator, dtype=torch.float64)
        hidden = self.trunk(inputs * self.scale).tanh()
        if rank == 1 and step % 7 == 3:
            hidden = self.rare(hidden)
        return (self.heads[(step // 2 + rank) % len(self.heads)](hidden) - targets).square().mean()


def build() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = Branching().double()
    # Momentum and decay tell a zero gradient from none; unlike Adam, SGD also shows a wrong divisor.
    return model, torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, weight_decay=0.01)


def one_process_weights(world_size: int) -> dict[str, Tensor]:
    model, optimizer = build()
    for step in range(STEPS):
        optimizer.zero_grad()
        (sum(model(step, rank) for rank in range(world_size)) / world_size).backward()
        optimizer.step()
    return model.state_dict()
