"""The internals of CUDA streams."""

import torch

_CYCLES_PER_SECOND = 1.5e9  # Roughly, on any recent GPU.


def delay_stream(seconds: float) -> None:
    """Keep the current stream busy for about that long, while the host goes on."""
    torch.cuda._sleep(int(seconds * _CYCLES_PER_SECOND))
