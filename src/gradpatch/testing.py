"""An assertion for your own tests, which fails when a parameter gets no gradient."""

import warnings
from collections.abc import Callable, Iterable

from torch import nn

from gradpatch.coverage.explain import explain
from gradpatch.coverage.report import Report
from gradpatch.coverage.tracing.step_flaws import EXCUSES
from gradpatch.errors import GradPatchError, GradPatchWarning, some_of

__all__ = ["assert_full_coverage"]


def assert_full_coverage(
    model: nn.Module, step: Callable[[], object], expect_missing: Iterable[str] = (), *, strict: bool = False
) -> Report:
    """Call `step()`, which runs forward and backward, and fail unless every trainable parameter gets a gradient.

    The `AssertionError` holds the explanation. Parameters that match a glob in `expect_missing` may go without,
    and a glob that matches no parameter draws a warning. With `strict`, it also fails if a parameter gets a gradient
    and still does not learn.
    """
    __tracebackhide__ = True  # pytest then points at the caller.
    if not callable(step):
        raise GradPatchError(
            f"step must be a function that runs forward and backward, not {type(step).__name__}. "
            "For example: lambda: model(batch).sum().backward()"
        )
    try:
        with explain(model, expect_missing=expect_missing) as found:
            step()
    except RuntimeError as error:
        # With every path cut, backward refuses to start. The explanation says where.
        if "does not require grad and does not have a grad_fn" not in str(error) or not found.missing:
            raise
        raise AssertionError(f"The loss does not require grad.\n\n{found}") from error
    if found.missing:
        raise AssertionError(f"No gradient reached {some_of(found.missing)}.\n\n{found}")
    if strict and found.not_learning:
        raise AssertionError(f"Not learning in spite of a gradient: {some_of(list(found.not_learning))}.\n\n{found}")
    for note in found.models[0].notes:
        if note not in EXCUSES:
            warnings.warn(note, GradPatchWarning, stacklevel=2)
    return found
