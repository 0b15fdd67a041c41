"""The arguments of `gradpatch check`, and the start of its ranks."""

import argparse
import datetime
import logging
import math
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing as multiprocessing

from gradpatch.errors import GradPatchError

_CPU_RANKS = 2
_GROUP_PATIENCE = 10  # In time limits, so that the check names a hang before a backend ends the process.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It starts one rank for each GPU, or two on the CPU. "
        "On ranks of your choice: torchrun --nproc-per-node 8 -m gradpatch check"
    )
    parser.add_argument("--json", metavar="FILE", type=Path, help="also save the result, as for a bug report")
    parser.add_argument("--device", choices=["cpu", "cuda"], help="(default: cuda if there is a GPU)")
    parser.add_argument("--backend", choices=["gloo", "nccl"], help="(default: nccl if each rank has a GPU of its own)")
    parser.add_argument(
        "--timeout", metavar="SECONDS", type=float, default=60, help="after which a loop counts as hung (default: 60)"
    )


def run(arguments: argparse.Namespace) -> int:
    """Return 0 if everything passed that the hardware can run, and otherwise 1."""
    arguments.device = arguments.device or ("cuda" if torch.cuda.is_available() else "cpu")
    _require_usable(arguments)
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ:
        return _run_rank(arguments, "env://")
    ranks = torch.cuda.device_count() if arguments.device == "cuda" else _CPU_RANKS
    logging.getLogger("torch.multiprocessing.spawn").setLevel(logging.ERROR)  # It would report each rank that it ends.
    with tempfile.TemporaryDirectory() as folder:
        try:
            multiprocessing.spawn(_run_own_rank, (ranks, arguments, f"file://{folder}/store"), ranks)
        except (multiprocessing.ProcessExitedException, multiprocessing.ProcessRaisedException) as error:
            if getattr(error, "exit_code", None) != 1:  # That is a failed check, which the table has named.
                print(f"\ngradpatch check: {error}", file=sys.stderr)
            return 1
    return 0


def _require_usable(arguments: argparse.Namespace) -> None:
    if not 0 < arguments.timeout < math.inf:
        raise GradPatchError(f"--timeout must be a positive number of seconds, not {arguments.timeout:g}.")
    if arguments.device == "cuda" and not torch.cuda.is_available():
        raise GradPatchError(f"--device cuda needs a GPU, and torch {torch.__version__} sees none. Leave it out.")
    if arguments.backend == "nccl" and arguments.device != "cuda":
        raise GradPatchError("--backend nccl needs GPUs. Leave it out to check gloo on the CPU.")
    if "RANK" in os.environ and "WORLD_SIZE" in os.environ and not {"MASTER_ADDR", "MASTER_PORT"} <= set(os.environ):
        raise GradPatchError("RANK and WORLD_SIZE are set without MASTER_ADDR and MASTER_PORT. Set all four, or none.")
    if arguments.json is not None and os.environ.get("RANK", "0") == "0":
        try:
            arguments.json.parent.mkdir(parents=True, exist_ok=True)
            arguments.json.write_text('{"passed": false}\n')  # An older result must not pass for this run's.
        except OSError as error:
            raise GradPatchError(f"--json {str(arguments.json)!r} cannot be written: {error.strerror}.") from None


def _run_own_rank(rank: int, ranks: int, arguments: argparse.Namespace, rendezvous: str) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    torch.set_num_threads(1)  # As torchrun does.
    sys.exit(_run_rank(arguments, rendezvous))


def _run_rank(arguments: argparse.Namespace, rendezvous: str) -> int:
    from gradpatch.check import suite  # It imports parts of torch that the other commands can do without.

    device, backend = torch.device("cpu"), "gloo"
    if arguments.device == "cuda":
        gpus = torch.cuda.device_count()
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % gpus)
        torch.cuda.set_device(device)
        backend = "nccl" if dist.is_nccl_available() and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) <= gpus else "gloo"
    timeout = datetime.timedelta(seconds=_GROUP_PATIENCE * max(arguments.timeout, 60))
    ranks, rank = int(os.environ["WORLD_SIZE"]), int(os.environ["RANK"])
    dist.init_process_group(arguments.backend or backend, rendezvous, timeout, ranks, rank)
    status = suite.run(device, arguments.timeout, arguments.json)
    dist.destroy_process_group()
    return status
