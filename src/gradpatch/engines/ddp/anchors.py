"""Finds the autograd nodes in which a model's backward makes collectives of its own, as SyncBatchNorm's does.

Such a node is an anchor. Its hooks run just before and just after its collective, on every rank.
"""

import weakref
import zlib
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Protocol

import torch
from torch.autograd.function import BackwardCFunction

from gradpatch._torch.autograd import NO_TASK, current_task, will_execute
from gradpatch._torch.c10d import CollectiveWatch, collective_counters, live_groups
from gradpatch._torch.tracing import is_checkpoint
from gradpatch.grads.weak import weakly


class AnchorListener(Protocol):
    """The running synchronisation, as far as it has to do with anchors."""

    def before_anchor(self) -> None:
        """Send every bucket whose place comes before this node's collective."""

    def after_anchor(self, may_anchor: bool) -> bool:
        """Return whether the node made a collective."""


class Anchors:
    """One model's anchors. It learns which `autograd.Function`s communicate by watching each kind once."""

    def __init__(self, on_unannounced: Callable[[], None]) -> None:
        """`on_unannounced` is called at an anchor that backward reaches before any synchronisation has begun."""
        self.listener: AnchorListener | None = None
        self._on_unannounced = on_unannounced
        self._communicates: weakref.WeakKeyDictionary[type, bool] = weakref.WeakKeyDictionary()
        self._nodes: weakref.WeakSet[Any] = weakref.WeakSet()
        self._signatures: set[int] = set()
        self._searched = False
        self._since_forward, self._loss_communicates = CollectiveWatch([]), False

    def loss_communicates(self) -> bool:
        """Whether a collective has ever come between a forward and this call. Ask before any anchor or bucket."""
        self._loss_communicates = self._loss_communicates or self._since_forward.saw_one()
        return self._loss_communicates

    def find(self, roots: Iterable[Any], device: torch.device) -> None:
        """Hook the nodes below a forward's outputs that may communicate."""
        if current_task() == NO_TASK:
            self._since_forward = CollectiveWatch(collective_counters(live_groups(), device))
        seen, waiting, self._searched = {None, *roots}, list(roots), True
        while waiting:
            node = waiting.pop()
            if isinstance(node, BackwardCFunction):
                self._hook(node)
            for following, _ in node.next_functions:
                if following not in seen:
                    seen.add(following)
                    waiting.append(following)

    def signature(self) -> int | None:
        """A number for the anchors that the running backward will pass, or None if it may hold a surprise."""
        nodes, searched, self._searched = list(self._nodes), self._searched, False
        kinds = [type(node) for node, is_ahead in zip(nodes, will_execute(nodes)) if is_ahead]
        if not (searched and all(kind in self._communicates and not is_checkpoint(kind) for kind in kinds)):
            return None
        signature = zlib.crc32(" ".join(sorted(kind.__name__ for kind in kinds if self._communicates[kind])).encode())
        # A layer that has begun to communicate may do so elsewhere too, as in a checkpoint's second forward.
        is_new = signature not in self._signatures
        self._signatures.add(signature)
        return None if is_new else signature

    def _hook(self, node: Any) -> None:
        if (self._communicates.get(kind := type(node), True) or is_checkpoint(kind)) and node not in self._nodes:
            self._nodes.add(node)
            node.register_prehook(weakly(self._before))
            node.register_hook(partial(weakly(self._after, arguments=1), kind))

    def _before(self) -> None:
        if self.listener is None:
            self._on_unannounced()
        if self.listener is not None:
            self.listener.before_anchor()

    def _after(self, kind: type) -> None:
        if self.listener is not None:
            # What a checkpoint holds may differ between ranks, and cannot be seen beforehand.
            communicated = self.listener.after_anchor(may_anchor=not is_checkpoint(kind))
            self._communicates[kind] = communicated or self._communicates.get(kind, False)
