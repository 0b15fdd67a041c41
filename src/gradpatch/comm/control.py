"""The control group, which carries the small messages behind every decision that the ranks share."""

import contextlib
import datetime
import functools
import json
import os
import uuid
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from gradpatch._torch.c10d import connect_gloo, group_timeout, live_groups, own_store
from gradpatch.comm import sockets
from gradpatch.comm.doubling import Links, reduce_by_doubling
from gradpatch.comm.gloo import GlooLinks, recent_work, start_all_reduce
from gradpatch.comm.messages import HEADER_WORDS, Message, Words, frame, mismatch
from gradpatch.comm.stalls.position import Progress, Wait
from gradpatch.comm.stalls.watch import StallWatch
from gradpatch.errors import GradPatchError, warn

# gloo opens a socket for every pair of ranks. Beyond this size, the models' own group carries the messages.
_MOST_GLOO_RANKS = 128
_CONNECT_TIMEOUT = datetime.timedelta(seconds=20)
_PATIENCE = 0.95  # Of the group's timeout, so that our error comes before NCCL's watchdog ends the process.
_LONGEST_DEFAULT_STALL = 300
_NO_REPORT = "Another rank has died, stalled or taken a different path: look at its log."
_NO_CONNECTION = (
    "gradpatch could not connect its gloo control group, so its messages use the model's process group. Gradients stay "
    "exact, but on a GPU the host then waits for the device in every step. Set GLOO_SOCKET_IFNAME to a network "
    "interface that reaches all ranks, or GRADPATCH_CENSUS=group to accept this."
)


