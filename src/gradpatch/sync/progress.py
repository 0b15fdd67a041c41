"""When each bucket is ready to leave. This is timing alone: a wrong guess costs traffic, never a gradient."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from gradpatch import _torch
from gradpatch.sync.plan import Group
from gradpatch.sync.watch import NEVER, Watcher

_ORDER_SCALE = 1 << 30


class Habits:
    """What this rank has learned about its backward passes."""

    def __init__(self, devices: Sequence[torch.device]) -> None:
        count = len(devices)
        self.devices = devices
        # The engine cannot foretell what a reentrant checkpoint will deliver, or how often.
        self.hidden_deliveries = np.zeros(count, np.int64)
        self.arrival: NDArray[np.int64] = np.full(count, -1, np.int64)
        self.last_arrivals: list[int] = []
        self.streams: set[Any] = set()
        self.stream_unknown: set[int] = set()
        self.forget_streams()

    def forget_streams(self) -> None:
        """A node keeps the stream that it was made on, so each needs one look."""
        self.stream_unknown = {index for index, device in enumerate(self.devices) if device.type != "cpu"}

    def note_stream(self, index: int) -> None:
        device = self.devices[index]
        self.stream_unknown.discard(index)
        current_stream = getattr(torch.get_device_module(device.type), "current_stream", None)
        self.streams.add(current_stream(device) if current_stream else None)


def complete_order(arrival: NDArray[np.int64]) -> NDArray[np.int64]:
    """Parameters that no rank has seen arrive come in the reverse of their definition, as in DDP."""
    reverse = np.linspace(_ORDER_SCALE, 0, len(arrival)).astype(np.int64)
    return np.where(arrival < 0, reverse, arrival)


class Progress:
    """One backward's deliveries to one model. Make it inside that backward."""

    def __init__(self, watcher: Watcher, habits: Habits, groups: Sequence[Group], numbers: NDArray[np.intp]) -> None:
        self.on_ready: Callable[[], None] | None = None
        self._watcher, self._habits, self._groups, self._bucket_of = watcher, habits, groups, numbers.tolist()
        self._task = _torch.current_task()
        self._announced = _torch.will_execute(watcher.nodes)
        due = habits.hidden_deliveries + np.frombuffer(bytes(self._announced), np.uint8)
        self._due: list[int] = due.tolist()
        # The last entry stands for the tail.
        waiting = np.bincount(numbers[due > 0], minlength=len(groups) + 1)
        self._waiting: list[int] = waiting.tolist()
        self._furthest = -1
        self._stream_missed = False
        self._arrivals: list[int] = []
        self._hidden: list[int] = []
        # A guess may fall due at any arrival, and a stream can be read only in the parameter's own hook.
        self._watchful = bool(habits.hidden_deliveries.any()) or any(self._announced[i] for i in habits.stream_unknown)
        watcher.listen(self._catch_up)
        watcher.tally.wake_at = 1  # The first buckets may have nothing to wait for.

    @property
    def reaches_model(self) -> bool:
        return any(self._announced)

    def stop(self) -> None:
        self.on_ready = None
        if self._watcher.listener == self._catch_up:
            self._catch_up(in_hook=False)
            self._watcher.listen(None)

    def _catch_up(self, in_hook: bool) -> None:
        """Take in the arrivals since the last call, and sleep until a bucket can next be complete."""
        tally, habits = self._watcher.tally, self._habits
        due, waiting, bucket_of = self._due, self._waiting, self._bucket_of
        self._arrivals += tally.arrivals
        if tally.task != self._task:
            self._hidden += tally.arrivals
        for index in habits.stream_unknown.intersection(tally.arrivals):
            if in_hook and index == tally.arrivals[-1]:
                habits.note_stream(index)
            else:
                self._stream_missed = True
        for index in tally.arrivals:
            due[index] -= 1
            if not due[index]:
                waiting[bucket_of[index]] -= 1
                if self._watchful and bucket_of[index] < len(self._groups):
                    self._furthest = max(self._furthest, bucket_of[index])
        if self.on_ready is not None and in_hook:
            self.on_ready()
        tally.wake_at = 1 if self._watchful else next(filter(None, waiting[:-1]), NEVER)

    def is_ready(self, number: int, may_guess: bool) -> bool:
        if self._stream_missed or not self._waiting[number]:
            return not self._stream_missed
        # Backward is two buckets further on: what is still due from checkpoints was probably dropped this step.
        overtaken = may_guess and self._furthest >= number + 2
        return overtaken and not any(self._announced[i] and self._due[i] > 0 for i in self._groups[number])

    def teach_habits(self) -> None:
        habits = self._habits
        if self._arrivals and self._arrivals != habits.last_arrivals:
            habits.last_arrivals = self._arrivals
            habits.arrival[self._arrivals] = np.arange(len(self._arrivals)) * (_ORDER_SCALE // len(self._arrivals))
        if self._hidden:
            deliveries = np.bincount(self._hidden, minlength=len(self._due))
            np.maximum(habits.hidden_deliveries, deliveries, out=habits.hidden_deliveries)
        # A parameter that came directly and not through a checkpoint is no longer waited for there.
        if len(self._hidden) < len(self._arrivals) and habits.hidden_deliveries.any():
            habits.hidden_deliveries[np.setdiff1d(self._arrivals, self._hidden)] = 0
