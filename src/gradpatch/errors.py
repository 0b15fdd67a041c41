"""What gradpatch raises and warns with."""

import inspect
import traceback
import warnings
from collections.abc import Sequence


class GradPatchError(RuntimeError):
    """Something that gradpatch cannot make right. The message names the cause and the cure."""


class GradPatchWarning(UserWarning):
    """Training goes on, but something deserves a look."""


def some_of(names: Sequence[object], most: int = 3) -> str:
    """List names in a message. `repr` keeps control characters in a name out of the terminal."""
    shown = ", ".join(map(repr, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most} more"


def printable(text: str) -> str:
    """Spell out escape sequences, newlines and the like, so that a name cannot redraw a terminal or forge a row."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def warn(message: str) -> None:
    """Warn at the user's own line, every time. Python would show a repeated text from one line only once."""
    frames = traceback.walk_stack(inspect.currentframe())
    stack = [(frame, line, str(frame.f_globals.get("__name__"))) for frame, line in frames]
    users = (entry for entry in stack if entry[2].partition(".")[0] not in ("gradpatch", "torch"))
    frame, line, module = next(users, stack[0])
    warnings.warn_explicit(message, GradPatchWarning, frame.f_code.co_filename, line, module)
