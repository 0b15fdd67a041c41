"""Random programs against the one-process reference. `--programs 10000` runs more of them."""

import functools

import pytest
from hypothesis import HealthCheck, given, seed, settings

from support.pool import RankPool
from support.programs import make_groups, programs, to_numpy, train_and_record


@pytest.fixture
def pool():
    """Its process groups last, so each program also meets what the earlier ones have left on them."""
    ranks = RankPool(make_groups)
    yield ranks
    ranks.stop()


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_random_programs(pool, request):
    count = request.config.getoption("--programs")

    @seed(request.config.getoption("--programs-seed"))
    @settings(max_examples=count, deadline=None, database=None, suppress_health_check=list(HealthCheck))
    @given(programs)
    def gradients_are_exact_and_collectives_match(program):
        expected = [list(map(to_numpy, totals)) for totals in program.training().expected(program.average)]
        first, *others = pool.run(functools.partial(train_and_record, program, expected), program.ranks, seconds=30)
        assert all(log == first for log in others)

    gradients_are_exact_and_collectives_match()
