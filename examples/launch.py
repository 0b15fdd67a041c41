"""Shared by the examples: start ranks on this machine, so that `python examples/NAME.py` is all it takes."""

import argparse
import copy
import datetime
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch import nn


def main(train: Callable[[int, bool], None], ranks: int = 2) -> None:
    """Run `train(rank, stock)`, with `stock` set by the command line."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__)
    parser.add_argument("--stock", action="store_true", help="show what happens without gradpatch")
    sys.exit(0 if run(train, parser.parse_args().stock, ranks) else 1)


def run(train: Callable[[int, bool], None], stock: bool, ranks: int) -> bool:
    """Return whether every rank finished. The first failure ends the others."""
    context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    with tempfile.TemporaryDirectory() as folder:
        running = [context.Process(target=_rank, args=(train, stock, rank, ranks, folder)) for rank in range(ranks)]
        for process in running:
            process.start()
        try:
            while running:
                ended = wait([process.sentinel for process in running])
                process = next(process for process in running if process.sentinel in ended)
                process.join()
                if process.exitcode:
                    return False
                running.remove(process)
        finally:
            for process in running:
                process.kill()
                process.join()
    return True


def _rank(train: Callable[[int, bool], None], stock: bool, rank: int, ranks: int, folder: str) -> None:
    torch.set_num_threads(1)
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=ranks, timeout=timeout)
    torch.manual_seed(0)
    try:
        train(rank, stock)
    except RuntimeError as error:
        if not stock:
            raise
        if "by peer" not in str(error):  # That is only the echo of another rank's failure.
            # `print` may write the newline apart, and another rank's line can come in between.
            sys.stdout.write(f"Stock torch fails on rank {rank}: {str(error).split('. ')[0]}.\n")
            sys.stdout.flush()
        sys.exit(1)
    dist.barrier()


def say(text: str) -> None:
    if dist.get_rank() == 0:
        print(text, flush=True)


def largest_difference(one: nn.Module, other: nn.Module) -> float:
    return max((a - b).abs().max().item() for a, b in zip(one.parameters(), other.parameters()))


def replica_drift(model: nn.Module) -> float:
    """The largest difference between any rank's weights and rank 0's."""
    first = copy.deepcopy(model)
    for parameter in first.parameters():
        dist.broadcast(parameter.detach(), 0)
    drift = torch.tensor(largest_difference(model, first))
    dist.all_reduce(drift, dist.ReduceOp.MAX)
    return drift.item()
