"""What lasts from one synchronisation of a DDP model to the next: its plan, its buckets and its comm hook."""

from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch.nn.parallel import DistributedDataParallel

from gradpatch.comm.control import ControlGroup
from gradpatch.comm.messages import Message
from gradpatch.engines.ddp.anchors import Anchors
from gradpatch.engines.ddp.bucket import Bucket, is_large
from gradpatch.engines.ddp.comm_hook import CommHook
from gradpatch.engines.ddp.layouts import Layouts
from gradpatch.engines.ddp.plan import Indices, Plan
from gradpatch.engines.ddp.ready_order import Readiness, ReadyOrder, stream_on
from gradpatch.grads.lean import LeanArrivals
from gradpatch.grads.local import LocalGradients, Mask
from gradpatch.safety import sparse_weights


class Reducer:
    """Does the work of DDP's reducer, with buckets of its own. Each synchronisation uses it through a `ReducerPass`."""

    def __init__(
        self, wrapper: DistributedDataParallel, gradients: LocalGradients, control: ControlGroup, anchors: Anchors
    ) -> None:
        self.gradients, self.control = gradients, control
        self.arrivals = cast(LeanArrivals, gradients.arrivals)
        self.process_group: dist.ProcessGroup = wrapper.process_group
        self.layouts = layouts = Layouts(gradients.table)
        large = {index: one.numel * one.dtype.itemsize for index, one in enumerate(layouts) if is_large(one)}
        self.ready_order = ReadyOrder([layout.device for layout in layouts], large)
        self.anchors, self.earliest_places = anchors, np.zeros(len(layouts), np.int64)
        self.plan = Plan(layouts.kinds, [one.numel * one.dtype.itemsize for one in layouts], wrapper.bucket_bytes_cap)
        self._lends_all = bool(wrapper.gradient_as_bucket_view and large)
        self.as_views = self._lends_all  # Shared parameters end this.
        self.hook: CommHook | None = None
        self.everything = np.ones(len(layouts), bool)
        self.lendable = [index for index in large if layouts[index].device.type == "cpu"]
        self.futures: list[Any] = []  # DDP's own, such as a buffer hook's. They end with the synchronisation.
        self.buckets: list[Bucket] = []
        self._bucket_of = np.zeros(len(layouts), np.intp)
        self._tail: dict[Indices, Bucket] = {}
        sparse = set(map(id, sparse_weights(wrapper.module)))
        self._declared_sparse = np.array([key in sparse for key in gradients.table.index_of])

    @property
    def hook_keeps_state(self) -> bool:
        """Whether the comm hook must see every gradient once in each step, in buckets that never change."""
        return self.hook is not None and self.hook.may_keep_state

    def refresh(self) -> None:
        """Check the parameters, and hook those that a cast there and back has given new nodes."""
        self.gradients.table.require_same_parameters()
        if self.layouts.any_moved() and self.gradients.arrivals.attach():
            self.ready_order.forget_streams()
        # Only a defined gradient makes its node's stream wait for the others.
        if (streams := self.ready_order.streams) and streams != {stream_on(self.layouts.devices[0])}:
            self.arrivals.hook_nodes()

    @property
    def all_buckets(self) -> list[Bucket]:
        return [*self._tail.values(), *self.buckets]

    def follow_backward(self, on_arrivals: Callable[[list[int]], None] | None, may_sleep: bool) -> Readiness:
        is_plain = self.arrivals.is_lean and on_arrivals is None and not self.hook_keeps_state and may_sleep
        return Readiness(self.arrivals, self.ready_order, self.plan.buckets, self._bucket_of, on_arrivals, is_plain)

    def tail_buckets(self, members: Mask, senders: NDArray[np.intp]) -> list[tuple[Bucket, int | None]]:
        """Buckets for this step alone. They reuse the last step's, or their memory."""
        tail = self.plan.split_tail(members, senders)
        kept = {indices: self._tail.pop(indices) for indices, _ in tail if indices in self._tail}
        spares = iter(self._tail.values())
        self._tail = {i: kept.get(i) or Bucket(i, self.layouts, self._lends_all, next(spares, None)) for i, _ in tail}
        return [(self._tail[indices], sender) for indices, sender in tail]

    def drop_tail(self) -> None:
        self._tail = {}

    def homes(self) -> dict[int, tuple[Bucket, int]]:
        """For each large parameter that is steadily used: the bucket that has memory for it, and its place there."""
        buckets = (bucket for bucket in self.all_buckets if bucket.slots)
        places = ((b.members[place], b, place) for b in buckets for place in range(b.lendable_slots))
        return {index: (bucket, place) for index, bucket, place in places if self.plan.members[index]}

    def adapt_plan(self, used: Mask) -> None:
        if (members := self.plan.review(used)) is not None:
            self.plan.arrange(members, self._agree_on_order())
            self._build_buckets()

    def extend_plan(self, used: Mask, trainable: Mask) -> None:
        """Add buckets for a comm hook that may keep state. Its plan only ever grows."""
        if (used & ~self.plan.members).any():
            newcomers = (used | (trainable & ~self._declared_sparse)) & ~self.plan.members
            self.plan.extend(newcomers, self._agree_on_order())
            self._build_buckets()

    def _agree_on_order(self) -> NDArray[np.int64]:
        arrival = self.ready_order.arrival.copy()
        self.control.max(Message.BUCKET_ORDER, arrival)
        return self.ready_order.completed(arrival)

    def _build_buckets(self) -> None:
        kept, self._tail = {bucket.planned: bucket for bucket in self.buckets}, {}
        self.buckets = [
            kept.get(indices) or Bucket(indices, self.layouts, self._lends_all) for indices in self.plan.buckets
        ]
        self._bucket_of.fill(len(self.buckets))  # The tail's number.
        for number, bucket in enumerate(self.buckets):
            self._bucket_of[bucket.indices] = number
