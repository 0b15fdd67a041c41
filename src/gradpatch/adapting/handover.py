"""Bring a report back from spawned ranks to the process that started them."""

import os
import secrets
import tempfile
import weakref
from pathlib import Path

from gradpatch import Report


class Handover:
    """Carries a report from a spawned rank to its parent.

    It uses a file, since Lightning's result queue blocks for good on more than a pipe holds.
    """

    def __init__(self) -> None:
        self._home = os.getpid()
        self._path = Path(tempfile.gettempdir(), f"gradpatch-{secrets.token_hex(16)}.json")
        weakref.finalize(self, _remove, self._path, self._home)

    def send(self, report: Report) -> None:
        if os.getpid() != self._home:
            report.save(self._path)

    def receive(self) -> Report | None:
        return Report.load(self._path) if os.getpid() == self._home and self._path.exists() else None

    def clear(self) -> None:
        _remove(self._path, self._home)


def _remove(path: Path, home: int) -> None:
    if os.getpid() == home:
        path.unlink(missing_ok=True)
