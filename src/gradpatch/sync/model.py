"""What lasts from one synchronisation of a model to the next."""

from collections.abc import Iterable

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import nn

from gradpatch.options import Options
from gradpatch.safety import sparse_weights
from gradpatch.sync.bucket import Bucket
from gradpatch.sync.channel import Channel
from gradpatch.sync.comm_hook import CommHook
from gradpatch.sync.inventory import Inventory
from gradpatch.sync.plan import Group, Mask, Plan
from gradpatch.sync.progress import Habits, Progress, complete_order
from gradpatch.sync.stamps import Stamps
from gradpatch.sync.watch import Watcher


class SyncedModel:
    """The parameters of one wrapper, with their hooks, plan and buckets."""

    def __init__(self, module: nn.Module, inventory: Inventory, cap: int, options: Options) -> None:
        self.inventory, self.options = inventory, options
        self.parameters = inventory.parameters
        self.watcher = Watcher(self.parameters)
        self.habits = Habits([layout.device for layout in inventory.layouts])
        self.plan = Plan(inventory.kinds, [lay.numel * lay.dtype.itemsize for lay in inventory.layouts], cap)
        self.stamps = Stamps()
        self.restrided = False  # A memory format was changed after patching, so slots cannot serve as `.grad`.
        self.hook: CommHook | None = None
        self.averages_contributors_by_hook = False
        self.buckets: list[Bucket] = []
        self._bucket_of = np.zeros(len(self.parameters), np.intp)
        self._tail: dict[Group, Bucket] = {}
        sparse = set(map(id, sparse_weights(module)))
        self._declared_sparse = np.array([id(parameter) in sparse for parameter in self.parameters])

    @property
    def over_contributors(self) -> bool:
        return self.options.average == "contributors" or self.averages_contributors_by_hook

    def refresh(self) -> None:
        """Call between forward and backward."""
        self.inventory.require_same_parameters()
        if self.watcher.any_moved():
            self.inventory.require_same_forms()
            self.restrided = not self.inventory.has_same_layouts()
            if self.watcher.rehook_all():
                self.habits.forget_streams()

    def stamp_gradients(self, indices: Iterable[int]) -> None:
        """Call once all writing is done, since views of one buffer share a version."""
        parameters = self.parameters
        held = {index: gradient for index in indices if (gradient := parameters[index].grad) is not None}
        self.stamps.stamp(held, list(held.values()))

    def unseen_gradients(self, indices: Iterable[int], written_in_place: bool) -> list[int]:
        """Of these parameters, to which no hook saw a gradient delivered, those that have a new one all the same."""
        gradients = ((index, self.parameters[index].grad) for index in indices)
        passed, holds_news = self.watcher.tally.passed, self.stamps.holds_news
        return [i for i, g in gradients if g is not None and holds_news(i, g, written_in_place or i in passed)]

    def start_progress(self) -> Progress:
        return Progress(self.watcher, self.habits, self.plan.groups, self._bucket_of)

    def tail_buckets(self, members: Mask, senders: NDArray[np.intp]) -> list[tuple[Bucket, int | None]]:
        """Buckets for this step alone. The last step's are kept, for a model that is never overlapped."""
        tail = self.plan.split_tail(members, senders) if members.any() else []
        self._tail = {group: self._tail.get(group) or Bucket(group, self.inventory.layouts) for group, _ in tail}
        return [(self._tail[group], sender) for group, sender in tail]

    def adapt_plan(self, used: Mask, channel: Channel) -> None:
        if (members := self.plan.review(used)) is not None:
            self.plan.arrange(members, self._agree_on_order(channel))
            self._build_buckets()

    def extend_plan(self, used: Mask, trainable: Mask, channel: Channel) -> None:
        """A comm hook must see every gradient, and may keep state for each bucket: its plan only ever grows."""
        if (used & ~self.plan.members).any():
            newcomers = (used | (trainable & ~self._declared_sparse)) & ~self.plan.members
            self.plan.extend(newcomers, self._agree_on_order(channel))
            self._build_buckets()

    def swap_gradients(self, gradients: list[torch.Tensor | None]) -> list[torch.Tensor | None]:
        previous = [parameter.grad for parameter in self.parameters]
        for parameter, gradient in zip(self.parameters, gradients):
            parameter.grad = gradient
        return previous

    def _agree_on_order(self, channel: Channel) -> NDArray[np.int64]:
        arrival = self.habits.arrival.copy()
        channel.reduce(arrival, "the other ranks to agree on the order of the buckets", dist.ReduceOp.MAX)
        return complete_order(arrival)

    def _build_buckets(self) -> None:
        kept, self._tail = {bucket.group: bucket for bucket in self.buckets}, {}
        self.buckets = [kept.get(group) or Bucket(group, self.inventory.layouts) for group in self.plan.groups]
        self._bucket_of.fill(len(self.buckets))  # The tail's number.
        for number, bucket in enumerate(self.buckets):
            self._bucket_of[bucket.indices] = number
