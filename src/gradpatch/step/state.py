"""Where a model stands in its step. Only this module writes that state; the others report events and ask questions.

It also holds the guesses at which forwards a rank has skipped, since they follow from nothing else.
"""

from collections.abc import Sequence
from enum import Enum, auto


class Phase(Enum):
    """Whether the next backward that reaches the model's parameters is synchronised."""

    IDLE = auto()  # It is not, unless it came through an output of a forward outside no_sync().
    ARMED = auto()  # It is.
    DEFERRED = auto()  # It is, but a synchronisation of other models has come and gone since the forward.


class Forward(Enum):
    """What has become of the model's last forward with gradients, whose collectives every rank must match."""

    NONE = auto()  # Its pass is over.
    FRESH = auto()  # No backward has run since.
    PASSED = auto()  # One has. It may still await its own, as a generator's forward does while the critic trains.


class Lifecycle(Enum):
    """Whether the engine still serves its model."""

    ACTIVE = auto()
    SUPERSEDED = auto()  # A newer wrapper serves the module, until this one runs a forward again.
    CLOSED = auto()


class Role(Enum):
    """The role that a model had in a synchronisation of its group."""

    NONE = auto()
    FLUSHED = auto()  # No rank's backward reached it, but its gradients from no_sync() were averaged.
    FULL = auto()


class StepState:
    """One model's state on one rank."""

    def __init__(self) -> None:
        self.phase, self.forward, self.lifecycle = Phase.IDLE, Forward.NONE, Lifecycle.ACTIVE
        self.in_forward = False
        self.has_forwarded = False  # It has run a forward with gradients, as a loop past the wrapper never does.
        self.accumulates_locally = False  # Its local gradients come from no_sync(), not from bypassing the wrapper.
        self.stepped = False  # An optimizer has stepped it since its last synchronisation.
        self.armed_after_step = False  # A forward has come since then, so a new iteration has begun.
        self.armed_everywhere = False  # In the group's last synchronisation, it was armed on all ranks.
        self.peers_joined = False  # In the last synchronisation, some rank had run out of data under join().
        self._output_task: int | None = None

    @property
    def armed(self) -> bool:
        """Whether it awaits a synchronised backward, as it does when ARMED and when DEFERRED."""
        return self.phase is not Phase.IDLE

    @property
    def closed(self) -> bool:
        return self.lifecycle is Lifecycle.CLOSED

    @property
    def forward_was_missed(self) -> bool:
        """Whether the last forward may belong to a pass that is over, because its output was left out of the loss."""
        return self.forward is Forward.PASSED and self.phase is not Phase.ARMED

    def forward_began(self, *, grad: bool, no_sync: bool) -> None:
        self.in_forward = True
        if grad:
            self.forward, self.has_forwarded = Forward.FRESH, True
        if no_sync and self.phase is Phase.DEFERRED:  # A new accumulation begins, and must stay local.
            self.phase = Phase.IDLE
        if self.lifecycle is Lifecycle.SUPERSEDED:
            self.lifecycle = Lifecycle.ACTIVE

    def forward_ended(self, *, grad: bool, no_sync: bool) -> None:
        self.in_forward = False
        self.accumulates_locally |= grad and no_sync

    def arm(self) -> None:
        """Expect a synchronised backward. A forward outside no_sync() does this, and frameworks do it by hand."""
        self.phase, self.forward, self.armed_after_step = Phase.ARMED, Forward.FRESH, self.stepped

    def disarm(self) -> None:
        """Expect a local backward after all, for an engine whose setting counts in backward and not in forward."""
        self.phase = Phase.IDLE

    def output_reached(self, task: int) -> None:
        self._output_task = task

    def parameter_reached(self, task: int, *, no_sync: bool, beside_local_pass: bool, unasked: bool = False) -> bool:
        """Note that a backward has reached a parameter, and return whether that starts a synchronisation.

        `beside_local_pass` says that a model which shares parameters with this one is under no_sync(). Its backward
        may reach them on some ranks only, so it must not start anything. `unasked` says that no forward is needed.
        """
        due = self.armed or (unasked and not no_sync and self.lifecycle is Lifecycle.ACTIVE)
        if (due and not beside_local_pass) or task == self._output_task:
            return True
        self.accumulates_locally |= no_sync or self.armed
        return False

    def backward_ran(self) -> None:
        """Note a backward through any patched model."""
        if self.forward is Forward.FRESH:
            self.forward = Forward.PASSED

    def sync_ended(self, role: Role, *, peers_joined: bool = False, armed_everywhere: bool = False) -> None:
        self.peers_joined, self.armed_everywhere = peers_joined, armed_everywhere
        self.backward_ran()
        if role is not Role.NONE:
            self.accumulates_locally = self.stepped = self.armed_after_step = False
        if role is Role.FULL or (role is Role.FLUSHED and not self.armed):
            self.phase, self.forward = Phase.IDLE, Forward.NONE
        elif self.armed:
            self.phase = Phase.DEFERRED

    def pass_ended(self) -> None:
        """Note that `gradpatch.backward` has returned, which ends the pass also under no_sync()."""
        self.forward = Forward.NONE

    def joined_late(self) -> None:
        """Note that the ranks have met at an optimizer's step, and none of them had run a backward."""
        self.phase, self.accumulates_locally, self.armed_after_step = Phase.IDLE, False, False

    def optimizer_stepped(self, *, own_parameters: bool) -> None:
        """Note a step. No backward follows a forward once parameters have moved that no other model shares."""
        self.stepped = True
        if own_parameters and self.forward_was_missed:
            self.forward = Forward.NONE

    def supersede(self) -> None:
        self.phase, self.lifecycle = Phase.IDLE, Lifecycle.SUPERSEDED

    def close(self) -> None:
        self.lifecycle = Lifecycle.CLOSED


def skipped_forward(states: Sequence[StepState], has_loss: bool) -> list[bool]:
    """For each model of one backward, whether this rank has skipped a forward that the other ranks ran."""
    # A model that was neither run nor stepped since its last backward shows that a further pass has begun for all.
    new_pass = not has_loss and any(state.forward is Forward.NONE and not state.stepped for state in states)
    return [
        not state.in_forward and (state.forward is Forward.NONE or (new_pass and state.forward_was_missed))
        for state in states
    ]


def backward_is_due(stepped: Sequence[StepState], group: Sequence[StepState]) -> bool:
    """For a rank at an optimizer's step: whether the other ranks may be in a backward through the `stepped` models.

    A model that is DEFERRED on some ranks only may simply have been left out of their loss.
    """
    new_forward = any(state.phase is Phase.ARMED for state in group)
    return any(state.armed and (new_forward or state.armed_everywhere) for state in stepped)


def in_peers_backward(states: Sequence[StepState]) -> tuple[list[bool], bool]:
    """For a rank with no loss: which models the other ranks' backward reaches, and whether their forwards are known.

    A rank that has run any forward is taken to have run the same ones as the others. With none, it has skipped all.
    """
    armed = [state.armed and state.forward is not Forward.NONE for state in states]
    fresh = [state.forward is Forward.FRESH for state in states]
    return next(filter(any, (armed, fresh)), [True] * len(states)), any(fresh) or not any(armed)
