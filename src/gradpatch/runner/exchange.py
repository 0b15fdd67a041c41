"""Bring each rank's counts to rank 0 through torchrun's store, which outlives the script's process group."""

import datetime
import json
import os
from contextlib import suppress

import torch.distributed as dist

from gradpatch.adapting.ledger import Ledger
from gradpatch.coverage.report import Report

_LONGEST_WAIT = datetime.timedelta(seconds=10)


def publish(ledger: Ledger, rank: int) -> None:
    counts = {
        label: [parameter.this_rank for parameter in monitor.report().models[0].parameters]
        for label, monitor in ledger.monitors().items()
    }
    with suppress(RuntimeError):  # The report is valid without these counts.
        if (store := _launcher_store()) is not None:
            store.set(str(rank), json.dumps(counts))


def collect(ledger: Ledger) -> Report | None:
    """The report with every rank's counts, or None if they cannot be had."""
    try:
        if (store := _launcher_store()) is None:
            return None
        keys = [str(rank) for rank in range(1, int(os.environ["WORLD_SIZE"]))]
        store.wait(keys, _LONGEST_WAIT)
        others = [json.loads(store.get(key)) for key in keys]
    except RuntimeError:
        return None
    reports = {}
    for label, monitor in ledger.monitors().items():
        reports[label] = monitor.report()
        model, theirs = reports[label].models[0], [counts.get(label, []) for counts in others]
        # A model on a subgroup has other models as its namesakes on the other ranks.
        if model.world_size == len(others) + 1 and all(len(counts) == len(model.parameters) for counts in theirs):
            reports[label] = monitor.report(lambda mine, theirs=theirs: [mine, *theirs])  # type: ignore[misc]
    return Report.combine(reports)


def _launcher_store() -> "dist.Store | None":
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return None
    store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=_LONGEST_WAIT)
    return dist.PrefixStore(f"gradpatch/report/{os.environ.get('TORCHELASTIC_RESTART_COUNT', '0')}", store)
