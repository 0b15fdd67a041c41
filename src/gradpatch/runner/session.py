"""One process's part in `gradpatch run`. The processes that it starts take part too."""

import json
import os
import sys
from dataclasses import asdict
from multiprocessing.util import Finalize
from pathlib import Path

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from gradpatch import api, registry
from gradpatch.coverage.report import Report
from gradpatch.errors import GradPatchError
from gradpatch.options import Options
from gradpatch.run_coverage import RunCoverage
from gradpatch.runner import exchange
from gradpatch.runner.sharded import ShardedModelSearch

_SETTINGS = "GRADPATCH_RUN"
_STARTUP = str(Path(__file__).with_name("startup"))


class Session:
    """Patches every DDP or FSDP2 model that this process builds, and saves their report when it ends."""

    def __init__(self, options: Options, report_file: str | None) -> None:
        self._report_file = report_file
        self._file_at_start = self._file_identity()
        self._coverage = RunCoverage()
        self._rank = 0
        self._unsaved_in: int | None = None  # A process id, because a fork inherits this object.
        self._has_left_alone = False
        self._stop_patching = registry.patch_every_wrapper(options, self._wrapper_patched)
        self._search = ShardedModelSearch(self._sharded_model_found)

    def stop(self) -> None:
        self._stop_patching()
        self._search.stop()

    def end(self, succeeded: bool) -> None:
        """Save the report, or say that no model was patched.

        Call it in the process of the command itself, when the script has ended.
        """
        if self._coverage:
            if not self._save(with_other_ranks=succeeded) and succeeded:
                raise SystemExit(1)
        elif succeeded and os.environ.get("RANK", "0") == "0":
            if self._report_file is not None and self._file_identity() == self._file_at_start:
                _say("The script built no DistributedDataParallel model, so the report is empty.")
                self._write(Report([]))  # An older file must not pass for this run's.
            elif self._report_file is None and os.environ.get("WORLD_SIZE", "1") != "1" and not self._has_left_alone:
                _say("This rank built no DistributedDataParallel model and no sharded one, so nothing was patched.")

    def _wrapper_patched(self, wrapper: DistributedDataParallel) -> None:
        self._search.stop()
        self._patched(wrapper)

    def _sharded_model_found(self, model: nn.Module) -> None:
        try:
            if not api.status(model).wrapped:
                api.patch(model)
        except GradPatchError as refusal:  # The script ran before gradpatch knew of such models, and must still run.
            if not self._has_left_alone and (not dist.is_initialized() or dist.get_rank() == 0):
                _say(f"This {type(model).__name__} is left alone. {refusal}")
            self._has_left_alone = True
            return
        for root in registry.sharded_roots_in(model):
            self._patched(root)

    def _patched(self, model: nn.Module) -> None:
        self._coverage.add(model)
        self._rank = dist.get_rank() if dist.is_initialized() else 0
        if self._unsaved_in != os.getpid():
            self._unsaved_in = os.getpid()
            Finalize(None, self._save, exitpriority=0)  # Unlike atexit, it also runs in multiprocessing's forks.

    def _save(self, with_other_ranks: bool = False) -> bool:
        """Write the report on rank 0, or publish another rank's counts. Return False if a write failed.

        It makes no collective: by now the process group may be gone, and so may other ranks.
        """
        if self._report_file is None or self._unsaved_in != os.getpid():
            return True
        self._unsaved_in = None
        if self._rank != 0:
            exchange.publish(self._coverage, self._rank)
            return True
        if not self._write(self._coverage.report()):
            return False
        complete = exchange.collect(self._coverage) if with_other_ranks and os.path.isfile(self._report_file) else None
        return complete is None or self._write(complete)

    def _write(self, report: Report) -> bool:
        assert self._report_file is not None
        try:
            report.save(self._report_file)
        except GradPatchError as error:  # It must not hide the script's own exception.
            _say(str(error))
            return False
        return True

    def _file_identity(self) -> tuple[int, int] | None:
        if self._report_file is None or not os.path.exists(self._report_file):
            return None
        status = os.stat(self._report_file)
        return status.st_ino, status.st_mtime_ns


_current: Session | None = None


def start(options: Options, report_file: str | None) -> Session:
    global _current
    if _current is not None:  # One `gradpatch run` has started another.
        _current.stop()
    _current = Session(options, report_file)
    os.environ[_SETTINGS] = json.dumps({"options": asdict(options), "report": report_file})
    search_path = os.environ.get("PYTHONPATH", "")
    if _STARTUP not in search_path.split(os.pathsep):
        os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [_STARTUP, search_path]))
    return _current


def start_in_child() -> None:
    if settings := json.loads(os.environ.get(_SETTINGS, "null")):
        start(Options(**settings["options"]), settings["report"])


def _say(message: str) -> None:
    print(f"gradpatch run: {message}", file=sys.stderr)
