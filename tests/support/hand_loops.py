"""Random loops that edit, alias, replace and reduce `.grad` by hand. Their reference is stock DDP."""

import contextlib
import warnings
import weakref
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from support.loops import KernelScale
from support.reference import WIDTH, Layers, size_of


@dataclass
class HandLoop:
    seed: int
    ranks: int
    large: bool
    ddp_flag: str | None
    set_to_none: bool
    adam: bool
    kernel: bool
    hook: object
    before: list  # What is done to `.grad` before the passes, in every step.
    passes: list  # How the gradients are made and averaged. The steps take these in turn.
    after: list
    update: object
    fault: object  # What the last rank alone does, at `fault_step`.
    fault_step: int
    compare_every: int

    def run(self, rank, group, patched):
        """Return the weights after each step, what the hook kept, and whatever gradpatch raised or warned."""
        run, history, said = Run(self, rank, group, patched), [], []
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                for step in range(self.fault_step + self.compare_every + 3):
                    run.train(step)
                    history.append(nn.utils.parameters_to_vector(run.parameters).detach().numpy())
            except gradpatch.GradPatchError as error:
                said.append(str(error))
        said += [str(warning.message) for warning in caught if warning.category is gradpatch.GradPatchWarning]
        return history, [memory.numpy() for memory in run.kept], said


class Run:
    def __init__(self, loop, rank, group, patched):
        torch.manual_seed(loop.seed)
        heads = {name: nn.Linear(WIDTH, 1700 if loop.large else 2) for name in "ab"}
        self.module = Layers("t", scale=nn.Parameter(torch.ones(WIDTH)), **heads).double()
        self.loop, self.rank, self.group, self.kept = loop, rank, group, []
        self.parameters, self.trunk = list(self.module.parameters()), list(self.module.t.parameters())
        flags = {loop.ddp_flag: True} if loop.ddp_flag else {}
        self.model = DistributedDataParallel(self.module, process_group=group, **flags)
        if patched:
            gradpatch.patch(self.model, compare_every=loop.compare_every)
        if loop.hook is not None:  # The garbage collector cannot see through such a hook, so it must make no cycle.
            self.module.a.weight.register_post_accumulate_grad_hook(partial(loop.hook, weakref.proxy(self)))
        self.data = torch.Generator().manual_seed(loop.seed + rank)
        self.optimizer = self.new_optimizer(self.parameters, 0.05)
        self.shard_optimizer = self.new_optimizer(self.parameters[rank :: loop.ranks], 0.05 / (1 + rank))

    def new_optimizer(self, parameters, lr):
        if self.loop.adam:
            return torch.optim.Adam(parameters, lr, eps=1e-3)
        return torch.optim.SGD(parameters, lr, momentum=0.5, weight_decay=0.1)

    def train(self, step):
        loop = self.loop
        self.module.zero_grad(set_to_none=loop.set_to_none)
        # With neither an optimizer nor a synchronised backward, there is no place where ranks are sure to meet.
        unseen = loop.update is updates_by_hand and step > loop.fault_step
        passes = [one for one in loop.passes if one in _SYNCHRONISED or not unseen] or [one_pass]
        for action in [*loop.before, passes[step % len(passes)], *loop.after]:
            action(self)
        faulty = loop.fault is not None and (step, self.rank) == (loop.fault_step, loop.ranks - 1)
        with loop.fault(self) if faulty else contextlib.nullcontext():
            loop.update(self)

    def loss(self, through):
        def route(m, x):
            x = KernelScale.apply(m.t(x), m.scale) if self.loop.kernel else m.t(x) * m.scale
            heads = "ab"[self.rank % 2] if self.loop.ddp_flag == "find_unused_parameters" else "ab"
            return sum(size_of(getattr(m, head)(x)) for head in heads)

        return through(route, self.noise(torch.empty(3, WIDTH)))

    def noise(self, like):
        return torch.randn(like.shape, generator=self.data, dtype=torch.float64)

    def gradients(self):
        return [parameter.grad for parameter in self.parameters if parameter.grad is not None]


# Hooks that run in backward


def moves_into_a_flat_buffer(run, parameter):
    flat = parameter.new_zeros(parameter.numel())
    parameter.grad = flat.view_as(parameter).copy_(parameter.grad)


def keeps_an_alias(run, parameter):
    if run.loop.ddp_flag != "gradient_as_bucket_view":  # Stock DDP then swaps the gradient for its bucket's view.
        run.kept[:] = [parameter.grad.detach()]


def halves(run, parameter):
    parameter.grad.data.mul_(0.5)


# Before the passes


def seeds_a_local_gradient(run):
    run.trunk[0].grad = run.noise(run.trunk[0])


def puts_all_into_one_buffer(run):
    flat = torch.zeros(sum(parameter.numel() for parameter in run.parameters), dtype=torch.float64)
    for parameter, part in zip(run.parameters, flat.split([parameter.numel() for parameter in run.parameters])):
        parameter.grad = part.view_as(parameter)


