"""One model's gradients through one synchronisation: packed, summed and handed back.

A bucket carries copies, and `.grad` stays local until the census is in. So a gradient that grows after its bucket
has left is simply sent again, whole, and a step that the census refuses loses nothing.
"""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from gradpatch import _torch
from gradpatch.sync.bucket import Bucket
from gradpatch.sync.census import ModelCensus
from gradpatch.sync.channel import Channel, latest_on_cpu
from gradpatch.sync.model import SyncedModel
from gradpatch.sync.plan import Mask
from gradpatch.sync.sparse import sum_sparse
from gradpatch.sync.watch import GIVEN, NOT_GIVEN, SENT

_ABSENT, _DENSE, _SPARSE = 0, 1, 2
_STRIDED = torch.strided
_SENDING = "the other ranks to take a bucket of gradients"
Factors = NDArray[np.float64]


class Reduction:
    def __init__(
        self, model: SyncedModel, group: dist.ProcessGroup, channel: Channel, before_writing: Callable[[], None]
    ) -> None:
        self.model = model
        self.sent_early = 0
        self.given_here: Mask = np.zeros(len(model.parameters), bool)
        # Somebody may rely on the memory of a gradient from before this backward, so it is written in place.
        self.inherited: Mask = np.frombuffer(bytes([p.grad is not None for p in model.parameters]), bool)
        self.averaged_elsewhere: list[int] = []  # By another wrapper that has them too, since the census.
        self._group, self._channel, self._before_writing = group, channel, before_writing
        self._in_flight: deque[tuple[Bucket, Callable[[], Any]]] = deque()

    @property
    def has_unsent_buckets(self) -> bool:
        return self.sent_early < len(self.model.buckets)

    def send_next_bucket(self) -> None:
        """Send a planned bucket before the census, with whatever this rank has for it by now."""
        bucket, marks = self.model.buckets[self.sent_early], self.model.watcher.marks
        gradients = [g if g is None or g.layout is _STRIDED else None for g in self._offers(bucket.members)]
        self._send(bucket, gradients, self.sent_early, last=self.sent_early == len(self.model.buckets) - 1)
        marks[bucket.indices] = (marks[bucket.indices] != NOT_GIVEN) * SENT
        self.sent_early += 1

    def answer(self, census: ModelCensus, adopt_unseen: bool) -> None:
        model, marks = self.model, self.model.watcher.marks
        gradients = [parameter.grad for parameter in model.parameters]
        codes = [_ABSENT if g is None else _DENSE if g.layout is _STRIDED else _SPARSE for g in gradients]
        kinds = np.frombuffer(bytes(codes), np.uint8)
        held = kinds != _ABSENT
        # A gradient that no hook saw may have come through a node that we did not know, or have been set by hand.
        if adopt_unseen and (unseen := np.flatnonzero(held & (marks == NOT_GIVEN)).tolist()):
            marks[model.unseen_gradients(unseen, written_in_place=not marks.any())] = GIVEN
            marks[model.watcher.rehook(i for i in unseen if model.parameters[i].requires_grad)] = GIVEN
        self.given_here = held & (marks != NOT_GIVEN)
        offered = self.given_here if model.over_contributors else held
        dense, sparse = offered & (kinds == _DENSE), offered & (kinds == _SPARSE)
        census.given[:] = self.given_here
        census.late[:] = sparse | (dense & (marks == GIVEN))
        idle = np.flatnonzero(~self.given_here).tolist()
        census.trainable[:] = self.given_here
        census.trainable[idle] = [model.parameters[index].requires_grad for index in idle]
        census.declare_offers(dense, sparse, self._channel.rank, self._channel.size)

    def complete(self, census: ModelCensus, world: int) -> None:
        """Reduce what is still missing and put the averages into `.grad`. `world` is the divisor of that average."""
        model, given = self.model, census.given > 0
        given[self.averaged_elsewhere] = False
        dense = given & (census.dense > 0)
        on_time = dense & model.plan.members & (census.late == 0) if self.sent_early else np.zeros_like(dense)
        divisors = np.maximum(census.given, 1) if model.over_contributors else np.full(len(given), world)
        factors = self._channel.size / divisors  # Every rank sends 1/size of its gradient.
        if model.hook is None:
            early = [(bucket, on_time) for bucket in model.buckets[: self.sent_early]]
            tail = self._send_tail(dense & ~on_time, census.sole_senders(self._channel.size), factors)
            for bucket, valid in early + [(bucket, dense) for bucket in tail]:
                self._hand_back(bucket, valid, factors)
            model.adapt_plan(dense, self._channel)
        else:
            self._complete_through_hook(dense, dense & ~on_time, census.trainable > 0)
            for bucket in model.buckets:
                self._hand_back(bucket, dense, factors)
            self.clean_up_hook(dense)
        self._reduce_sparse(np.flatnonzero(given & ~dense).tolist(), factors)

    def wait(self) -> None:
        while self._in_flight:
            self._wait_for_next()

    def clean_up_hook(self, used: Mask | None = None) -> None:
        if self.model.hook is not None:
            for number, bucket in enumerate(self.model.buckets):
                if used is None or not used[bucket.indices].all():
                    self.model.hook.recover_from_idle_slots(number)

    def _wait_for_next(self) -> None:
        bucket, wait = self._in_flight.popleft()
        first = self.model.inventory.names[bucket.group[0]]
        source = "the other ranks' gradients" if self.model.hook is None else "the comm hook's result"
        with self._channel.waiting_for(f"{source} for the bucket that starts with {first!r}"):
            wait()

    def _send_tail(self, members: Mask, senders: NDArray[np.intp], factors: Factors) -> list[Bucket]:
        """What only one rank has needs no sum. A broadcast moves half the bytes, and carries the final values."""
        tail = self.model.tail_buckets(members, senders)
        for bucket, sender in tail:
            if sender is None:
                self._send(bucket, self._densified(bucket, members))
                continue
            if sender == self._channel.rank:
                bucket.pack(self._offers(bucket.members), float(factors[bucket.members[0]]) / self._channel.size)
            else:
                bucket.claim_buffer()
            factors[bucket.indices] = 1
            with self._channel.waiting_for(_SENDING):
                work = dist.broadcast(bucket.buffer, dist.get_global_rank(self._group, sender), self._group, True)
            self._track(bucket, work.wait)
        return [bucket for bucket, _ in tail]

    def _complete_through_hook(self, dense: Mask, missing: Mask, trainable: Mask) -> None:
        self.wait()  # A hook may still be starting collectives.
        self.model.extend_plan(dense, trainable, self._channel)
        buckets = self.model.buckets
        for number, bucket in enumerate(buckets):
            if number >= self.sent_early or missing[bucket.indices].any():
                # Hooks count steps by the last bucket, so there is only one in a step.
                last = not self.sent_early and number == len(buckets) - 1
                self._send(bucket, self._densified(bucket, dense), number, last)
        self.wait()

    def _offers(self, indices: list[int]) -> list[Tensor | None]:
        # `.grad` may hold an earlier result, the same on all ranks. It comes out unchanged if exactly those
        # ranks send it that the divisor counts.
        parameters = self.model.parameters
        if not self.model.over_contributors:
            return [parameters[index].grad for index in indices]
        marks = self.model.watcher.marks[indices].tolist()
        return [None if mark == NOT_GIVEN else parameters[index].grad for index, mark in zip(indices, marks)]

    def _densified(self, bucket: Bucket, dense: Mask) -> list[Tensor | None]:
        """A sparse gradient goes into a bucket when another rank's is dense."""
        return [
            gradient if gradient is None or gradient.layout is _STRIDED else gradient.to_dense() if dense[i] else None
            for i, gradient in zip(bucket.members, self._offers(bucket.members))
        ]

    def _send(self, bucket: Bucket, gradients: list[Tensor | None], number: int = 0, last: bool = False) -> None:
        hook = self.model.hook
        with torch.no_grad():
            bucket.pack(gradients, 1 if hook else 1 / self._channel.size)  # Dividing first keeps fp16 in range.
            if hook is None:
                with self._channel.waiting_for(_SENDING):
                    wait = dist.all_reduce(bucket.buffer, group=self._group, async_op=True).wait
            else:
                wait = hook.send(bucket, number, last, [self.model.parameters[index] for index in bucket.members])
        self._track(bucket, wait)

    def _track(self, bucket: Bucket, wait: Callable[[], Any]) -> None:
        self._in_flight.append((bucket, wait))
        if bucket.buffer.is_cpu:
            latest_on_cpu.append(wait)

    def _hand_back(self, bucket: Bucket, valid: Mask, factors: Factors) -> None:
        """Give each parameter its slot while the oldest bucket in flight, if any, still travels. Then wait for it."""
        parameters, members, slots = self.model.parameters, bucket.members, bucket.slots
        valid, factors = valid[bucket.indices], factors[bucket.indices]
        inherited, dtype = self.inherited[bucket.indices].tolist(), bucket.buffer.dtype
        if any(inherited):
            self._before_writing()
        lends = bucket.lends_slots and not self.model.restrided and not any(inherited)
        targets, sources = [], []
        for place in np.flatnonzero(valid).tolist():
            parameter, slot = parameters[members[place]], slots[place]
            gradient = parameter.grad
            if gradient is None or gradient.layout is not _STRIDED:
                gradient = parameter.grad = slot.data if lends else torch.empty_like(parameter, dtype=dtype)
                if lends:
                    continue
            elif lends and type(gradient) is Tensor and gradient.dtype is dtype:
                gradient.data = slot
                continue
            elif type(gradient) is Tensor and not inherited[place]:  # Its memory may be some other tensor's too.
                gradient.data = torch.empty_like(parameter, dtype=gradient.dtype)
            targets.append(gradient)
            sources.append(slot)
        if self._in_flight:
            self._wait_for_next()
        for place in np.flatnonzero(valid & (factors != 1)).tolist():
            slots[place].mul_(float(factors[place]))
        _torch.copy_all(targets, sources)

    def _reduce_sparse(self, indices: list[int], factors: Factors) -> None:
        if not indices:
            return
        layouts = [self.model.inventory.layouts[index] for index in indices]
        totals = sum_sparse(self._offers(indices), layouts, 1 / self._channel.size, self._group, self._channel)
        for index, total in zip(indices, totals):
            self.model.parameters[index].grad = total * float(factors[index])
