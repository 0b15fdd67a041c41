"""Find the tensors in whatever a model returns."""

import types
from collections import deque
from collections.abc import Iterable, Mapping

from torch import Tensor, nn

_OPAQUE = (str, bytes, int, float, complex, type(None), type, types.ModuleType, types.FunctionType)
# An output may point at a trainer or a tokenizer. Containers are followed to any depth, objects only this far.
_OBJECT_DEPTH = 5


def leaves_in(value: object) -> list[Tensor | nn.Module]:
    """The tensors and modules inside containers, dataclasses and plain objects, each once."""
    if isinstance(value, Tensor):
        return [value]
    found: list[Tensor | nn.Module] = []
    seen: dict[int, object] = {}  # Holding the objects keeps their ids unique.
    queue = deque([(value, 0)])
    while queue:
        item, depth = queue.popleft()
        if id(item) in seen:
            continue
        seen[id(item)] = item
        if isinstance(item, (Tensor, nn.Module)):
            found.append(item)
            continue
        queue.extend((part, depth) for part in _elements(item) if not isinstance(part, _OPAQUE))
        if depth < _OBJECT_DEPTH and type(item) not in (list, tuple, dict) and not isinstance(item, _OPAQUE):
            queue.extend((part, depth + 1) for part in _attributes(item) if not isinstance(part, _OPAQUE))
    return found


def _elements(item: object) -> Iterable[object]:
    if isinstance(item, Mapping):
        return item.values()
    return item if isinstance(item, (list, tuple, set, frozenset, deque)) else ()


def _attributes(item: object) -> list[object]:
    values = list(getattr(item, "__dict__", {}).values())
    for owner in type(item).__mro__:
        if "__slots__" in vars(owner):
            slots = [name for name, member in vars(owner).items() if isinstance(member, types.MemberDescriptorType)]
            values += [getattr(item, name, None) for name in slots]
    return values
