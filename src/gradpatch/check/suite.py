"""One rank's run through all checks. The outcomes travel through the store, so they arrive when a collective hangs."""

import os
import queue
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

from gradpatch._torch.c10d import own_store
from gradpatch._torch.fsdp import OLDEST, is_new_enough
from gradpatch.check import probes, training
from gradpatch.check.loops import LOOPS, NO_GPU, Loop
from gradpatch.check.results import Result, Results, environment
from gradpatch.errors import some_of

_GRACE_SECONDS = 10
_PASSED, _HUNG = "passed", "hung"


class _Check(NamedTuple):
    name: str
    find_faults: Callable[[], list[str]]
    skip: str = ""
    patience: float = 1


def run(device: torch.device, seconds: float, file: Path | None) -> int:
    """Run everything on the default process group, and return the exit status, which all ranks share.

    After a hang it does not return, since the stuck thread would keep the process from ending.
    """
    facts = environment(device)
    results = Results(facts, file) if dist.get_rank() == 0 else None
    worker, verdicts = _Worker(device), _Verdicts()
    failed = hung = False
    for check in _checks(device, facts):
        if results:
            results.begin(check.name)
        if hung or check.skip:
            result = Result(check.name, "skipped" if check.skip else "not run", check.skip)
        else:
            result = verdicts.agree(check.name, worker.outcome_of(check, seconds), seconds * check.patience)
        failed, hung = failed or result.outcome in ("failed", "hung"), hung or result.outcome == "hung"
        if results:
            results.end(result)
    if results:
        results.summarise()
    verdicts.wait_for_rank_0()
    if hung:
        sys.stderr.flush()
        os._exit(1)
    worker.end()
    return int(failed)


def _checks(device: torch.device, facts: probes.Facts) -> list[_Check]:
    no_gpu, alone = NO_GPU * (device.type != "cuda"), "needs two ranks" * (dist.get_world_size() < 2)
    return [
        _Check("connecting", partial(probes.connect, device, facts), patience=5),
        *(
            _Check(loop.name, partial(training.find_faults, loop, device), _why_not(loop, device), loop.patience)
            for loop in LOOPS
        ),
        _Check("drift is named", partial(probes.drift_is_named, device, facts), alone),
        _Check("host synchronisations", partial(probes.host_does_not_wait, device, facts), no_gpu),
        _Check("step time", partial(probes.step_time, device, facts), patience=2),
    ]


def _why_not(loop: Loop, device: torch.device) -> str:
    if loop.sharding is not None and not is_new_enough():
        return f"needs torch {OLDEST}"
    if loop.sharding is not None and device.type == "cuda" and dist.get_backend() != "nccl":
        return "needs NCCL"
    return NO_GPU * (loop.needs_gpu and device.type != "cuda")


class _Worker:
    """The thread that trains. Python cannot interrupt a collective, so the main thread keeps the time instead."""

    def __init__(self, device: torch.device) -> None:
        self._jobs: queue.SimpleQueue[tuple[_Check, Future[str]] | None] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._work, args=(device,), name="gradpatch-check", daemon=True)
        self._thread.start()

    def outcome_of(self, check: _Check, seconds: float) -> str:
        self._jobs.put((check, future := Future[str]()))
        return future.result() if wait([future], seconds * check.patience).done else _HUNG

    def end(self) -> None:
        self._jobs.put(None)
        self._thread.join()

    def _work(self, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        for check, future in iter(self._jobs.get, None):
            try:
                future.set_result(next(iter(check.find_faults()), _PASSED))
            except Exception as error:
                traceback.print_exc()
                future.set_result(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}")


class _Verdicts:
    """Makes one result of all ranks' outcomes."""

    def __init__(self) -> None:
        # The store outlives a restart of the ranks.
        self._store = own_store(dist.group.WORLD, f"gradpatch-check/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}")

    def agree(self, name: str, outcome: str, seconds: float) -> Result:
        keys = [f"{name}/{rank}" for rank in range(dist.get_world_size())]
        self._store.set(keys[dist.get_rank()], outcome)
        self._wait_for(keys, _GRACE_SECONDS + seconds * (outcome != _HUNG))
        outcomes = [self._store.get(key).decode() if self._store.check([key]) else _HUNG for key in keys]
        stuck = [rank for rank, outcome in enumerate(outcomes) if outcome == _HUNG]
        details = [f"rank {rank}, {fault}" for rank, fault in enumerate(outcomes) if fault not in (_PASSED, _HUNG)][:1]
        if stuck:
            details.append(f"rank{'s' * (len(stuck) > 1)} {some_of(stuck)} did not finish in {seconds:g} s")
        return Result(name, "hung" if stuck else "failed" if details else "passed", "; ".join(details))

    def wait_for_rank_0(self) -> None:
        """Let it print first, since a launcher ends all ranks once one has failed. It may host the store, too."""
        keys = [f"done/{rank}" for rank in range(dist.get_world_size())]
        with suppress(RuntimeError):  # Then rank 0 has already gone.
            self._store.set(keys[dist.get_rank()], "")
            self._wait_for(keys[:1] if dist.get_rank() else keys, _GRACE_SECONDS)

    def _wait_for(self, keys: list[str], seconds: float) -> None:
        """The store's own wait would block the other threads that share its connection."""
        deadline = time.monotonic() + seconds
        while not self._store.check(keys) and time.monotonic() < deadline:
            time.sleep(0.01)
