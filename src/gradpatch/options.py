"""The options of `patch`, checked once."""

from collections.abc import Iterable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, get_args

from gradpatch.errors import GradPatchError

Average = Literal["world", "contributors"]
OnMissing = Literal["warn", "raise", "ignore"]


@dataclass(frozen=True)
class Options:
    """The checked options of one patch. See `gradpatch.patch` for what each one means."""

    average: Average = "world"
    overlap: bool = True
    on_missing: OnMissing = "warn"
    patience: int = 50
    expect_missing: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _require_choice("average", self.average, get_args(Average))
        _require_choice("on_missing", self.on_missing, get_args(OnMissing))
        if not isinstance(self.overlap, bool):
            raise GradPatchError(f"overlap must be True or False, not {self.overlap!r}.")
        if isinstance(self.patience, bool) or not isinstance(self.patience, int) or self.patience < 1:
            raise GradPatchError(
                f"patience must be a whole number of synchronisations, 1 or more, not {self.patience!r}. "
                "To switch the alarm off, pass on_missing='ignore'."
            )
        object.__setattr__(self, "expect_missing", as_globs(self.expect_missing))

    def updated(self, **changes: Any) -> "Options":
        known = [field.name for field in fields(self)]
        if unknown := [name for name in changes if name not in known]:
            raise GradPatchError(f"gradpatch has no option {unknown[0]!r}. Its options are {', '.join(known)}.")
        return replace(self, **changes)


def as_globs(value: object) -> tuple[str, ...]:
    """Return `expect_missing` as a tuple of globs. A lone string is one glob, not one for each letter."""
    globs = tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)
    if not all(isinstance(glob, str) for glob in globs):
        raise GradPatchError(f"expect_missing takes globs of parameter names, such as ['pooler.*'], not {value!r}.")
    return tuple(sorted(globs)) if isinstance(value, (set, frozenset)) else globs


def _require_choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise GradPatchError(f"{name} must be {' or '.join(map(repr, choices))}, not {value!r}.")
