"""One model's gradients through one synchronisation: packed, summed and handed back.

A bucket carries copies, and `.grad` stays local until the end. So a gradient that grows after its bucket has left
is simply sent again, whole, and an error on the way loses nothing.
"""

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
from gradpatch.sync.channel import Channel
from gradpatch.sync.model import SyncedModel
from gradpatch.sync.plan import Mask
from gradpatch.sync.sparse import sum_sparse
from gradpatch.sync.watch import GIVEN, NOT_GIVEN, SENT

_ABSENT, _DENSE, _SPARSE = 0, 1, 2


class Reduction:
    def __init__(self, model: SyncedModel, group: dist.ProcessGroup, channel: Channel) -> None:
        self.model = model
        self.sent_early = 0
        self.given_here: Mask = np.zeros(len(model.parameters), bool)
        # Somebody may rely on the memory of a gradient from before this backward, so it is written in place.
        self.inherited: Mask = np.array([parameter.grad is not None for parameter in model.parameters])
        self._group, self._channel = group, channel
        self._in_flight: list[tuple[Bucket, Callable[[], Any]]] = []

    @property
    def has_unsent_buckets(self) -> bool:
        return self.sent_early < len(self.model.buckets)

    def send_next_bucket(self) -> None:
        """Send a planned bucket before the census, with whatever this rank has for it by now."""
        bucket, marks = self.model.buckets[self.sent_early], self.model.watcher.marks
        gradients = [g if g is not None and g.layout == torch.strided else None for g in self._offers(bucket)]
        self._send(bucket, gradients, self.sent_early, last=self.sent_early == len(self.model.buckets) - 1)
        marks[bucket.indices] = (marks[bucket.indices] != NOT_GIVEN) * SENT
        self.sent_early += 1

    def answer(self, census: ModelCensus) -> None:
        model, marks = self.model, self.model.watcher.marks
        kinds = np.frombuffer(bytes(map(_kind, model.parameters)), np.uint8)
        held = kinds != _ABSENT
        # A gradient that no hook saw may have come through a node that we did not know.
        if unseen := np.flatnonzero(held & (marks == NOT_GIVEN)).tolist():
            marks[model.watcher.rehook(i for i in unseen if model.parameters[i].requires_grad)] = GIVEN
        self.given_here = held & (marks != NOT_GIVEN)
        offered = self.given_here if model.over_contributors else held
        census.given[:] = self.given_here
        census.late[:] = offered & ((marks == GIVEN) | (kinds == _SPARSE))
        census.dense[:] = offered & (kinds == _DENSE)
        census.trainable[:] = [parameter.requires_grad for parameter in model.parameters]

    def complete(self, census: ModelCensus, world: int) -> None:
        """Reduce what is still missing and put the averages into `.grad`. `world` is the divisor of that average."""
        model, given = self.model, census.given > 0
        dense = given & (census.dense > 0)
        on_time = dense & model.plan.members & (census.late == 0) if self.sent_early else np.zeros_like(dense)
        # Every rank sent 1/size of its gradient.
        divisors = np.maximum(census.given, 1) if model.over_contributors else np.full(len(given), world)
        factors = self._channel.size / divisors
        if model.hook is None:
            early = [(bucket, on_time) for bucket in model.buckets[: self.sent_early]]
            tail = model.tail_buckets(dense & ~on_time)
            for bucket in tail:
                self._send(bucket, self._densified(bucket, dense))
            results = early + [(bucket, dense) for bucket in tail]
        else:
            self._complete_through_hook(dense, dense & ~on_time, census.trainable > 0)
            results = [(bucket, dense) for bucket in model.buckets]
        for bucket, valid in results:
            self.wait(bucket)
            self._hand_back(bucket, valid, factors)
        self._reduce_sparse(np.flatnonzero(given & ~dense).tolist(), factors)
        if model.hook is None:
            model.adapt_plan(dense, self._channel)
        self.clean_up_hook(dense)

    def wait(self, bucket: Bucket | None = None) -> None:
        """Wait for one bucket and those before it, or for all."""
        while self._in_flight and (bucket is None or any(bucket is flying for flying, _ in self._in_flight)):
            flying, wait = self._in_flight.pop(0)
            first = self.model.inventory.names[flying.group[0]]
            with self._channel.waiting_for(f"the other ranks' gradients for the bucket that starts with {first!r}"):
                wait()

    def clean_up_hook(self, used: Mask | None = None) -> None:
        if self.model.hook is not None:
            for number, bucket in enumerate(self.model.buckets):
                if used is None or not used[bucket.indices].all():
                    self.model.hook.recover_from_idle_slots(number)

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

    def _offer(self, index: int) -> Tensor | None:
        # `.grad` may hold an earlier result, the same on all ranks. It comes out unchanged if exactly those
        # ranks send it that the divisor counts.
        if self.model.over_contributors and self.model.watcher.marks[index] == NOT_GIVEN:
            return None
        return self.model.parameters[index].grad

    def _offers(self, bucket: Bucket) -> list[Tensor | None]:
        if self.model.over_contributors:
            return list(map(self._offer, bucket.group))
        parameters = self.model.parameters
        return [parameters[index].grad for index in bucket.group]

    def _densified(self, bucket: Bucket, dense: Mask) -> list[Tensor | None]:
        """A sparse gradient goes into a bucket when another rank's is dense."""
        return [
            gradient
            if gradient is None or gradient.layout == torch.strided
            else gradient.to_dense()
            if dense[i]
            else None
            for i, gradient in zip(bucket.group, self._offers(bucket))
        ]

    def _send(self, bucket: Bucket, gradients: list[Tensor | None], number: int = 0, last: bool = False) -> None:
        hook = self.model.hook
        with torch.no_grad():
            bucket.pack(gradients, 1 if hook else 1 / self._channel.size)  # Dividing first keeps fp16 in range.
            if hook is None:
                with self._channel.waiting_for("a bucket of gradients to leave"):
                    wait = dist.all_reduce(bucket.buffer, group=self._group, async_op=True).wait
            else:
                wait = hook.send(bucket, number, last, [self.model.parameters[index] for index in bucket.group])
        self._in_flight.append((bucket, wait))

    def _hand_back(self, bucket: Bucket, valid: Mask, factors: NDArray[np.float64]) -> None:
        parameters, slots = self.model.parameters, bucket.slots
        valid, factors = valid[bucket.indices], factors[bucket.indices]
        for place in np.flatnonzero(valid & (factors != 1)).tolist():
            slots[place].mul_(float(factors[place]))
        in_place = self.inherited[bucket.indices].any()
        targets, sources = [], []
        for place in np.flatnonzero(valid).tolist():
            parameter, slot = parameters[bucket.group[place]], slots[place]
            gradient = parameter.grad
            if gradient is None or gradient.layout != torch.strided:
                parameter.grad = slot.clone() if in_place else slot.detach()
            elif in_place or type(gradient) is not Tensor or gradient.dtype != slot.dtype:
                targets.append(gradient)
                sources.append(slot)
            else:
                gradient.data = slot
        _torch.copy_all(targets, sources)

    def _reduce_sparse(self, indices: list[int], factors: NDArray[np.float64]) -> None:
        if not indices:
            return
        layouts = [self.model.inventory.layouts[index] for index in indices]
        totals = sum_sparse(
            list(map(self._offer, indices)), layouts, 1 / self._channel.size, self._group, self._channel
        )
        for index, total in zip(indices, totals):
            self.model.parameters[index].grad = total if factors[index] == 1 else total * float(factors[index])


def _kind(parameter: Tensor) -> int:
    gradient = parameter.grad
    return _ABSENT if gradient is None else _DENSE if gradient.layout == torch.strided else _SPARSE
