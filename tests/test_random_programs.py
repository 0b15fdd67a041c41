"""Random programs against the one-process reference. `--programs 10000` runs more of them."""

import multiprocessing.connection
import os
import pickle
import traceback

import pytest
import torch
import torch.distributed as dist
from hypothesis import HealthCheck, given, seed, settings

from collectives import record_collectives
from programs import programs
from ranks import start_ranks

RANKS = 4
SECONDS = 30


class Pool:
    """Ranks that stay up from one program to the next, and are replaced after a failure."""

    def __init__(self):
        self._stack = None

    def run(self, program):
        if self._stack is None:
            self._start()
        expected = program.training().expected(program.average)
        message = pickle.dumps((program, [list(map(to_numpy, totals)) for totals in expected]))
        try:
            for pipe in self._pipes[: program.ranks]:
                pipe.send_bytes(message)
            return self._answers(self._pipes[: program.ranks])
        except BaseException:
            self.stop()
            raise

    def stop(self):
        if self._stack is not None:
            self._stack.__exit__(None, None, None)
            self._stack = None

    def _start(self):
        self._pipes, theirs = zip(*(multiprocessing.Pipe() for _ in range(RANKS)))
        self._stack = start_ranks(lambda rank: serve(rank, theirs[rank]), RANKS, seconds=None, group_timeout=SECONDS)
        self._stack.__enter__()

    @staticmethod
    def _answers(pipes):
        answers = []
        while pipes := list(pipes):
            ready = multiprocessing.connection.wait(pipes, SECONDS)
            assert ready, "the ranks hung or died"
            failure, log = ready[0].recv()
            assert failure is None, failure
            answers.append(log)
            pipes.remove(ready[0])
        return answers


def to_numpy(gradient):
    """Pickling tensors would take longer than training on them."""
    return None if gradient is None else (gradient.to_dense().numpy(), gradient.is_sparse)


def from_numpy(sent):
    return None if sent is None else torch.tensor(sent[0]).to_sparse(1) if sent[1] else torch.tensor(sent[0])


def serve(rank, pipe):
    groups = {size: dist.new_group(list(range(size))) for size in range(2, RANKS + 1)}
    log = record_collectives()
    while multiprocessing.parent_process().pid == os.getppid():  # It must end even if the test run is killed.
        if not pipe.poll(1):
            continue
        program, expected = pickle.loads(pipe.recv_bytes())
        expected = [list(map(from_numpy, totals)) for totals in expected]
        log.clear()
        try:
            group = groups[program.ranks]
            program.training(group).train(rank, program.average, expected, group)
            pipe.send((None, log))
        except BaseException:
            pipe.send((traceback.format_exc(), None))


@pytest.fixture
def pool():
    ranks = Pool()
    yield ranks
    ranks.stop()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_random_programs(pool, request):
    count = request.config.getoption("--programs")

    @seed(request.config.getoption("--programs-seed"))
    @settings(max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(programs)
    def gradients_are_exact_and_collectives_match(program):
        first, *others = pool.run(program)
        assert all(log == first for log in others)

    gradients_are_exact_and_collectives_match()
