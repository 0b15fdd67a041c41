"""Which value of the flow each tensor holds. It keeps no activation and no autograd node alive."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from gradpatch._torch.tracing import SIDE_BY_SIDE_NODES, function_behind, is_checkpoint
from gradpatch.coverage.causes import DETACHED, Finding, Site
from gradpatch.coverage.tracing.flow import Edge, Flow


@dataclass
class _Memory:
    """The values that made a storage and last wrote to it.

    Views and detached copies share memory, so a write through one changes them all.
    """

    origin: int | None
    last_write: int = -1


class Lineage:
    """Maps each tensor to its value in the flow."""

    def __init__(self, flow: Flow, parameters: Sequence[Tensor]) -> None:
        self._flow = flow
        self._parameters = list(parameters)  # Held, so that their ids stay theirs.
        self._parameter_numbers = {id(parameter): number for number, parameter in enumerate(parameters)}
        self._values = WeakIdKeyDictionary()
        self._memories = WeakIdKeyDictionary()
        self._mark = object()  # Our key in the metadata of autograd nodes.
        self.met_compiled_code = self.saw_a_parameter = False
        for number, parameter in enumerate(parameters):
            if not is_lazy(parameter) and (storage := storage_of(parameter)) is not None:
                self._memories[storage] = _Memory(number)

    def is_parameter(self, tensor: Tensor) -> bool:
        return id(tensor) in self._parameter_numbers

    def shares_parameter_memory(self, tensor: Tensor) -> bool:
        memory = self._memory(tensor)
        return memory is not None and memory.origin is not None and memory.origin < len(self._parameters)

    def known_value(self, tensor: Tensor) -> int | None:
        """Like `value_of`, for a tensor that a traced call has made. It makes no call into torch."""
        value: int | None = self._values.get(tensor)
        return value

    def value_at(self, node: Any) -> int | None:
        """The value that an autograd node stands for: a parameter, or what a traced call made."""
        if type(node).__name__ == "AccumulateGrad":
            return self._parameter_numbers.get(id(node.variable), self._values.get(node.variable))
        value: int | None = node.metadata.get(self._mark)
        return value

    def value_of(self, tensor: Tensor, site: Site | None) -> int | None:
        """The number of this tensor's value in the flow, or `None` if no parameter is known to have gone into it."""
        if self.is_parameter(tensor):
            self.saw_a_parameter = True
            return self._parameter_numbers[id(tensor)]
        known: int | None = self._values.get(tensor)
        edges: list[Edge] = [] if known is None else [(known, None)]
        node: Any = tensor.grad_fn
        memory = self._memory(tensor)
        if memory is not None:
            # nn.Parameter(x), Variable(x) and a Function that returns its input all make an alias unseen.
            if known is None and memory.origin is not None:
                if node is None:
                    edges.append((memory.origin, Finding(DETACHED, "made a new leaf tensor, and next used", site)))
                elif memory.origin >= len(self._parameters):
                    edges.append((memory.origin, None))
            if memory.last_write > (-1 if known is None else known):
                edges.append((memory.last_write, None))
        if node is not None and not (edges and (self._mark in node.metadata or _is_side_by_side(node))):
            edges += [(source, None) for source in self.sources_of(node)]
        if not edges or edges == [(known, None)]:
            return known
        value = self._flow.add(dict.fromkeys(edges), site)
        self.bind(tensor, value)
        return value

    def bind(self, tensor: Tensor, value: int, *, written: bool = False) -> None:
        self._values[tensor] = value
        node: Any = tensor.grad_fn
        if node is not None and not _is_side_by_side(node):
            node.metadata[self._mark] = value
        if (storage := storage_of(tensor)) is not None:
            memory = self._memories.setdefault(storage, _Memory(None if written else value))
            if written:
                memory.last_write = value

    def sources_of(self, start: Any) -> Iterator[int]:
        """The known values that autograd reaches first from this node. It sees what the trace could not."""
        waiting, seen = [start], {start}
        while waiting:
            node = waiting.pop()
            function = function_behind(node)
            if (value := self.value_at(node)) is not None:
                yield value
            elif function is None or not function.__module__.startswith("gradpatch."):  # safety_loss reads nothing.
                self.met_compiled_code |= type(node).__name__.startswith("CompiledFunction")
                earlier = [source for source, _ in node.next_functions if source is not None and source not in seen]
                seen.update(earlier)
                waiting += earlier

    def _memory(self, tensor: Tensor) -> _Memory | None:
        storage = storage_of(tensor)
        return None if storage is None else self._memories.get(storage)


def _is_side_by_side(node: Any) -> bool:
    """Whether autograd would tie each output of this node to inputs that the trace knows it does not depend on."""
    function = function_behind(node)
    return function is not None and (is_checkpoint(function) or type(node).__name__ in SIDE_BY_SIDE_NODES)


def storage_of(tensor: Tensor) -> Any:
    try:
        return tensor.untyped_storage()
    except Exception:  # Sparse, lazy and vmapped tensors have none, and each says so in its own way.
        return None
