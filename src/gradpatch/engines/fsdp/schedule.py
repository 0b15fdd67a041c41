"""Spares the exchange before each turn while all ranks keep asking for the same. All ranks learn it alike."""

from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

_MOST_PATIENCE = 256


@dataclass
class _Habit:
    """The requests that followed one opening request, up to the end of that forward or backward."""

    requests: list[int] = field(default_factory=list)
    repeats: int = 0  # How many times in a row all ranks have made exactly these.
    patience: int = 2  # How many it takes to trust them. It doubles whenever that was a mistake.


class Schedule:
    """Gives the picks that all ranks make without an exchange. A wrong one costs a collective, never a gradient."""

    def __init__(self) -> None:
        self.ahead: deque[int] = deque()
        self.has_strayed = False  # This rank has served a pick from `ahead`, since the last exchange.
        self._habits: dict[Hashable, _Habit] = {}
        self._habit: _Habit | None = None  # That of the running forward or backward.
        self._seen: list[int] | None = None  # Its requests so far, or None once the ranks have differed.
        self._is_trusted = False
        self._context: Hashable = None

    def picked(self, request: int, *, context: Hashable, is_end: bool, all_alike: bool) -> None:
        """Take in an exchange. `all_alike` says that every rank asked for this, and none had strayed.

        A habit holds within one `context`, so that what it picks needs nothing that its opening exchange lacked.
        """
        self.has_strayed = False
        if not all_alike:
            self._seen = None
        if self._habit is not None and (is_end or context != self._context):
            self._end(self._habit)
        self._context = context
        if is_end:
            return
        if self._habit is None and all_alike:
            self._begin(self._habits.setdefault((request, context), _Habit()))
        elif self._habit is None:
            self._habit = _Habit()  # Nothing is learned from the rest of it.
        elif self._seen is not None:
            self._seen.append(request)

    def _begin(self, habit: _Habit) -> None:
        self._habit, self._is_trusted = habit, habit.repeats >= habit.patience
        self._seen = list(habit.requests) if self._is_trusted else []
        self.ahead.extend(self._seen)

    def _end(self, habit: _Habit) -> None:
        if self._seen == habit.requests:
            habit.repeats += 1
        else:
            habit.patience = min(habit.patience * (2 if self._is_trusted else 1), _MOST_PATIENCE)
            habit.requests, habit.repeats = self._seen or [], int(self._seen is not None)
        self._habit, self._is_trusted = None, False
