"""Run a loop of the catalogue with each of the usual cures for a missing gradient, and say how it ends."""

import datetime
import pickle
import re
from multiprocessing.connection import wait

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from support.ranks import start_ranks
from support.reference import Turn, _optimizer

EXACT, ZEROS, WRONG, CRASHES, HANGS = "exact", "zeros", "wrong", "crashes", "hangs"
FLAGS = ("find_unused_parameters", "static_graph")
SECONDS = 60
HANG = datetime.timedelta(seconds=4)


class StockTurn(Turn):
    """A rank that has no loss leaves out its backward."""

    def backward(self, loss, explicit=False):
        super().backward(loss)


class ZeroLossTurn(Turn):
    def backward(self, loss, explicit=False):
        zero = 0 * sum(parameter.sum() for parameter in self.module.parameters())
        super().backward(zero if loss is None else loss + zero)


TURNS = {**dict.fromkeys(FLAGS, StockTurn), "zero loss": ZeroLossTurn, "gradpatch": Turn}


def outcome(training, cure):
    """The worst that happens on any rank. The first rank that fails decides, since the others only wait for it."""
    expected, outcomes = training.expected("world"), set()
    with start_ranks(lambda rank: _train(training, cure, expected, rank), training.ranks, SECONDS, SECONDS) as pipes:
        while pipes and not outcomes & {CRASHES, HANGS}:
            ready = wait(list(pipes), SECONDS)
            assert ready, "no rank answered"
            del pipes[ready[0]]
            failure, seen = pickle.loads(ready[0].recv_bytes())
            assert not failure, failure
            outcomes |= seen
    return next((one for one in (CRASHES, HANGS, WRONG, ZEROS) if one in outcomes), EXACT)


def _train(training, cure, expected, rank):
    module = training._fresh()
    optimizer, seen = _optimizer(module), set()
    dist.barrier()
    group = None if cure == "gradpatch" else dist.new_group(timeout=HANG)
    model = DistributedDataParallel(module, process_group=group, **{flag: flag == cure for flag in FLAGS})
    if cure == "gradpatch":
        gradpatch.patch(model, on_missing="ignore")
    try:
        for step, totals in enumerate(expected):
            optimizer.zero_grad()
            training.step(TURNS[cure](model, module, rank, step, training.seed))
            for parameter, total in zip(module.parameters(), totals):
                seen.add(_judge(parameter.grad, total))
                parameter.grad = total  # So that the next step starts from the reference's weights.
            optimizer.step()
    except RuntimeError as error:
        # The first rank to time out closes its sockets, which another may report before its own timeout.
        return {HANGS if re.search("Timed out|by peer|pair closure", str(error)) else CRASHES}
    return seen


def _judge(got, want):
    if want is None:
        return EXACT if got is None else WRONG if got.any() else ZEROS
    return EXACT if got is not None and torch.allclose(got, want, rtol=1e-10, atol=1e-10) else WRONG
