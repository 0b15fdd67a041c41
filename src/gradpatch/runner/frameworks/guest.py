"""How an adapter differs when `gradpatch run` has added it, and the script has not asked for it."""

from collections.abc import Iterator
from contextlib import contextmanager

from torch import nn

from gradpatch import api, registry
from gradpatch.adapting.adapter import Adapter, UnservedError, refuse_unwrapped
from gradpatch.errors import GradPatchError
from gradpatch.runner import session


class Guest(Adapter):
    """Keeps the options that a model has, adds nothing to the script's logs, and leaves alone what it cannot serve."""

    def leave(self) -> None:
        self._undo.close()

    def _patch(self, model: nn.Module) -> None:
        try:
            api.patch(model)
        except GradPatchError as refusal:
            raise UnservedError(str(refusal)) from refusal
        self.options = registry.require_patches(model)[0].options

    def _follow(self, model: nn.Module, ranks: int, cure: str) -> None:
        if ranks > 1 and not api.status(model).wrapped:
            refuse_unwrapped(model, ranks, cure)
        session.follow(model)

    @contextmanager
    def _unless_unserved(self, subject: object) -> Iterator[None]:
        try:
            yield
        except UnservedError as refusal:
            self.leave()
            session.leave_alone(subject, refusal)
