"""When each bucket is ready to leave. This is timing alone: a wrong guess costs traffic, never a gradient."""

import contextlib
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from gradpatch._torch.autograd import current_task, will_execute
from gradpatch.engines.ddp.plan import Indices
from gradpatch.grads.arrivals import NEVER
from gradpatch.grads.lean import LeanArrivals, Sleepers

_ORDER_SCALE = 1 << 30
_STEADY_AFTER = 2  # Repeats of one order.
# Waking up for each large gradient would cost more time than its memory is worth. The lesser of these may wait.
_MOST_BYTES_WAITING, _MOST_SHARE_WAITING = 1 << 20, 1 / 16


class _Replay(NamedTuple):
    """How to follow a backward that goes like the last ones, with only the last hook of each bucket awake."""

    announced: list[bool]
    buckets: Sequence[Indices]
    sleepers: dict[Hashable, Sleepers]  # By bucket.
    awake: list[int]  # In the order of their arrival.
    due: list[int]
    waiting: list[int]


def stream_on(device: torch.device) -> Any:
    current_stream = getattr(torch.get_device_module(device.type), "current_stream", None)
    return current_stream(device) if current_stream else None


class ReadyOrder:
    """What this rank has learned about the order, number and streams of the arrivals in its backward passes."""

    def __init__(self, devices: Sequence[torch.device], large_bytes: Mapping[int, int]) -> None:
        count = len(devices)
        self.devices, self.large_bytes = devices, large_bytes
        self.most_bytes_waiting = min(_MOST_BYTES_WAITING, _MOST_SHARE_WAITING * sum(large_bytes.values()))
        # The engine cannot foretell what a reentrant checkpoint will deliver, or how often.
        self.hidden_arrivals = np.zeros(count, np.int64)
        self.arrival: NDArray[np.int64] = np.full(count, -1, np.int64)
        self.last_arrivals: list[int] = []
        self.repeats = 0  # Of that order.
        self.replay: _Replay | None = None
        self.stream_of: dict[int, Any] = {}  # The stream on which each parameter's node runs, if it has one.
        self.streams: set[Any] = set()  # All of those.
        self.stream_unknown: set[int] = set()
        self.forget_streams()

    def forget_streams(self) -> None:
        """Look at each node's stream again. A node keeps the one that it was made on, so one look is enough."""
        self.replay = None
        self.stream_unknown = {index for index, device in enumerate(self.devices) if device.type != "cpu"}

    def note_stream(self, index: int) -> None:
        self.stream_unknown.discard(index)
        self.stream_of[index] = stream_on(self.devices[index])
        self.streams.add(self.stream_of[index])

    @staticmethod
    def completed(arrival: NDArray[np.int64]) -> NDArray[np.int64]:
        """The order, with the parameters that no rank has seen arrive in the reverse of their definition, as in DDP."""
        reverse = np.linspace(_ORDER_SCALE, 0, len(arrival)).astype(np.int64)
        return np.where(arrival < 0, reverse, arrival)


