"""A rank that has run out of data under `join()`. It takes part in the others' synchronisations with no gradients."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from torch import Tensor
from torch.distributed.algorithms.join import Joinable
from torch.optim import Optimizer

from gradpatch.comm.used_map import RankFact
from gradpatch.step import coordinator
from gradpatch.step.engine import Engine

# The averages that such a rank has received, by the id of their parameter, until its optimizer has used them.
_received: "WeakKeyDictionary[Engine, dict[int, Tensor]]" = WeakKeyDictionary()
_loans: list[tuple[Optimizer, Engine, list[Tensor | None]]] = []


def shadow_peers(engine: Engine) -> None:
    """Match one synchronisation of the other ranks. This rank's own gradients are stale, and stay as they are."""
    assert engine.group is not None
    engines = engine.group.engines
    stale = [other.gradients.swap(None) for other in engines]
    try:
        for other in engines:
            other.steps.excuse()
        coordinator.take_part_without_backward(engine, RankFact.JOINED)
    finally:
        _received[engine] = {id(p): p.grad for p in engine.gradients.parameters if p.grad is not None}
        for other, gradients in reversed(list(zip(engines, stale))):
            other.gradients.swap(gradients)
            other.steps.excuse()


def forget(engine: Engine) -> None:
    _received.pop(engine, None)


def lend_gradients(optimizer: Optimizer, engines: Sequence[Engine]) -> None:
    """Put the received averages in place for a ZeroRedundancyOptimizer, whose shard this rank must still update."""
    if isinstance(optimizer, Joinable):
        shadows = [engine for engine in engines if engine in _received]
        received = {key: gradient for engine in shadows for key, gradient in _received.pop(engine).items()}
        for engine in shadows:
            stale = engine.gradients.swap([received.get(key) for key in engine.gradients.table.index_of])
            _loans.append((optimizer, engine, stale))


def take_gradients_back(optimizer: Optimizer) -> None:
    while _loans and _loans[-1][0] is optimizer:
        _, engine, stale = _loans.pop()
        engine.gradients.swap(stale)
