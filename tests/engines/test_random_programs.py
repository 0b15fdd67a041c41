"""Random programs against one process, and hand-written loops against stock DDP. `--programs` runs more."""

import functools

import numpy as np
import pytest
from hypothesis import HealthCheck, event, given, seed, settings

from support.hand_loops import hand_loops
from support.pool import RankPool, on_reused_ranks
from support.programs import groups, make_groups, programs, to_numpy, train_and_record
from support.sharding import needs_fsdp2, sharded_programs, train_sharded

SETTINGS = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}


@pytest.fixture
def pool():
    """Its process groups last, so each program also meets what the earlier ones have left on them."""
    ranks = RankPool(make_groups)
    yield ranks
    ranks.stop()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_random_programs(pool, request):
    @seed(request.config.getoption("--programs-seed"))
    @settings(max_examples=request.config.getoption("--programs") or 40, **SETTINGS)
    @given(programs)
    def gradients_are_exact_and_collectives_match(program):
        expected = [list(map(to_numpy, totals)) for totals in program.training().expected(program.average)]
        first, *others = pool.run(functools.partial(train_and_record, program, expected), program.ranks, seconds=30)
        assert all(log == first for log in others)

    gradients_are_exact_and_collectives_match()


@needs_fsdp2
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_sharded_programs(request):
    @seed(request.config.getoption("--programs-seed"))
    @settings(max_examples=request.config.getoption("--programs") or 15, **SETTINGS)
    @given(sharded_programs())
    def gradients_are_exact_and_collectives_match(program):
        expected = [list(map(to_numpy, totals)) for totals in program.training().expected(program.average)]
        logs = on_reused_ranks(functools.partial(train_sharded, program, expected), program.ranks)
        shards = program.ranks // program.replicas
        assert all(log == logs[rank - rank % shards] for rank, log in enumerate(logs))
        # Each copy of the model gathers for itself.
        assert len({tuple(entry for entry in log if entry[0] != "all_gather") for log in logs}) == 1

    gradients_are_exact_and_collectives_match()


def stock_and_patched(loop, rank):
    return [loop.run(rank, groups[loop.ranks], patched) for patched in (False, True)]


def agreements(runs):
    """For each step, whether the replicas were equal after it."""
    return [all(np.array_equal(step[0], other) for other in step) for step in zip(*(weights for weights, _, _ in runs))]


def test_hand_written_loops(pool, request):
    @seed(request.config.getoption("--programs-seed"))
    @settings(max_examples=request.config.getoption("--programs") or 30, **SETTINGS)
    @given(hand_loops)
    def as_stock_or_named(loop):
        stock, patched = zip(*pool.run(functools.partial(stock_and_patched, loop), loop.ranks, seconds=30))
        said = [message for _, _, messages in patched for message in messages]
        if all(agreements(stock)):
            event("stock keeps its replicas equal")
            assert not said and all(agreements(patched))
            for (want, want_kept, _), (got, got_kept, _) in zip(stock, patched):
                np.testing.assert_allclose(got, want, rtol=1e-9, atol=1e-9)
                np.testing.assert_allclose(got_kept, want_kept, rtol=1e-9, atol=1e-9)
        elif not any(agreements(patched)[-loop.compare_every - 2 :]) or said:
            event("the replicas drift")
            assert said

    as_stock_or_named()
