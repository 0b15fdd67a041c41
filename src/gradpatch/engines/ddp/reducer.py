"""What lasts from one synchronisation of a DDP model to the next: its plan, its buckets and its comm hook."""

from typing import Any

import numpy as np
import torch.distributed as dist
from numpy.typing import NDArray
from torch.nn.parallel import DistributedDataParallel

from gradpatch.comm.control import ControlGroup
from gradpatch.comm.messages import Message
from gradpatch.engines.ddp.anchors import Anchors
from gradpatch.engines.ddp.bucket import Bucket
from gradpatch.engines.ddp.comm_hook import CommHook
from gradpatch.engines.ddp.layouts import Layouts
from gradpatch.engines.ddp.plan import Indices, Plan
from gradpatch.engines.ddp.ready_order import Readiness, ReadyOrder
from gradpatch.grads.local import LocalGradients, Mask
from gradpatch.safety import sparse_weights


class Reducer:
    """Does the work of DDP's reducer, with buckets of its own. Each synchronisation uses it through a `ReducerPass`."""

    def __init__(
        self, wrapper: DistributedDataParallel, gradients: LocalGradients, control: ControlGroup, anchors: Anchors
    ) -> None:
        self.gradients, self.control = gradients, control
        self.process_group: dist.ProcessGroup = wrapper.process_group
        self.layouts = layouts = Layouts(gradients.table)
        self.ready_order = ReadyOrder([layout.device for layout in layouts])
        self.anchors, self.earliest_places = anchors, np.zeros(len(layouts), np.int64)
        self.plan = Plan(layouts.kinds, [one.numel * one.dtype.itemsize for one in layouts], wrapper.bucket_bytes_cap)
        self.hook: CommHook | None = None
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

    def follow_backward(self) -> Readiness:
        return Readiness(self.gradients.arrivals, self.ready_order, self.plan.buckets, self._bucket_of)

    def tail_buckets(self, members: Mask, senders: NDArray[np.intp]) -> list[tuple[Bucket, int | None]]:
        """Buckets for this step alone. They reuse the last step's, or their memory."""
        tail = self.plan.split_tail(members, senders) if members.any() else []
        kept = {indices: self._tail.pop(indices) for indices, _ in tail if indices in self._tail}
        spares = iter(self._tail.values())
        self._tail = {i: kept.get(i) or Bucket(i, self.layouts, next(spares, None)) for i, _ in tail}
        return [(self._tail[indices], sender) for indices, sender in tail]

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
        self.buckets = [kept.get(indices) or Bucket(indices, self.layouts) for indices in self.plan.buckets]
        self._bucket_of.fill(len(self.buckets))  # The tail's number.
        for number, bucket in enumerate(self.buckets):
            self._bucket_of[bucket.indices] = number
