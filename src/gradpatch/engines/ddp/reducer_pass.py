"""One model's gradients through one synchronisation: packed, summed and handed back.

A bucket carries copies, and `.grad` stays local until the used map is in. So a gradient that grows after its bucket
has left is simply sent again, whole, and a step that the used map refuses loses nothing. `views.py` keeps that up
without the copies.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from gradpatch._torch.c10d import CollectiveWatch, collective_counters
from gradpatch.comm.gloo import recent_work
from gradpatch.comm.used_map import ModelMap
from gradpatch.engines.ddp.bucket import Bucket
from gradpatch.engines.ddp.memory import lies_in
from gradpatch.engines.ddp.ready_order import Readiness
from gradpatch.engines.ddp.reducer import Reducer
from gradpatch.engines.ddp.sparse import sum_of_sparse
from gradpatch.engines.ddp.views import BucketViews
from gradpatch.grads.aliases import write_all
from gradpatch.grads.arrivals import CLEARED, SENT, UNUSED, USED
from gradpatch.grads.local import Mask
from gradpatch.grads.values import are_all_dense, gradients_of
from gradpatch.step.averaging import Divisor
from gradpatch.step.engine import Scales
from gradpatch.step.weighing import Weighing

_ABSENT, _DENSE, _SPARSE = 0, 1, 2
_STRIDED = torch.strided
_SENDING = "the other ranks to take a bucket of gradients"


class ReducerPass:
    """One use of a `Reducer`, made before backward fills `.grad`. A bucket's result is the mean over all ranks."""

    def __init__(self, reducer: Reducer, divisor: Divisor, weighing: Weighing) -> None:
        self.reducer, self._weighing = reducer, weighing
        self.sent_early = 0
        self._parameters, self._marks = reducer.gradients.parameters, reducer.gradients.arrivals.marks
        self._control, self._only_used = reducer.control, divisor is Divisor.CONTRIBUTORS
        # Somebody may rely on the address of a gradient from before this backward.
        self._inherited = {i for i in reducer.lendable if self._parameters[i].grad is not None}
        self._in_flight: deque[tuple[Bucket, Callable[[], Any]]] = deque()
        self._hook_has_idle_slots = True
        has_sum = reducer.hook is None or reducer.hook.gives_mean  # Only then can local gradients be made again.
        self._views = BucketViews(reducer) if reducer.as_views and has_sum else None
        self._has_backward = False
        self._part: ModelMap | None = None

    @property
    def has_unsent_buckets(self) -> bool:
        return self.sent_early < len(self.reducer.buckets)

    def follow_backward(self, may_sleep: bool) -> Readiness:
        self._has_backward = True
        return self.reducer.follow_backward(
            None if self._views is None else torch.no_grad()(self._views.follow), may_sleep
        )

    @torch.no_grad()
    def send_next_bucket(self) -> None:
        """Send a planned bucket before the used map, with whatever this rank has for it by now."""
        buckets, marks, views = self.reducer.buckets, self._marks, self._views
        bucket = buckets[self.sent_early]
        release = views is not None and self._review_before_taking(bucket)
        if not are_all_dense(gradients := self._offers(bucket.members)):
            gradients = [g if g is None or g.layout is _STRIDED else None for g in gradients]
        self._claim(bucket, gradients, overwrite=release)
        self._send(bucket, gradients, self.sent_early, last=bucket is buckets[-1])
        marks[bucket.indices[marks[bucket.indices] == USED]] = SENT
        self.reducer.arrivals.wake(self.sent_early)  # What arrives from now on is late.
        self.sent_early += 1
        if views is not None:
            views.take(bucket, gradients, self._weighing.factors(), release)
            del gradients
            views.release()

    def own_tensors(self) -> Sequence[Tensor]:
        """The parameters whose gradient does not lie in a bucket."""
        if self._views is None:
            return self._parameters
        lent = set(self._views.in_slots(self.reducer.all_buckets))
        return [parameter for index, parameter in enumerate(self._parameters) if index not in lent]

    def describe(self, part: ModelMap, after_backward: bool) -> None:
        """Enter this rank's gradients in the used map."""
        parameters, marks, self._part = self._parameters, self._marks, part
        if self._views is not None:
            self._views.describe(part)
        if are_all_dense(gradients := gradients_of(parameters)):
            held = is_dense = self.reducer.everything
        else:
            codes = [_ABSENT if g is None else _DENSE if g.layout is _STRIDED else _SPARSE for g in gradients]
            kinds = np.frombuffer(bytes(codes), np.uint8)
            held, is_dense = kinds != _ABSENT, kinds == _DENSE
            marks[~held] = UNUSED
        self.reducer.gradients.local_passes.review_unchanged()
        if after_backward:
            self.reducer.gradients.mark_unseen(held)
        used = held & self._unsynchronised()
        offered = used if self._only_used else held
        dense, sparse = offered & is_dense, offered > is_dense
        part.used[:] = part.trainable[:] = used
        part.cleared[:], part.held[:] = marks == CLEARED, held
        part.late[:] = sparse | (dense & (marks == USED))
        if idle := (~used).nonzero()[0].tolist():
            part.trainable[idle] = [parameters[index].requires_grad for index in idle]
        part.declare_offers(dense, sparse, self._control.rank, self._control.size)

    def average(self, part: ModelMap, chosen: Mask, scales: Scales, before_writing: Callable[[], None]) -> None:
        """Send what has not yet left in full, and put the scaled means into `.grad`."""
        reducer, dense = self.reducer, chosen & (part.dense > 0)
        on_time = dense & reducer.plan.members & (part.late == 0) if self.sent_early else np.zeros_like(dense)
        missing = dense & ~on_time
        if self._views is not None:
            self._restore(~on_time | (self._in_buckets_with(missing) & reducer.hook_keeps_state), before_writing)
        if not reducer.hook_keeps_state:
            tail = self._send_tail(missing, part, scales)
            results = [(bucket, on_time) for bucket in reducer.buckets[: self.sent_early]] + [(b, dense) for b in tail]
        else:
            self._send_rest_through_hook(dense, missing, part.trainable > 0)
            results = [(bucket, dense) for bucket in reducer.buckets]
        before_writing()
        for bucket, valid in results:
            self._hand_back(bucket, valid, scales)
        if self._views is not None:
            self._views.forget()
        if not reducer.hook_keeps_state:
            reducer.adapt_plan(dense)
        self._clean_up_hook(dense)
        if sparse := (chosen > dense).nonzero()[0].tolist():
            layouts = [reducer.layouts[index] for index in sparse]
            offers, control = self._offers(sparse), self._control
            if (factors := self._weighing.factors()) is not None:
                offers = [None if offer is None else offer * float(factors[i]) for i, offer in zip(sparse, offers)]
            means = sum_of_sparse(offers, 1 / control.size, layouts, reducer.process_group, control)
            for index, mean in zip(sparse, means):
                self._parameters[index].grad = mean * float(scales[index])

    def wait(self) -> None:
        if not self._in_flight:
            return
        hook, reducer = self.reducer.hook, self.reducer
        watched = [reducer.process_group] if hook and not hook.starts_collectives_at_once else []
        watch = CollectiveWatch(collective_counters(watched, reducer.layouts.devices[0]))
        while self._in_flight:
            self._wait_for_next()
        if hook is not None and watch.saw_one():
            hook.starts_collectives_late = True

    def finish(self) -> None:
        """Wait for the buckets that left although the model was not averaged in the end."""
        self.wait()
        if self._views is not None:
            self._restore(np.ones(len(self._parameters), bool), lambda: None)
        if self.sent_early and self._hook_has_idle_slots:
            self._clean_up_hook(np.zeros(len(self._parameters), bool))

    def _review_before_taking(self, bucket: Bucket) -> bool:
        """Look at the values that will be gone by the end of backward. Return whether they may go."""
        gradients = self.reducer.gradients
        if not self.sent_early:
            gradients.local_passes.review_unchanged()
        if self._has_backward:
            held = np.zeros(len(self._parameters), bool)
            held[list(gradients.held(bucket.members[: bucket.large_slots]))] = True
            gradients.mark_unseen(held)
        factors = self._weighing.factors()
        # In these cases the used map may call for the local values. In fp16, a wrong bound spoils their sum.
        unusual = not self._has_backward or gradients.got_nothing or gradients.may_hold_earlier_result
        weighted = factors is not None and (self._weighing.is_narrow or not factors[bucket.indices].all())
        return bucket.lendable_slots > 0 and not (unusual or weighted)

    def _restore(self, chosen: Mask, before_writing: Callable[[], None]) -> None:
        if self._views is not None and self._part is not None and (indices := self._views.sent_of(chosen)):
            self.wait()
            before_writing()
            self._views.restore(indices, self._part)

    def _in_buckets_with(self, chosen: Mask) -> Mask:
        together = np.zeros_like(chosen)
        for bucket in self.reducer.buckets:
            together[bucket.indices] = chosen[bucket.indices].any()
        return together

    def _claim(self, bucket: Bucket, gradients: list[Tensor | None], overwrite: bool = True) -> None:
        bucket.claim_buffer() if self._views is None else self._views.claim(bucket, gradients, overwrite)

    def _send_for_good(self, bucket: Bucket, dense: Mask, number: int = 0, last: bool = False) -> None:
        """Send a bucket after the used map. Nothing can then call for the local values."""
        gradients = self._densified(bucket, dense)
        self._claim(bucket, gradients)
        self._send(bucket, gradients, number, last)
        del gradients
        self._lend_early(bucket, dense)

    def _lend_early(self, bucket: Bucket, valid: Mask) -> None:
        for index, slot in zip(bucket.members, bucket.slots[: bucket.lendable_slots if self._views else 0]):
            if valid[index] and not lies_in(self._parameters[index].grad, slot):
                bucket.memory.lend(slot, self._parameters[index])

    def _clean_up_hook(self, used: Mask) -> None:
        self._hook_has_idle_slots = False
        if (hook := self.reducer.hook) is not None:
            for number, bucket in enumerate(self.reducer.buckets):
                if not used[bucket.indices].all():
                    hook.recover_from_idle_slots(number)

    def _wait_for_next(self) -> None:
        bucket, wait = self._in_flight.popleft()
        first = self.reducer.gradients.table.names[bucket.planned[0]]
        source = "the other ranks' gradients" if self.reducer.hook is None else "the comm hook's result"
        with self._control.waiting_for(f"{source} for the bucket that starts with {first!r}"):
            wait()

    def _send_tail(self, members: Mask, part: ModelMap, scales: Scales) -> list[Bucket]:
        """Send the gradients that no planned bucket carried in full.

        What only one rank has needs no sum. A broadcast moves half the bytes, and carries the final values.
        """
        if not np.count_nonzero(members):
            self.reducer.drop_tail()
            return []
        senders = part.sole_senders(self._control.size) if self.reducer.hook is None else np.full(len(members), -1)
        tail, group = self.reducer.tail_buckets(members, senders), self.reducer.process_group
        for bucket, sender in tail:
            if sender is None:
                self._send_for_good(bucket, members)
                continue
            self._claim(bucket, self._offers(bucket.members))
            if sender == self._control.rank:
                self._pack(bucket, self._offers(bucket.members), scales[bucket.indices] / self._control.size)
            self._lend_early(bucket, members)
            scales[bucket.indices] = 1
            with self._control.waiting_for(_SENDING):
                work = dist.broadcast(bucket.buffer, dist.get_global_rank(group, sender), group, True)
            self._track(bucket, work.wait)
        return [bucket for bucket, _ in tail]

    def _send_rest_through_hook(self, dense: Mask, missing: Mask, trainable: Mask) -> None:
        self.reducer.extend_plan(dense, trainable)
        buckets = self.reducer.buckets
        for number, bucket in enumerate(buckets):
            if number >= self.sent_early or missing[bucket.indices].any():
                # Hooks count steps by the last bucket, so there is only one in a step.
                last = not self.sent_early and number == len(buckets) - 1
                self._send_for_good(bucket, dense, number, last)
        self.wait()

    def _offers(self, indices: list[int]) -> list[Tensor | None]:
        """What this rank sends for these parameters. It is None wherever the divisor does not count this rank."""
        parameters = self._parameters
        if not self._only_used:
            return gradients_of(map(parameters.__getitem__, indices))
        offered = self._unsynchronised()[indices].tolist()
        return [parameters[index].grad if is_offered else None for index, is_offered in zip(indices, offered)]

    def _unsynchronised(self) -> Mask:
        marked, carried = self._marks != UNUSED, self._weighing.carried
        return marked if carried is None else marked | carried

    def _pack(self, bucket: Bucket, gradients: list[Tensor | None], scales: float | Scales) -> None:
        """Fill a bucket with the scaled gradients, each times the factor for its batch weights."""
        if (factors := self._weighing.factors()) is not None:
            scales = scales * factors[bucket.indices]
        if isinstance(scales, np.ndarray) and not (scales == scales[0]).all():
            bucket.pack(gradients, 1)
            bucket.scale(scales)
        else:
            bucket.pack(gradients, float(scales[0]) if isinstance(scales, np.ndarray) else scales)

    def _densified(self, bucket: Bucket, dense: Mask) -> list[Tensor | None]:
        """The offers for a bucket. A sparse gradient goes into one when another rank's is dense."""
        return [
            None
            if gradient is None or not dense[i]
            else gradient
            if gradient.layout is _STRIDED
            else gradient.to_dense()
            for i, gradient in zip(bucket.members, self._offers(bucket.members))
        ]

    def _send(self, bucket: Bucket, gradients: list[Tensor | None], number: int = 0, last: bool = False) -> None:
        hook = self.reducer.hook
        # Dividing first keeps fp16 in range.
        self._pack(bucket, gradients, 1 if hook else 1 / self._control.size)
        if hook is None:
            with self._control.waiting_for(_SENDING):
                wait = dist.all_reduce(bucket.buffer, group=self.reducer.process_group, async_op=True).wait
        else:
            wait = hook.send(bucket, number, last, [self._parameters[index] for index in bucket.members])
        self._track(bucket, wait)

    def _track(self, bucket: Bucket, wait: Callable[[], Any]) -> None:
        self._in_flight.append((bucket, wait))
        if bucket.buffer.is_cpu:
            recent_work.append(wait)

    def _hand_back(self, bucket: Bucket, valid: Mask, scales: Scales) -> None:
        """Put a bucket's results into `.grad`, in place as DDP does. All but the copy happens while it travels."""
        valid, scales = valid[bucket.indices], scales[bucket.indices]
        parameters, slots = list(map(self._parameters.__getitem__, bucket.members)), bucket.slots
        if bucket.large_slots or np.count_nonzero(valid) < len(valid):
            places = valid.nonzero()[0].tolist()
            places = [p for p in places if p >= bucket.large_slots or not self._lends(bucket, p, parameters[p])]
            parameters, slots = [parameters[place] for place in places], [slots[place] for place in places]
        if not are_all_dense(targets := gradients_of(parameters)):
            for place, (parameter, gradient) in enumerate(zip(parameters, targets)):
                if gradient is None or gradient.layout is not _STRIDED:
                    targets[place] = parameter.grad = torch.empty_like(parameter, dtype=bucket.buffer.dtype)
        if self._in_flight:
            self._wait_for_next()
        if np.count_nonzero(scales != 1):
            bucket.scale(np.where(valid, scales, 1))
        write_all(targets, slots, bucket.size)

    def _lends(self, bucket: Bucket, place: int, parameter: Tensor) -> bool:
        """Make a slot the parameter's `.grad` if that may be done, and return whether it now is."""
        if lies_in(parameter.grad, slot := bucket.slots[place]):
            return True
        may_move = self._views is not None or bucket.members[place] not in self._inherited
        return place < bucket.lendable_slots and may_move and bucket.memory.lend(slot, parameter)