def fills_an_optimizers_state_on_one_rank(run):
    if run.rank == 0 and not run.gradients():
        for parameter in run.parameters:
            parameter.grad = torch.zeros_like(parameter)
        run.new_optimizer(run.parameters, 0.0).step()
        run.module.zero_grad()


def evaluates(run):
    with torch.no_grad():
        run.loss(run.model)


# The passes


def one_pass(run):
    run.loss(run.model).backward()


def two_passes(run):
    one_pass(run)
    one_pass(run)


def a_local_pass_first(run):
    with run.model.no_sync():
        one_pass(run)
    one_pass(run)


def by_hand_past_the_wrapper(run):
    run.loss(run.module).backward()
    averages(run)


def by_hand_under_no_sync(run):
    with run.model.no_sync():
        two_passes(run)
    averages(run)


def by_hand_from_autograd_grad(run):
    for parameter, gradient in zip(run.trunk, torch.autograd.grad(run.loss(run.module), run.trunk)):
        parameter.grad = gradient.contiguous()
    averages(run)


def never_averaged(run):
    run.loss(run.module).backward()


# After the passes


def averages(run):
    for parameter in run.parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        dist.all_reduce(parameter.grad.data.div_(run.loop.ranks), group=run.group)


def clips(run):
    nn.utils.clip_grad_norm_(run.parameters, 0.1)


def clamps_through_data(run):
    for gradient in run.gradients():
        gradient.data.clamp_(-0.05, 0.05)


def replaces(run):
    for parameter in run.parameters:
        parameter.grad = None if parameter.grad is None else 0.9 * parameter.grad


def drops_one(run):
    run.trunk[1].grad = None


def regularises(run):
    (0.01 * sum(parameter.abs().sum() for parameter in run.trunk)).backward()


def puts_aside_for_a_local_pass(run):
    if run.rank == 0:
        saved, kept = [parameter.grad for parameter in run.parameters], list(run.kept)
        run.module.zero_grad()
        run.loss(run.module).backward()
        run.kept[:] = kept
        for parameter, gradient in zip(run.parameters, saved):
            parameter.grad = gradient


# The update


def steps(run):
    run.optimizer.step()


def steps_a_shard(run):
    run.shard_optimizer.step()
    for place, parameter in enumerate(run.parameters):
        dist.broadcast(parameter.detach(), place % run.loop.ranks, run.group)


def updates_by_hand(run):
    for parameter in run.parameters:
        if parameter.grad is not None:
            parameter.data.sub_(0.05 * parameter.grad)


# Faults, around the update


@contextlib.contextmanager
def scales_a_gradient(run):
    run.trunk[0].grad.data.mul_(1.001)
    yield


@contextlib.contextmanager
def adds_a_local_pass(run):
    size_of(run.module.t(run.noise(torch.empty(3, WIDTH)))).backward()
    yield


@contextlib.contextmanager
def takes_another_rate(run):
    run.optimizer.param_groups[0]["lr"] = torch.tensor(0.04) if run.loop.seed % 2 else 0.04
    yield


@contextlib.contextmanager
def swaps_two_weights(run):
    yield
    run.trunk[1].data[:2] = run.trunk[1].data[:2].flip(0)


@contextlib.contextmanager
def flips_the_last_bit(run):
    yield
    run.module.b.weight.data.view(torch.int64)[-1, -1] ^= 1


_SYNCHRONISED = [one_pass, two_passes, a_local_pass_first]
_BY_HAND = [by_hand_past_the_wrapper, by_hand_under_no_sync, by_hand_from_autograd_grad]
_BEFORE = [seeds_a_local_gradient, puts_all_into_one_buffer, fills_an_optimizers_state_on_one_rank, evaluates]
_AFTER = [averages, clips, clamps_through_data, replaces, drops_one, regularises, puts_aside_for_a_local_pass]
_FAULTS = [scales_a_gradient, adds_a_local_pass, takes_another_rate, swaps_two_weights, flips_the_last_bit]

hand_loops = st.builds(
    HandLoop,
    seed=st.integers(0, 2**31),
    ranks=st.sampled_from([2, 2, 3]),
    large=st.booleans(),
    ddp_flag=st.sampled_from([None, None, "find_unused_parameters", "gradient_as_bucket_view"]),
    set_to_none=st.booleans(),
    adam=st.booleans(),
    kernel=st.booleans(),
    hook=st.sampled_from([None, None, moves_into_a_flat_buffer, keeps_an_alias, halves]),
    before=st.lists(st.sampled_from(_BEFORE), max_size=2),
    passes=st.lists(st.sampled_from([*3 * _SYNCHRONISED, *2 * _BY_HAND, never_averaged]), min_size=1, max_size=3),
    after=st.lists(st.sampled_from(_AFTER), max_size=3),
    update=st.sampled_from([steps, steps, steps_a_shard, updates_by_hand]),
    fault=st.one_of(st.none(), st.sampled_from(_FAULTS)),
    fault_step=st.integers(0, 3),
    compare_every=st.integers(1, 3),
)
