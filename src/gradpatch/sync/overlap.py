"""Send a group's buckets while backward still runs, in an order that every rank follows."""

from collections import deque
from collections.abc import Callable

import numpy as np
import torch.distributed as dist

from gradpatch import _torch
from gradpatch.sync.member import Member, Roster
from gradpatch.sync.progress import Progress
from gradpatch.sync.reduction import Reduction

_OPENING = "the other ranks to start this backward"


class Overlap:
    """Which buckets go before the census is agreed. How soon they go is each rank's own affair."""

    def __init__(self, roster: Roster, reduction_of: Callable[[Member], Reduction], hold: bool) -> None:
        self.sent = 0
        self.saw_collective = False
        self.sent_before_collective: int | None = None  # Only for one on a group that carries buckets.
        self._roster, self._reduction_of, self._hold = roster, reduction_of, hold
        self._progress: dict[Member, Progress] = {}
        self._queue: deque[Member] | None = None
        self._opening: Callable[[bool], bool] | None = None
        self._reached = np.zeros((len(roster.seats), 2), np.int64)
        self._ours, self._others = _Tripwire([]), _Tripwire([])

    @property
    def started(self) -> bool:
        return self._queue is not None or self._opening is not None

    def start_in_backward(self, wanted: set[Member]) -> None:
        members = self._roster.members
        devices = {device for member in members for device in member.model.inventory.devices}
        device, groups = members[0].model.inventory.devices[0], {member.group for member in members}
        counters = _torch.collective_counters(groups, device)
        others = [g for g in _torch.live_groups() if g not in groups and dist.get_backend(g) == self._roster.backend]
        self._ours, self._others = _Tripwire(counters), _Tripwire(_torch.collective_counters(others, device))
        self._hold |= len(counters) < len(groups) or len(devices) > 1  # Several devices mean several threads.
        for member in members:
            self._reduction_of(member)  # It must see `.grad` before backward fills it.
            progress = self._progress[member] = member.model.start_progress()
            progress.on_ready = None if self._hold else self._send_ready
        self._start(wanted | {m for m, progress in self._progress.items() if m.armed and progress.reaches_model})

    def finish(self, wanted: set[Member]) -> None:
        """Send the rest of the agreed buckets."""
        self.stop_watching()
        self._look_for_collectives()
        for progress in self._progress.values():
            progress.teach_habits()
        if not self.started:
            self._start(wanted)
        for member in self._agreed_queue(block=True) or ():
            reduction = self._reduction_of(member)
            while reduction.has_unsent_buckets:
                reduction.send_next_bucket()
                self.sent += 1

    def stop_watching(self) -> None:
        for progress in self._progress.values():
            progress.stop()

    def _start(self, reached: set[Member]) -> None:
        seats, channel = self._roster.seats, self._roster.channel
        if len(seats) == 1:
            self._queue = deque(self._roster.members if seats[0].overlaps else ())
        elif channel.is_separate and any(seat.overlaps for seat in seats):
            # Ranks may reach different models, and must settle on one list before any bucket leaves.
            self._reached[:] = [(seat.member in reached, seat.member is None) for seat in seats]
            self._opening = channel.start_sum(self._reached.reshape(-1), _OPENING)
        else:
            self._queue = deque()

    def _agreed_queue(self, block: bool) -> "deque[Member] | None":
        if self._queue is None and self._opening is not None and self._opening(block):
            seats = [(seat, gone) for seat, (reached, gone) in zip(self._roster.seats, self._reached) if reached]
            allowed = all(seat.overlaps and not gone for seat, gone in seats)
            # Backward tends to reach the model that was built last first.
            self._queue = deque(m for seat, _ in reversed(seats) if allowed and (m := seat.occupant()) is not None)
        return self._queue

    def _send_ready(self) -> None:
        queue = self._agreed_queue(block=False)
        # A bucket is packed on the stream of the hook that sends it, so all its gradients must come from that stream.
        if not queue or len(set().union(*(member.model.habits.streams for member in self._progress))) > 1:
            return
        while queue:
            reduction, hook = self._reduction_of(queue[0]), queue[0].model.hook
            if not reduction.has_unsent_buckets:
                queue.popleft()
                continue
            self._look_for_collectives()
            ready = self._progress[queue[0]].is_ready(reduction.sent_early, may_guess=hook is None)
            if not ready or self.saw_collective:
                return
            reduction.send_next_bucket()
            self.sent += 1
            if hook is not None and not hook.starts_collectives_at_once:
                self._ours = _Tripwire([])
            self._ours.reset()
            if hook is not None:  # It may have a group of its own.
                self._others = _Tripwire([])

    def _look_for_collectives(self) -> None:
        """A collective that we did not start is the model's own. No further bucket may come between two of those."""
        if self.sent_before_collective is None and self._ours.tripped():
            self.sent_before_collective = self.sent
        self.saw_collective = self.sent_before_collective is not None or self._others.tripped() or self.saw_collective


class _Tripwire:
    """Notices when one of some process groups starts a collective."""

    def __init__(self, counters: list[Callable[[], int]]) -> None:
        self._counters = counters
        self.reset()

    def reset(self) -> None:
        self._counts = [counter() for counter in self._counters]

    def tripped(self) -> bool:
        return self._counts != [counter() for counter in self._counters]
