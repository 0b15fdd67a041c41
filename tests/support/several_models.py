"""Pairs of models, and loops that reach them in awkward ways."""

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from support.reference import SMALL_BUCKETS, Layers, size_of


def pair():
    return nn.ModuleList([Layers("t a b c"), Layers("t a b c")])


def wrap_each(modules, options, groups=(None, None)):
    wrappers = [DistributedDataParallel(m, process_group=g, **SMALL_BUCKETS) for m, g in zip(modules, groups)]
    return gradpatch.patch(nn.ModuleList(wrappers), **options)


def reached_in_any_order(turn):
    x = turn.batch()
    for model in turn.random.sample(list(turn.model), 2):
        x = model(Layers.through, "t" + turn.random.choice("ab"), x)
    turn.backward(size_of(x))


def first_cut_off_on_some_ranks(turn):
    code = turn.model[0](Layers.through, "ta", turn.batch())
    turn.backward(size_of(turn.model[1](Layers.through, "tb", code.detach() if turn.chance(0.5) else code)))


def each_rank_runs_another(turn):
    turn.backward(size_of(turn.random.choice(list(turn.model))(Layers.through, "ta", turn.batch())))


def adversarial(turn):
    generator, critic = turn.model
    fake = generator(Layers.through, "t" + turn.random.choice("ab"), turn.batch())
    turn.backward(size_of(critic(Layers.through, "ta", fake.detach())))
    critic.requires_grad_(False)
    turn.backward(size_of(critic(Layers.through, "ta", fake)))
    critic.requires_grad_(True)


def last_pass_misses_what_no_sync_accumulated(turn):
    with turn.no_sync():
        first_cut_off_on_some_ranks(turn)
    code = turn.model[0](Layers.through, "ta", turn.batch())
    turn.backward(size_of(turn.model[1](Layers.through, "tb", code.detach())))


def one_rank_drops_both(turn):
    if turn.chance(0.4):
        turn.backward(None, explicit=True)
    else:
        reached_in_any_order(turn)


def sharing_pair():
    torch.manual_seed(0)
    modules = pair()
    modules[1].t = modules[0].t
    return modules


def with_buffers(modules):
    for module in modules:
        module.register_buffer("statistics", torch.zeros(2))
    return modules
