"""Why a gradient can be missing, and what to do about it."""

from dataclasses import dataclass
from typing import NamedTuple

NOT_CALLED = "not-called"
NOT_READ = "not-read"
NO_GRAD = "no-grad"
DETACHED = "detached"
NON_DIFFERENTIABLE = "non-differentiable"
NOT_IN_LOSS = "not-in-loss"
CHECKPOINT_INPUT = "checkpoint-input"
AUTOCAST_CACHE = "autocast-cache"
FROZEN = "frozen"
UNKNOWN = "unknown"


class Advice(NamedTuple):
    """What a cause means, and how to fix it."""

    meaning: str
    cure: str


ADVICE = {
    NOT_CALLED: Advice(
        "Its module never ran, and nothing read it.",
        "Call the module, or remove or freeze it if it is not meant to train.",
    ),
    NOT_READ: Advice(
        "Its module ran without reading it.",
        "Use it in forward, or remove or freeze it if it is left over.",
    ),
    NO_GRAD: Advice(
        "It, or its result, was used only under no_grad or inference_mode.",
        "Move that use out of the block, or freeze the parameter if it is not meant to train.",
    ),
    DETACHED: Advice(
        "Its path to the loss was cut.",
        "Pass on the tensor itself, and join tensors with torch.stack or torch.cat; if the cut is meant, freeze it.",
    ),
    NON_DIFFERENTIABLE: Advice(
        "Its path to the loss goes through an operation that has no derivative.",
        "Use a soft form, such as softmax for argmax or sigmoid for a comparison, or a straight-through estimator.",
    ),
    NOT_IN_LOSS: Advice(
        "Its result was computed, and the loss does not depend on it.",
        "Add the result to the loss, or remove or freeze the part that computes it.",
    ),
    CHECKPOINT_INPUT: Advice(
        "It sits in a reentrant checkpoint none of whose inputs requires grad.",
        "Pass use_reentrant=False to checkpoint, or call requires_grad_() on an input.",
    ),
    AUTOCAST_CACHE: Advice(
        "Autocast cached its cast under no_grad, and the later use took that copy.",
        "Call torch.clear_autocast_cache() after the no_grad pass, or pass cache_enabled=False to autocast.",
    ),
    FROZEN: Advice(
        "Its requires_grad is off.",
        "Call requires_grad_(True) on it if it is meant to train.",
    ),
    UNKNOWN: Advice(
        "The trace does not show why.",
        "Look for a custom backward that returns None, backward(inputs=...), TorchScript or compiled code on its path.",
    ),
}


class Site(NamedTuple):
    """A line of source code."""

    file: str
    line: int

    def __str__(self) -> str:
        # What comes before an installed package's own folder is long and says nothing.
        return f"{self.file.replace(chr(92), '/').rpartition('/site-packages/')[2]}:{self.line}"


@dataclass(frozen=True)
class Finding:
    """The cause of one missing gradient. `detail` and `site` read as a phrase: ".detach()" at "model.py:12"."""

    cause: str
    detail: str = ""
    site: Site | None = None

    @property
    def where(self) -> str:
        return f"{self.detail} at {self.site}".strip() if self.site else self.detail
