"""Turn each call into torch into edges of the flow, naming what cuts an edge."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradpatch.coverage import causes
from gradpatch.coverage.causes import Finding, Site
from gradpatch.coverage.tracing import operations
from gradpatch.coverage.tracing.flow import Edge, Fate, Flow
from gradpatch.coverage.tracing.frames import Place, StackReader, only_inspects
from gradpatch.coverage.tracing.lineage import Lineage, storage_of

WHOLE_MODULE = "whole module"


class _Input(NamedTuple):
    """An argument's tensor, value and `requires_grad`. They are taken before the call, which may change the tensor."""

    tensor: Tensor
    value: int
    required_grad: bool


class Call(NamedTuple):
    """One call into torch, as noted before it runs."""

    name: str
    place: Place
    inputs: list[_Input]
    written: list[Tensor]


class Recorder:
    """Adds each call into torch to the flow, with what cuts its edges."""

    def __init__(self, flow: Flow, lineage: Lineage, stack: StackReader) -> None:
        self._flow, self._lineage, self._stack = flow, lineage, stack

    def begin(self, name: str, place: Place, args: Any, kwargs: Mapping[str, Any]) -> Call:
        inputs = self._inputs(operations.values_read(name, args, kwargs), place.site)
        return Call(name, place, inputs, operations.values_written(name, args, kwargs))

    def end(self, call: Call, result: Any) -> None:
        if not (call.inputs or call.place.numbers):
            return
        if call.place.collective:  # Torch's collectives carry values and no gradients.
            fate = max((unseen_fate(source.tensor) for source in call.inputs), default=Fate.DROPPED)
            self._escape(call, call.inputs, f"torch.distributed.{call.place.collective}()", fate)
        elif call.name in operations.ESCAPES:
            if not only_inspects(call.name):
                number = self._escape(call, call.inputs, operations.ESCAPES[call.name], Fate.DROPPED)
                if number is not None and not self._stack.follow_number(number):
                    self._flow.lose_sight_of(number)
        elif call.written:
            for target in call.written:
                self._write(call, target)
        else:
            self._produce(call, operations.tensors_in(result))

    def hand_over(self, tensors: Sequence[Tensor], fate: Fate, site: Site | None = None) -> int:
        """Note that these tensors went to backward, or to code that is not traced."""
        edges = [
            (source.value, None if source.required_grad else self._already_cut(source))
            for source in self._inputs(tensors, site)
        ]
        return self._flow.add(edges, site, fate)

    def _inputs(self, tensors: Sequence[Tensor], site: Site | None) -> list[_Input]:
        values = ((tensor, self._lineage.value_of(tensor, site)) for tensor in tensors)
        return [_Input(tensor, value, tensor.requires_grad) for tensor, value in values if value is not None]

    def _produce(self, call: Call, outputs: Sequence[Tensor]) -> None:
        # What `.to()` or `.contiguous()` returns unchanged keeps its history, in any grad mode.
        unchanged = {id(source.tensor) for source in call.inputs}
        differentiable = any(output.requires_grad for output in outputs)
        values: dict[tuple[bool, torch.dtype], int] = {}
        for output in outputs:
            if id(output) in unchanged or self._lineage.is_parameter(output):
                continue
            kind = (output.requires_grad, output.dtype)
            if kind not in values:
                # broadcast_tensors and the like return constants beside differentiable results, without a cut.
                is_constant = differentiable and output.is_floating_point() and not output.requires_grad
                inputs = [source for source in call.inputs if not (is_constant and source.required_grad)]
                values[kind] = self._flow.add(self._edges(call, inputs, output), call.place.site, operation=call.name)
            self._lineage.bind(output, values[kind])

    def _write(self, call: Call, target: Tensor) -> None:
        others = [source for source in call.inputs if source.tensor is not target]
        if self._lineage.is_parameter(target) or self._lineage.shares_parameter_memory(target):
            self._escape(call, others, "written into a parameter", Fate.OUT_OF_SIGHT)
            return
        # Under no_grad, a tensor that is changed in place keeps the history that it had.
        keeps_history = target.requires_grad and call.name not in operations.ALWAYS_DETACH
        edges = self._edges(call, others if keeps_history else call.inputs, target)
        edges += [(source.value, None) for source in call.inputs if keeps_history and source.tensor is target]
        self._lineage.bind(target, self._flow.add(edges, call.place.site, operation=call.name), written=True)

    def _escape(self, call: Call, inputs: Sequence[_Input], how: str, fate: Fate) -> int | None:
        if not inputs or call.place.in_custom_function:
            return None
        cut = self._no_grad(call.place) or Finding(causes.DETACHED, how, call.place.site)
        return self._flow.add([(source.value, self._frozen(source) or cut) for source in inputs], call.place.site, fate)

    def _edges(self, call: Call, inputs: Sequence[_Input], output: Tensor) -> list[Edge]:
        no_grad = self._no_grad(call.place)
        cut = self._cut_inside_function if call.place.calls else self._cut
        edges = [(source.value, self._frozen(source) or no_grad or cut(call, source, output)) for source in inputs]
        return [*edges, *((number, None) for number in call.place.numbers)]

    def _cut(self, call: Call, source: _Input, output: Tensor) -> Finding | None:
        if not source.required_grad:
            return self._already_cut(source)
        if call.name in operations.ALWAYS_DETACH:
            return Finding(causes.DETACHED, operations.ALWAYS_DETACH[call.name], call.place.site)
        if call.name == operations.SET_DATA:
            return Finding(causes.DETACHED, "assigned to .data", call.place.site)
        if self._took_cached_cast(call, source, output):
            return Finding(causes.AUTOCAST_CACHE, "reused", call.place.site)
        if output.requires_grad:
            return None
        if call.name in operations.MAY_DETACH and (output.is_floating_point() or output.is_complex()):
            return Finding(causes.DETACHED, operations.MAY_DETACH[call.name], call.place.site)
        if call.name == WHOLE_MODULE:
            return Finding(causes.UNKNOWN, "lost inside a module that cannot be traced", call.place.site)
        if output.is_floating_point() and storage_of(output) is None:  # Under vmap, no tensor says it requires grad.
            return Finding(causes.UNKNOWN)
        return _non_differentiable(call, output)

    def _cut_inside_function(self, call: Call, source: _Input, output: Tensor) -> Finding | None:
        """What cuts this edge inside a Function's forward, if anything does.

        Nothing requires grad in there, so a checkpoint's operations are judged as its second run will see them.
        """
        if not call.place.in_custom_function:
            if call.name in operations.ALWAYS_DETACH:
                return Finding(causes.DETACHED, operations.ALWAYS_DETACH[call.name], call.place.site)
            if not (output.is_floating_point() or output.is_complex()):
                return _non_differentiable(call, output)
        outermost = call.place.calls[-1]
        if outermost.is_checkpoint and not outermost.has_input_with_grad and source.required_grad:
            return Finding(causes.CHECKPOINT_INPUT, "checkpoint()", outermost.site)
        return None

    def _no_grad(self, place: Place) -> Finding | None:
        if torch.is_inference_mode_enabled():
            return Finding(causes.NO_GRAD, "used under inference_mode", place.site)
        disabled = self._stack.user_disabled_grad if place.calls else not torch.is_grad_enabled()
        if not disabled:
            return None
        block = self._stack.no_grad_site
        if block is None or block == place.site:
            return Finding(causes.NO_GRAD, "used under no_grad", place.site)
        return Finding(causes.NO_GRAD, f"no_grad at {block.own.label}{causes.USED_IN_BLOCK}", place.site)

    def _took_cached_cast(self, call: Call, source: _Input, output: Tensor) -> bool:
        weight, device = source.tensor, output.device.type
        if not (self._lineage.is_parameter(weight) and weight.dtype == torch.float32 and device != "meta"):
            return False
        if not (torch.is_autocast_enabled(device) and torch.is_autocast_cache_enabled()):
            return False
        if output.dtype != torch.get_autocast_dtype(device) or call.name in operations.MAY_DETACH:
            return False
        return output.grad_fn is None or source.value not in self._lineage.sources_of(output.grad_fn)

    def _frozen(self, source: _Input) -> Finding | None:
        frozen = not source.required_grad and self._lineage.is_parameter(source.tensor)
        return Finding(causes.FROZEN) if frozen else None

    def _already_cut(self, source: _Input) -> Finding:
        """The finding for an input that does not require grad. It counts only if no cut was seen before it."""
        return self._frozen(source) or Finding(causes.UNKNOWN)


def unseen_fate(tensor: Tensor) -> Fate:
    return Fate.ONE_FIGURE if tensor.numel() == 1 else Fate.OUT_OF_SIGHT


def _non_differentiable(call: Call, output: Tensor) -> Finding:
    return Finding(causes.NON_DIFFERENTIABLE, operations.describe_undifferentiable(call.name, output), call.place.site)
