"""Finds the DDP wrappers around a module. A module does not know them, so this searches the process's objects."""

import gc
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.autograd.graph import get_gradient_edge
from torch.nn.parallel import DistributedDataParallel

from gradpatch.grads.arrivals import can_learn, unfrozen
from gradpatch.instances import reachable_objects


def wrappers_around(module: nn.Module) -> list[DistributedDataParallel]:
    if _among(gc.get_objects(), module):
        gc.collect()  # A discarded wrapper must not count on one rank and be gone on another.
    elif not (gc.get_freeze_count() and _may_be_wrapped(module)):
        return []
    return _among(reachable_objects() if gc.get_freeze_count() else gc.get_objects(), module)


def _among(objects: Iterable[Any], module: nn.Module) -> list[DistributedDataParallel]:
    wrappers = (thing for thing in objects if issubclass(type(thing), DistributedDataParallel))
    return [wrapper for wrapper in wrappers if any(part is module for part in wrapper.modules())]


def _may_be_wrapped(module: nn.Module) -> bool:
    """Whether something holds a parameter's node, as DDP's reducer does. If not, the slow search can be spared."""
    dense = [parameter for parameter in module.parameters() if can_learn(parameter) and not parameter.is_sparse]
    with torch.inference_mode(False), torch.enable_grad(), unfrozen(dense):
        return any(map(_node_is_held, dense))


def _node_is_held(parameter: Any) -> bool:
    get_edge: Any = get_gradient_edge
    get_edge(parameter).node.metadata[__name__] = True  # A node that nothing holds dies with this mark.
    return bool(get_edge(parameter).node.metadata.pop(__name__, False))