class Readiness:
    """Which of a model's buckets one backward has filled. Make it inside that backward."""

    def __init__(
        self,
        hooks: LeanArrivals,
        learned: ReadyOrder,
        buckets: Sequence[Indices],
        numbers: NDArray[np.intp],
        on_arrivals: Callable[[list[int]], None] | None,
        may_sleep: bool,
    ) -> None:
        """`numbers` has each parameter's bucket. `on_arrivals`, if given, is called soon after large gradients."""
        self._on_arrivals, self._may_sleep = on_arrivals, may_sleep
        self.on_ready: Callable[[], None] | None = None
        self.streams: set[Any] = set()  # Those of this backward's arrivals.
        # Autograd makes a node's stream wait for the others only if it delivers a defined gradient there.
        self.stream_is_ordered = False
        self._hooks, self._learned, self._buckets, self._bucket_of = hooks, learned, buckets, numbers.tolist()
        self._task = current_task()
        self._announced = will_execute(hooks.nodes)
        replay = learned.replay if may_sleep else None
        self._replay = replay if replay and replay.buckets is buckets and replay.announced == self._announced else None
        if self._replay is None:
            due = learned.hidden_arrivals + np.frombuffer(bytes(self._announced), np.uint8)
            # The last entry stands for the tail.
            self._due, self._waiting = due.tolist(), np.bincount(numbers[due > 0], minlength=len(buckets) + 1).tolist()
        else:
            self._due, self._waiting = list(self._replay.due), list(self._replay.waiting)
            self.streams.update(learned.streams)
        self._furthest = -1
        self._stream_missed = False
        self.arrivals: list[int] = []
        self._hidden: list[int] = []
        # A guess may fall due at any arrival, and a stream can be read only in the parameter's own hook.
        self._watchful = self._replay is None and (
            bool(learned.hidden_arrivals.any()) or any(self._announced[i] for i in learned.stream_unknown)
        )
        hooks.read_by(self._catch_up)
        hooks.log.read_at = 1  # The first buckets may have nothing to wait for.

    @property
    def reaches_model(self) -> bool:
        return any(self._announced)

    @property
    def count(self) -> int:
        """How many gradients have arrived."""
        return len(self.arrivals) + len(self._hooks.log.order)

    @contextlib.contextmanager
    def on_any_stream(self) -> Iterator[None]:
        """Let a bucket be packed in another node's hook. Only gradients from another stream make the host wait."""
        self._hooks.log.flush()
        device = self._learned.devices[0]
        is_foreign = device.type != "cpu" and (self._stream_missed or self._learned.streams - {stream_on(device)})
        synchronize = torch.get_device_module(device.type).synchronize if is_foreign else lambda device: None
        synchronize(device)
        yield
        synchronize(device)  # Before their own stream can reuse the memory of those that were released.

    def stop(self) -> None:
        self.on_ready = None
        if self._hooks.reader == self._catch_up:
            self._catch_up(in_hook=False)
            self._hooks.read_by(None)

    def _catch_up(self, in_hook: bool) -> None:
        """Take in the arrivals since the last call, and sleep until a bucket can next be complete."""
        log, learned = self._hooks.log, self._learned
        due, waiting, bucket_of = self._due, self._waiting, self._bucket_of
        if self._replay is not None and in_hook and not self.arrivals and log.task == self._task:
            self._hooks.sleep(self._replay.sleepers)
        self.arrivals += log.order
        if log.task != self._task:
            self._hidden += log.order
        for index in learned.stream_unknown.intersection(log.order):
            if in_hook and index == log.order[-1]:
                learned.note_stream(index)
            else:
                self._stream_missed = True
        if learned.stream_of:
            self.streams.update(map(learned.stream_of.get, log.order))
        self.stream_is_ordered = self.stream_is_ordered or not log.undefined.issuperset(log.order)
        for index in log.order:
            due[index] -= 1
            if not due[index]:
                waiting[bucket_of[index]] -= 1
                if self._watchful and bucket_of[index] < len(self._buckets):
                    self._furthest = max(self._furthest, bucket_of[index])
        if self._on_arrivals is not None and in_hook and len(self.streams) <= 1 and not self._stream_missed:
            self._on_arrivals(log.order)
        if self.on_ready is not None and in_hook:
            completes = not waiting[number := bucket_of[log.order[-1]]] and number < len(self._buckets)
            self._hooks.after_running_node(self._announce_ready) if completes else self.on_ready()
        log.read_at = 1 if self._watchful or not self.stream_is_ordered else next(filter(None, waiting[:-1]), NEVER)
        if self._on_arrivals is not None:
            log.read_at = min(log.read_at, self._until_after_large())

    def _until_after_large(self) -> int:
        """How many arrivals it takes, by the last order, until enough large gradients are behind."""
        learned, count = self._learned, len(self.arrivals)
        if not count or learned.last_arrivals[count - 1 : count] != self.arrivals[-1:]:  # It may go another way.
            return 1
        ahead = itertools.islice(learned.last_arrivals, count - 1, None)
        totals = itertools.accumulate(learned.large_bytes.get(index, 0) for index in ahead)
        return next((steps for steps, total in enumerate(totals, 1) if total >= learned.most_bytes_waiting), NEVER)

    def _announce_ready(self) -> None:
        if self.on_ready is not None:
            self.on_ready()

    def is_ready(self, number: int, may_guess: bool) -> bool:
        if self._stream_missed or not self._waiting[number]:
            return not self._stream_missed
        # Backward is two buckets further on: what is still due from checkpoints was probably dropped this step.
        overtaken = may_guess and self._furthest >= number + 2
        return overtaken and not any(self._announced[i] and self._due[i] > 0 for i in self._buckets[number])

    def update_ready_order(self) -> None:
        learned = self._learned
        if self._replay is not None and not self._hidden:
            if self.arrivals != self._replay.awake:
                learned.replay, learned.repeats = None, 0
            return
        learned.replay, learned.repeats = None, learned.repeats + 1
        if self.arrivals != learned.last_arrivals:
            learned.last_arrivals, learned.repeats = self.arrivals, 0
        if self.arrivals and not learned.repeats and self._replay is None:
            learned.arrival[self.arrivals] = np.arange(len(self.arrivals)) * (_ORDER_SCALE // len(self.arrivals))
        if self._hidden:
            counts = np.bincount(self._hidden, minlength=len(self._due))
            np.maximum(learned.hidden_arrivals, counts, out=learned.hidden_arrivals)
        # A parameter that came directly and not through a checkpoint is no longer waited for there.
        if len(self._hidden) < len(self.arrivals) and learned.hidden_arrivals.any():
            learned.hidden_arrivals[np.setdiff1d(self.arrivals, self._hidden)] = 0
        is_plain = not (self._watchful or self._hidden) and len(self.arrivals) == sum(self._announced) > 0
        if self._may_sleep and is_plain and learned.repeats >= _STEADY_AFTER:
            learned.replay = self._plan_replay()

    def _plan_replay(self) -> _Replay:
        members: dict[int, list[int]] = {}
        for index in self.arrivals:
            members.setdefault(self._bucket_of[index], []).append(index)
        due, waiting = [0] * len(self._due), [0] * len(self._waiting)
        for number, indices in members.items():
            due[indices[-1]] = waiting[number] = 1
        awake = {self.arrivals[0], *(indices[-1] for indices in members.values())}
        sleepers: dict[Hashable, Sleepers] = {
            number: self._hooks.sleepers([index for index in indices if index not in awake])
            for number, indices in members.items()
        }
        order = [index for index in self.arrivals if index in awake]
        return _Replay(self._announced, self._buckets, sleepers, order, due, waiting)