class ControlGroup:
    """The messages of one set of ranks. They go over sockets or a gloo group of their own where those can be had."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        ranks = dist.get_process_group_ranks(group)
        self.stalls = StallWatch(ranks, ranks[self.rank], functools.partial(_store_of, weakref.ref(self)))
        self.failure: str | None = None  # Once set, the ranks are out of step and nothing more is tried.
        self._timeout = datetime.timedelta()
        # Weak, so that a destroyed group does not linger because of us.
        self._groups: weakref.WeakKeyDictionary[dist.ProcessGroup, tuple[datetime.timedelta, torch.device]] = (
            weakref.WeakKeyDictionary()
        )
        self._gloo: Any = None
        self._links: Links | None = None  # They exist where the gloo group does.
        self._name = ""  # Fresh, since the store outlives a restart of the ranks and keeps their keys.
        self._unreachable = False
        self._number = 0
        self._previous: Message | None = None
        self._reserved = max(self.size, 2)
        self.expect(0, in_background=False)

    @property
    def is_separate(self) -> bool:
        """Whether these messages are independent of the order of the collectives on the models' own groups."""
        return self._gloo is not None

    def add(self, group: dist.ProcessGroup, device: torch.device) -> None:
        """Serve one more process group of these ranks. No model may get less time than its own group allows."""
        timeout, _ = self._groups.setdefault(group, (group_timeout(group, device), device))
        if timeout > self._timeout:
            setting = _setting()
            self._timeout = timeout
            self._gloo = self._connect(group, setting)
            self._links = self._gloo and GlooLinks(self._gloo)
            if self._gloo is not None and self._on_all_ranks(setting == "auto"):
                name, seconds = f"gradpatch/{self._name}", timeout.total_seconds() * _PATIENCE
                self._links = sockets.connect(name, self.rank, self.size, seconds, self._on_all_ranks) or self._links

    def watch_for_stalls(self, model: object, seconds: float | None) -> None:
        """Watch on behalf of a model. 0 seconds ends that, and None leaves the report half the timeout to be read."""
        default = min(self._timeout.total_seconds() / 2, _LONGEST_DEFAULT_STALL)
        self.stalls.ask(model, default if seconds is None else seconds)

    def store(self) -> Callable[[], dist.Store] | None:
        """What connects to a store that all ranks share, or None if their process groups have been destroyed."""
        alive = live_groups()
        group = next((group for group in list(self._groups) if group in alive), None)
        return None if group is None else functools.partial(own_store, group, f"gradpatch-stalls/{self._name}")

    def expect(self, words: int, in_background: bool) -> None:
        """Set the size of all messages, and whether some may run in the background. All ranks must set the same."""
        self._words, self._in_background = max(words, self._reserved), in_background

    def reserve(self, words: int) -> None:
        """Let messages be this long from now on, whatever is expected later. All ranks must do the same."""
        self._reserved, self._words = max(self._reserved, words), max(self._words, words)

    def sum(self, message: Message, payload: Words) -> None:
        """Sum the payload over the ranks, in place."""
        # Any two messages must pair, so where one may be in the background, all that could meet it go its way.
        if self._in_background and self.is_separate and self._previous is not Message.MODEL_CHOICE:
            self.start_sum(message, payload)(True)
            return
        framed = self._frame(message, payload)
        self._reduce(message, framed, np.add)
        self._unframe(framed, payload)

    def start_sum(self, message: Message, payload: Words) -> Callable[[bool], bool]:
        """Start a sum in the background, on a separate group. The result, `done(block)`, says whether it has ended."""
        framed = self._frame(message, payload)
        with self._exchanging(message):
            work = start_all_reduce(self._gloo, framed)

        def done(block: bool) -> bool:
            if not (block or work.is_completed()):
                return False
            with self._exchanging(message):
                work.wait()
            self._unframe(framed, payload)
            return True

        return done

    def max(self, message: Message, payload: Words) -> None:
        """Take each word's maximum over the ranks, in place."""
        self.sum(message, payload[:0])
        self._reduce(message, payload, np.maximum)

    def start_max(self, message: Message, payload: Words) -> Callable[[], None]:
        """Like `max`, but it blocks only in the function that it returns. Without a separate group, it begins there."""
        if not self.is_separate:
            return functools.partial(self.max, message, payload)
        with self._exchanging(message):
            work = start_all_reduce(self._gloo, payload, dist.ReduceOp.MAX)

        def wait() -> None:
            with self._exchanging(message):
                work.wait()

        return wait

    def gather(self, message: Message, value: Any) -> list[Any]:
        """Every rank's `value`, sent as JSON."""
        text, lengths = json.dumps(value).encode(), np.zeros(self.size, np.int64)
        lengths[self.rank] = len(text)
        self.sum(message, lengths)
        mine = torch.frombuffer(bytearray(text.ljust(int(lengths.max()))), dtype=torch.uint8)
        with self._exchanging(message):
            if self.is_separate:
                everyone = [torch.empty_like(mine) for _ in lengths]
                recent_work.append(work := self._gloo.allgather([everyone], [mine]))
                work.wait()
            else:
                group, device = self._models_group()
                everyone = [torch.empty_like(mine, device=device) for _ in lengths]
                dist.all_gather(everyone, mine.to(device), group)
        return [json.loads(bytes(theirs.tolist())) for theirs in everyone]

    def require_in_step(self) -> None:
        if self.failure is not None:
            raise GradPatchError(f"The ranks are out of step after an earlier failure. {self.failure}")

    def fail(self, reason: str) -> GradPatchError:
        """Note that the ranks are out of step for good, and return the error that says why."""
        self.failure = self.failure or reason
        return GradPatchError(reason)

    @contextlib.contextmanager
    def waiting_for(self, what: str, wait: Wait = Wait.GRADIENTS) -> Iterator[None]:
        """Show a wait to the stall watch, and turn a failed collective into an error that says what it was for."""
        self.require_in_step()
        outer = Progress.wait
        Progress.wait = wait if outer is Wait.NOTHING else outer
        try:
            yield
        except (GradPatchError, torch.cuda.OutOfMemoryError):
            raise
        except RuntimeError as error:
            raise self.fail(
                f"Rank {self.rank} was waiting for {what}, and that failed (the group's timeout is "
                f"{self._timeout.total_seconds():g} s).\n{self.stalls.report or _NO_REPORT}\n"
                f"Then restart from a checkpoint. The backend said: {error}"
            ) from error
        finally:
            Progress.wait = outer

    def _exchanging(self, message: Message) -> contextlib.AbstractContextManager[None]:
        is_call = message in (Message.PATCH, Message.MEANS, Message.REPORT)
        return self.waiting_for(f"the other ranks to {message.value}", Wait.COLLECTIVE if is_call else Wait.GRADIENTS)

    def _frame(self, message: Message, payload: Words) -> Words:
        self._number, self._previous = self._number + 1, message
        return frame(message, self._number, payload, self._words)

    def _unframe(self, summed: Words, payload: Words) -> None:
        if reason := mismatch(summed, self._number, self.size):
            raise self.fail(reason)
        payload[:] = summed[HEADER_WORDS : HEADER_WORDS + len(payload)]

    def _reduce(self, message: Message, words: Words, combine: np.ufunc) -> None:
        with self._exchanging(message):
            if self._links is not None:
                reduce_by_doubling(self._links, self.rank, self.size, words, combine)
                return
            group, device = self._models_group()
            on_host = torch.frombuffer(words, dtype=torch.int64)
            on_device = on_host.to(device)
            dist.all_reduce(on_device, dist.ReduceOp.SUM if combine is np.add else dist.ReduceOp.MAX, group)
            on_host.copy_(on_device)

    def _models_group(self) -> tuple[dist.ProcessGroup, torch.device]:
        """The most patient of the process groups that have not been destroyed, and its device."""
        alive = live_groups()
        if not (groups := [group for group in self._groups if group in alive]):
            raise GradPatchError("This model's process group has been destroyed. Wrap the module on a live group.")
        group = max(groups, key=lambda group: self._groups[group][0])
        return group, self._groups[group][1]

    def _on_all_ranks(self, holds: bool) -> bool:
        self.sum(Message.PATCH, failed := np.array([not holds], np.int64))
        return not failed[0]

    def _connect(self, group: dist.ProcessGroup, setting: str) -> Any:
        """A gloo group of the same ranks, or None on all of them."""
        willing = setting == "gloo" or (setting == "auto" and self.size <= _MOST_GLOO_RANKS)
        votes = np.array([not (willing and dist.is_gloo_available()), uuid.uuid4().int >> 82], np.int64)
        self.sum(Message.PATCH, votes)
        self._name = str(votes[1])
        if votes[0] or self._unreachable:
            return None
        try:
            trial = connect_gloo(group, f"gradpatch-trial/{self._name}", min(_CONNECT_TIMEOUT, self._timeout / 2))
            start_all_reduce(trial, np.zeros(1, np.int64)).wait()
        except RuntimeError:
            trial = None
        if not self._on_all_ranks(trial is not None):
            self._unreachable = True
            if self.rank == 0:
                warn(_NO_CONNECTION)
            return None
        # An older gloo keeps the timeout that it connected with, whatever a collective asks for. So connect again.
        with self._exchanging(Message.PATCH):
            return connect_gloo(group, f"gradpatch/{self._name}", self._timeout * _PATIENCE)


def _store_of(reference: "weakref.ref[ControlGroup]") -> Callable[[], dist.Store] | None:
    return None if (control := reference()) is None else control.store()


def _setting() -> str:
    setting = os.environ.get("GRADPATCH_CENSUS", "auto")
    if setting not in ("auto", "gloo", "group"):
        raise GradPatchError(f"GRADPATCH_CENSUS must be auto, gloo or group, not {setting!r}.")
    return setting
