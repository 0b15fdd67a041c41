"""A graph of where values went in one step, across the cuts at which autograd loses them. It holds no tensor."""

from collections.abc import Iterable, Mapping
from enum import IntEnum
from typing import NamedTuple

from gradpatch.coverage import causes
from gradpatch.coverage.causes import Finding, Site

# A source value, and what stops a gradient from going back to it, if anything does.
Edge = tuple[int, Finding | None]


class Fate(IntEnum):
    """Where a value ended up."""

    DROPPED = 0
    ONE_FIGURE = 1  # Out of sight as a single number. After an operation with no derivative, that is a metric.
    OUT_OF_SIGHT = 2  # Handed to code that is not traced. It may yet be in the loss.
    IN_LOSS = 3


class _Weight(IntEnum):
    """How well a path explains a missing gradient. Of all the paths that leave a parameter, the weightiest wins."""

    IDLE_READ = 0
    READ_OUT_OF_SIGHT = 1
    DROPPED = 2
    CUT_OUT_OF_SIGHT = 3
    RETURNED = 4
    CUT_BEFORE_LOSS = 5
    UNEXPLAINED = 6


# Among cuts of one weight, the likelier mistake comes last.
_SUSPICION = (
    causes.FROZEN,
    causes.UNKNOWN,
    causes.NON_DIFFERENTIABLE,
    causes.DETACHED,
    causes.NO_GRAD,
    causes.CHECKPOINT_INPUT,
    causes.AUTOCAST_CACHE,
)


class _Verdict(NamedTuple):
    """The finding for one path, with what ranks it against other paths."""

    weight: _Weight
    tie_break: int
    finding: Finding
    names_output: bool = False


_UNEXPLAINED = _Verdict(_Weight.UNEXPLAINED, 0, Finding(causes.UNKNOWN))
_RETURNED = _Verdict(
    _Weight.RETURNED, 0, Finding(causes.NOT_IN_LOSS, "the model returns its result, and no gradient comes back")
)


class Flow:
    """The values of one step, and the edges between them.

    Values are numbered in the order they were made. The first ones are the parameters.
    """

    def __init__(self, parameters: int) -> None:
        self._parameters = parameters
        self._edges: list[tuple[Edge, ...]] = [()] * parameters
        self._sites: list[Site | None] = [None] * parameters
        self._fates: dict[int, Fate] = {}
        self._operations: dict[int, str] = {}
        self.outputs: dict[int, str] = {}  # The values that modules returned, each with words for that output.
        self.last_backward: int | None = None  # Values from this number on came too late to matter.

    def __len__(self) -> int:
        return len(self._edges)

    def add(
        self, edges: Iterable[Edge], site: Site | None = None, fate: Fate = Fate.DROPPED, operation: str = ""
    ) -> int:
        if operation:
            self._operations[len(self)] = operation
        self._edges.append(tuple(edges))
        self._sites.append(site)
        if fate:
            self._fates[len(self) - 1] = fate
        if fate == Fate.IN_LOSS:
            self.last_backward = len(self)
        return len(self) - 1

    def maker_of(self, value: int) -> tuple[str, Site | None]:
        """The operation that made a value, if it was seen, and its line."""
        return self._operations.get(value, ""), self._sites[value]

    def lose_sight_of(self, value: int) -> None:
        self._fates[value] = Fate.OUT_OF_SIGHT

    def findings(self, backward_ran: bool) -> Mapping[int, Finding]:
        """For each parameter that was read: why it would get no gradient, given that it got none."""
        fates = dict(self._fates)
        verdicts: dict[int, _Verdict] = {}
        for value in reversed(range(self._parameters, self.last_backward or len(self))):
            verdict = verdicts.pop(value, None)
            if verdict is None and value not in self._fates and self._is_bare_alias(value):
                continue
            if verdict is None and not backward_ran:  # Any result could have been meant as the loss.
                fates[value] = max(fates.get(value, Fate.DROPPED), Fate.OUT_OF_SIGHT)
                verdict = _UNEXPLAINED
            fate = fates.get(value, Fate.DROPPED)
            verdict = self._with_output(verdict or self._at_end(value, fate), value)
            for source, cut in self._edges[value]:
                fates[source] = max(fate, fates.get(source, Fate.DROPPED))
                # Going backwards, each cut replaces those behind it: the first on a path is the one that counts.
                offer = verdict if cut is None else self._at_cut(cut, source, value, fate)
                if source not in verdicts or offer[:2] >= verdicts[source][:2]:
                    verdicts[source] = offer
        return {parameter: verdict.finding for parameter, verdict in verdicts.items()}

    def _is_bare_alias(self, value: int) -> bool:
        """Whether this value only detaches parameters, with nothing computed from them.

        `state_dict()` and `weight.data.clamp_()` make such values.
        """
        edges = self._edges[value]
        return all(source < self._parameters and cut and cut.cause == causes.DETACHED for source, cut in edges)

    def _with_output(self, verdict: _Verdict, value: int) -> _Verdict:
        """Name the last output of a module on a path that misses the loss."""
        if verdict.finding.cause != causes.NOT_IN_LOSS or verdict.names_output or value not in self.outputs:
            return verdict
        site = verdict.finding.site or self._sites[value]
        detail = f"{self.outputs[value]} is dropped{'; last used' if site else ''}"
        return verdict._replace(finding=Finding(causes.NOT_IN_LOSS, detail, site), names_output=True)

    def _at_end(self, value: int, fate: Fate) -> _Verdict:
        if fate != Fate.DROPPED:
            return _UNEXPLAINED if fate == Fate.IN_LOSS else _RETURNED
        site = self._sites[value]
        return _Verdict(_Weight.DROPPED, value, Finding(causes.NOT_IN_LOSS, "last used" if site else "", site))

    def _at_cut(self, cut: Finding, source: int, value: int, fate: Fate) -> _Verdict:
        if source >= self._parameters:
            if fate == Fate.DROPPED or (fate == Fate.ONE_FIGURE and cut.cause == causes.NON_DIFFERENTIABLE):
                return self._at_end(value, Fate.DROPPED)  # Mending this cut would change nothing.
            weight = _Weight.CUT_BEFORE_LOSS if fate == Fate.IN_LOSS else _Weight.CUT_OUT_OF_SIGHT
        elif fate == Fate.DROPPED or cut.cause in (causes.NO_GRAD, causes.FROZEN):
            weight = _Weight.IDLE_READ  # A teacher's pass or a moving average explains only what has no other use.
        else:
            weight = _Weight.CUT_BEFORE_LOSS if fate == Fate.IN_LOSS else _Weight.READ_OUT_OF_SIGHT
        return _Verdict(weight, _SUSPICION.index(cut.cause), cut)
