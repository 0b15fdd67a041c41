"""What gradpatch raises and warns with."""

from collections.abc import Sequence


class GradPatchError(RuntimeError):
    """Something that gradpatch cannot make right. The message names the cause and the cure."""


class GradPatchWarning(UserWarning):
    """Training goes on, but something deserves a look."""


def some_of(names: Sequence[str], most: int = 3) -> str:
    """List names in a message. `repr` keeps control characters in a name out of the terminal."""
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"
