"""Sends a group's planned buckets while backward still runs, in an order that every rank follows."""

from collections import deque
from collections.abc import Callable, Collection

import numpy as np

from gradpatch._torch.c10d import CollectiveWatch, backend_of, collective_counters, live_groups
from gradpatch.comm.messages import Message
from gradpatch.engines.ddp.places import Places
from gradpatch.engines.ddp.ready_order import Readiness
from gradpatch.engines.ddp.reducer import Reducer
from gradpatch.engines.ddp.reducer_pass import ReducerPass
from gradpatch.step.engine import Engine
from gradpatch.step.groups import GroupState, Overlap


class EarlyBuckets:
    """The buckets that go before the used map. Each rank decides when to send them; only their order is shared."""

    def __init__(self, group: GroupState, passes: dict[Engine, ReducerPass], hold: bool) -> None:
        self.sent = 0
        self.saw_collective = False  # One of the model's own, and not in an anchor.
        self.sent_before_collective: int | None = None  # Only for one on a group that carries buckets.
        self._group, self._passes, self._hold = group, passes, hold
        self._sent_all = False
        self._readiness: dict[Engine, Readiness] = {}
        self._queue: deque[Engine] | None = None
        self._choice_is_in: Callable[[bool], bool] | None = None
        self._ours, self._others = CollectiveWatch([]), CollectiveWatch([])
        self._places: Places | None = None
        self._waits_for_anchor = False  # Before that, another rank may need this one in a collective of the loss.

    @property
    def started(self) -> bool:
        return self._queue is not None or self._choice_is_in is not None

    @property
    def has_sent(self) -> bool:
        return self.sent > 0 or (self.started and self._is_placed)

    @property
    def passed_anchor(self) -> bool:
        return self._places is not None and self._places.passed > 0

    @property
    def _is_placed(self) -> bool:
        return self._group.sole_overlap is Overlap.PLACED

    def start_in_backward(self, wanted: Collection[Engine]) -> None:
        reducers = [reducer_pass.reducer for reducer_pass in self._passes.values()]
        devices = {device for reducer in reducers for device in reducer.layouts.devices}
        device, groups = reducers[0].layouts.devices[0], {reducer.process_group for reducer in reducers}
        counters = collective_counters(groups, device)
        others = [g for g in live_groups() if g not in groups and backend_of(g, device) == self._group.backend]
        self._ours, self._others = CollectiveWatch(counters), CollectiveWatch(collective_counters(others, device))
        self._hold |= len(counters) < len(groups) or len(devices) > 1  # Several devices mean several threads.
        if self._group.sole_overlap in (Overlap.ON_TRIAL, Overlap.PLACED):
            self._follow_anchors(reducers[0])
        for engine, reducer_pass in self._passes.items():
            readiness = self._readiness[engine] = reducer_pass.follow_backward(may_sleep=self._places is None)
            readiness.on_ready = None if self._hold else self._send_ready
        ahead = [engine for engine, one in self._readiness.items() if engine.state.armed and one.reaches_model]
        self._choose_models({*wanted, *ahead})

    def stop_following(self) -> None:
        for readiness in self._readiness.values():
            readiness.stop()
        for reducer_pass in self._passes.values():
            reducer_pass.reducer.anchors.listener = None

    def send_the_rest(self, wanted: Collection[Engine]) -> None:
        if self._sent_all:  # The used map is being exchanged again.
            return
        self._sent_all = True
        self._settle_places()
        self._look_for_collectives()
        for readiness in self._readiness.values():
            readiness.update_ready_order()
            if self._places is not None:
                self._places.learn(readiness.arrivals)
        if not self.started:
            for reducer in (reducer_pass.reducer for reducer_pass in self._passes.values() if self._is_placed):
                (places := Places(reducer.earliest_places)).propose(self._group.control, None, reducer.buckets)
                places.settle()
            self._choose_models(wanted)
        for engine in self._agreed_queue(block=True) or ():
            while self._passes[engine].has_unsent_buckets:
                self._passes[engine].send_next_bucket()
                self.sent += 1

    def before_anchor(self) -> None:
        self._settle_places()
        self._look_for_collectives()
        if self.saw_collective:
            return
        ((engine, reducer_pass),) = self._passes.items()
        while reducer_pass.has_unsent_buckets and self._is_in_place(reducer_pass):
            with self._readiness[engine].on_any_stream():
                self._send_next(reducer_pass)

    def after_anchor(self, may_anchor: bool) -> bool:
        communicated = self._ours.saw_one() or self._others.saw_one()
        if may_anchor and self._places is not None:
            (readiness,) = self._readiness.values()
            self._places.anchor_passed(communicated, readiness.count)
            self._forget_collectives()
        return communicated

    def _follow_anchors(self, reducer: Reducer) -> None:
        self._places, reducer.anchors.listener = Places(reducer.earliest_places), self
        self._waits_for_anchor = reducer.anchors.loss_communicates()
        if self._is_placed:
            is_sure = not self._hold and not (reducer.hook is not None and reducer.hook.starts_collectives_late)
            signature = reducer.anchors.signature() if is_sure else None
            self._waits_for_anchor |= signature is None
            self._places.propose(self._group.control, signature, reducer.buckets)

    def _settle_places(self, before_any_anchor: bool = False) -> None:
        if self._places is not None and self._places.is_open:
            (reducer_pass,) = self._passes.values()
            self._waits_for_anchor |= reducer_pass.reducer.anchors.loss_communicates()
            if before_any_anchor and self._waits_for_anchor:
                return
            self._places.settle()
            self._forget_collectives()  # No bucket has left yet, so those before the first anchor did no harm.

    def _is_in_place(self, reducer_pass: ReducerPass) -> bool:
        return self._places is None or self._places.has_come(reducer_pass.sent_early)

    def _choose_models(self, reached: Collection[Engine]) -> None:
        slots, control = self._group.slots, self._group.control
        any_overlaps = self._is_placed or any(slot.overlap is Overlap.ON for slot in slots)
        if len(slots) > 1 and control.is_separate and any_overlaps:
            # Ranks may reach different models, and must settle on one list before any bucket leaves.
            self._choice = np.array([(slot.engine in reached, slot.engine is None) for slot in slots], np.int64)
            self._choice_is_in = control.start_sum(Message.MODEL_CHOICE, self._choice.reshape(-1))
        else:
            self._queue = deque(self._passes if len(slots) == 1 and any_overlaps else ())

    def _agreed_queue(self, block: bool) -> "deque[Engine] | None":
        if self._queue is None and self._choice_is_in is not None and self._choice_is_in(block):
            slots = [(slot, gone) for slot, (reached, gone) in zip(self._group.slots, self._choice) if reached]
            allowed = all(slot.overlap is Overlap.ON and not gone for slot, gone in slots)
            # Backward tends to reach the model that was built last first.
            self._queue = deque(e for slot, _ in reversed(slots) if allowed and (e := slot.reference()) is not None)
        return self._queue

    def _send_ready(self) -> None:
        queue = self._agreed_queue(block=False)
        if not queue or not self._may_pack_on_this_stream():
            return
        while queue:
            reducer_pass = self._passes[queue[0]]
            if not reducer_pass.has_unsent_buckets:
                queue.popleft()
                continue
            self._look_for_collectives()
            keeps_state = reducer_pass.reducer.hook_keeps_state
            ready = self._readiness[queue[0]].is_ready(reducer_pass.sent_early, may_guess=not keeps_state)
            # Until a model's first gradient, its `.grad` may still be rescaled for a batch weight.
            ready &= self._readiness[queue[0]].count > 0 or not reducer_pass.reducer.as_views
            if ready:
                self._settle_places(before_any_anchor=True)
            if not ready or self.saw_collective or not self._is_in_place(reducer_pass):
                return
            self._send_next(reducer_pass)

    def _send_next(self, reducer_pass: ReducerPass) -> None:
        reducer_pass.send_next_bucket()
        self.sent += 1
        if (hook := reducer_pass.reducer.hook) is None:
            self._ours.reset()
        elif hook.starts_collectives_at_once or self._places is not None:
            self._forget_collectives()  # It may have a group of its own.
        else:  # What its threads start would look like the model's.
            self._ours = self._others = CollectiveWatch([])

    def _forget_collectives(self) -> None:
        self._ours.reset()
        self._others.reset()

    def _may_pack_on_this_stream(self) -> bool:
        """Whether the running hook's stream has waited for all that was written into the gradients so far."""
        models = self._readiness.values()
        return any(one.stream_is_ordered for one in models) and len(set().union(*(one.streams for one in models))) <= 1

    def _look_for_collectives(self) -> None:
        """Note a collective that we did not start. It is the model's own, and no further bucket may leave early."""
        if self._places is not None and self._places.is_open:
            return
        if self.sent_before_collective is None and self._ours.saw_one():
            self.sent_before_collective = self.sent
        self.saw_collective = self.sent_before_collective is not None or self._others.saw_one() or self.saw_collective
