"""The ways of running a backward that no engine can serve. Each is refused by name, before any weight moves."""

import torch

from gradpatch._torch.dynamo import compiled_autograd_is_configured, compiled_autograd_is_on
from gradpatch.errors import GradPatchError


def refuse_compiled_autograd(*, running_only: bool = False) -> None:
    """Reading the setting is slow, so only the forward does that."""
    if compiled_autograd_is_on() or (not running_only and compiled_autograd_is_configured()):
        raise refusal("compiled autograd", "Switch it off; torch.compile works without it.")


def refuse_graph_capture(parameter: torch.Tensor) -> None:
    if parameter.is_cuda and torch.cuda.is_current_stream_capturing():
        raise refusal(
            "the capture of a synchronised backward in a CUDA graph",
            "Capture the inner module alone, with make_graphed_callables, before wrapping it.",
        )


def optimizer_in_backward() -> GradPatchError:
    return refusal("an optimizer that steps in backward", "Call optimizer.step() after backward.")


def refusal(mode: str, cure: str) -> GradPatchError:
    return GradPatchError(
        f"gradpatch cannot serve {mode}, which steps or reduces gradients where it cannot see. {cure}"
    )
