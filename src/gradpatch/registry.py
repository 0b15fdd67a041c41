"""Which modules are patched. The patch belongs to the module, so a DDP wrapper made later gets it too."""

import gc
import weakref
from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from gradpatch import _torch, autocast, refusals
from gradpatch.coverage.monitor import Monitor
from gradpatch.options import Options
from gradpatch.sync import guards
from gradpatch.sync.replica import Replica, replica_of, replicas
from gradpatch.sync.solo import Solo


class Patch:
    """It must not hold the module, which is its key."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self.solo: Solo | None = None
        self.replica: Callable[[], Replica | None] = lambda: None  # The newest wrapper's.
        self._last_monitor: Monitor | None = None

    @property
    def monitor(self) -> Monitor:
        if self.solo is not None:
            self.solo.refresh()
            return self.solo.monitor
        assert self._last_monitor is not None
        return self._last_monitor

    def adopt(self, replica: Replica) -> None:
        self.stop_solo()
        self.replica, self._last_monitor = weakref.ref(replica), replica.monitor

    def stop_solo(self) -> None:
        if self.solo is not None:
            self.solo.close()
            self.solo = None


_patches: "weakref.WeakKeyDictionary[nn.Module, Patch]" = weakref.WeakKeyDictionary()
_handles: list[RemovableHandle] = []
_every_wrapper: list[tuple[Options, Callable[[DistributedDataParallel], None] | None]] = []


def wrappers_in(model: nn.Module) -> list[DistributedDataParallel]:
    return _outermost(model, lambda part: isinstance(part, DistributedDataParallel))


def patches_in(model: nn.Module) -> list[Patch]:
    """The patches of `model`, or of whatever it wraps."""
    return list(dict.fromkeys(_patches[part] for part in _outermost(model, _patches.__contains__)))


def apply(model: nn.Module, changes: dict[str, Any]) -> None:
    _torch.require_known_torch()
    wrappers = wrappers_in(model) or _wrappers_around(_torch.uncompiled(model))
    for wrapper in wrappers:
        _patch_wrapper(wrapper, _options_within(wrapper.module).updated(**changes))
    if not wrappers:
        _patch_module(_torch.uncompiled(model), _options_within(model).updated(**changes))


def remove(model: nn.Module) -> None:
    patches = patches_in(model)
    for replica in replicas():
        wrapper = replica.wrapper()
        if wrapper is not None and _patches.get(_torch.uncompiled(wrapper.module)) in patches:
            replica.restore_stock_ddp()
    for module, patch in list(_patches.items()):
        if patch in patches:
            patch.stop_solo()
            autocast.release(module)
            del _patches[module]
    _keep_hooks()


def patch_every_wrapper(
    options: Options, on_patched: Callable[[DistributedDataParallel], None] | None = None
) -> Callable[[], None]:
    """Patch each DDP model that is built from now on, as its constructor ends. Returns a function that stops this."""
    entry = (options, on_patched)
    _every_wrapper.append(entry)
    _keep_hooks()

    def stop() -> None:
        _every_wrapper.remove(entry)
        _keep_hooks()

    return stop


def _outermost(model: nn.Module, matches: Callable[[nn.Module], bool]) -> list[Any]:
    """Stopping at a match spares a walk through the whole model in every step."""
    found, seen, stack = [], set(), [model]
    while stack:
        if (part := stack.pop()) not in seen:
            seen.add(part)
            if matches(part):
                found.append(part)
            else:
                stack.extend(reversed(list(part.children())))
    return found


def _options_within(module: nn.Module) -> Options:
    """Options that were chosen earlier hold until a call names others."""
    if patches := patches_in(module):
        return patches[0].options
    return _every_wrapper[-1][0] if _every_wrapper else Options()


def _patch_module(module: nn.Module, options: Options) -> None:
    patch = _register(module, options)
    if patch.solo is None:
        patch.solo = Solo(module, options)
    patch.monitor.options = options


def _patch_wrapper(wrapper: DistributedDataParallel, options: Options) -> None:
    replica = replica_of(wrapper)
    if replica is None or not replica.model.inventory.is_current():
        replica = Replica(wrapper, options)
    elif options != replica.model.options:
        replica.change_options(options)
    replica.serve(wrapper)
    _register(_torch.uncompiled(wrapper.module), options).adopt(replica)


def _register(module: nn.Module, options: Options) -> Patch:
    patch = _patches.get(module) or Patch(options)
    patch.options = options
    for part in module.modules():  # The patch of a whole takes over those of its parts.
        if (earlier := _patches.get(part)) is not None and earlier is not patch and earlier.solo is not None:
            earlier.stop_solo()
            _patches[part] = patch
    _patches[module] = patch
    autocast.protect(module)
    _keep_hooks()
    return patch


def _wrappers_around(module: nn.Module) -> list[DistributedDataParallel]:
    """A module does not know its wrapper, so `patch(ddp.module)` has to search for it."""
    if not (dist.is_available() and dist.is_initialized()):
        return []
    if module in _patches:  # Any wrapper made since then has been patched on the spot.
        replica = _patches[module].replica()
        return [wrapper] if replica is not None and (wrapper := replica.wrapper()) is not None else []
    if not _search_for_wrappers(module):
        return []
    gc.collect()  # A discarded wrapper must not count on one rank and be gone on another.
    return _search_for_wrappers(module)


def _search_for_wrappers(module: nn.Module) -> list[DistributedDataParallel]:
    wrappers = (thing for thing in gc.get_objects() if issubclass(type(thing), DistributedDataParallel))
    return [wrapper for wrapper in wrappers if any(part is module for part in wrapper.modules())]


def _keep_hooks() -> None:
    needed = bool(_patches or _every_wrapper)
    if needed and not _handles:
        _handles.append(register_module_module_registration_hook(_module_registered))
    while _handles and not needed:
        _handles.pop().remove()
    guards.keep_watch()


def _module_registered(owner: nn.Module, name: str, module: nn.Module | None) -> None:
    """Every wrapper stores its module in its constructor, which is how we come to see it."""
    if module is None:
        return
    if not isinstance(owner, DistributedDataParallel):
        if (refusal := refusals.foreign_wrapper(type(owner))) is not None and patches_in(module):
            raise refusal
        return
    if name != "module" or _torch.has_reducer(owner) or not (_every_wrapper or patches_in(module)):
        return
    _torch.require_known_torch(owner, constructed=False)
    refusals.require_supported_modes(owner)

    def patch_it() -> None:
        refusals.require_supported_model(module)
        _patch_wrapper(owner, _options_within(module))
        for _, on_patched in _every_wrapper:
            if on_patched is not None:
                on_patched(owner)

    _torch.when_constructed(owner, patch_it)
