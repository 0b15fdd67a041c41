"""The internals of optimizers and of GradScaler."""

from torch import Tensor
from torch.amp import GradScaler
from torch.optim import Optimizer


def steps_on_gradients_as_they_are(optimizer: Optimizer) -> bool:
    """Whether its step is torch's own and has no pre-hook. Any other may first average the gradients."""
    return type(optimizer).__module__.startswith("torch.optim.") and not optimizer._optimizer_step_pre_hooks


def found_overflow(optimizer: Optimizer) -> bool:
    """Whether GradScaler has told this fused optimizer to change nothing in its step. It waits for the device."""
    return bool(getattr(optimizer, "found_inf", None))


def loss_scale(scaler: GradScaler) -> Tensor | None:
    """The scale on its device, or None if it has scaled nothing. `get_scale` would wait for it."""
    return getattr(scaler, "_scale", None)
