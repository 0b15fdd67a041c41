"""Finds layers that a model keeps in a plain Python container, where `parameters()` does not look."""

from collections.abc import Iterator, Mapping

from torch import nn

from gradpatch.coverage.names import plain_name
from gradpatch.errors import some_of

_DEEPEST = 3
_TORCHS_OWN = frozenset(vars(nn.Module()))


def notes_on_unregistered(model: nn.Module) -> list[str]:
    registered = set(map(id, model.parameters()))
    names = [
        plain_name(f"{prefix}.{attribute}".removeprefix(".")) + path
        for prefix, module in model.named_modules()
        for attribute, value in vars(module).items()
        if attribute not in _TORCHS_OWN
        for path, member in _members(value, _DEEPEST)
        if path and _hides_trainable(member, model, registered)
    ]
    if not names:
        return []
    return [
        f"Kept in a plain Python container, and so in no parameters(), optimizer or checkpoint: {some_of(names, 8)}. "
        "Use nn.ModuleList, nn.ModuleDict, nn.ParameterList or nn.ParameterDict."
    ]


def _members(value: object, depth: int) -> Iterator[tuple[str, nn.Module | nn.Parameter]]:
    if isinstance(value, (nn.Module, nn.Parameter)):
        yield "", value
    elif depth and isinstance(value, (list, tuple, dict)):
        for key, part in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from ((f"[{key!r}]{path}", member) for path, member in _members(part, depth - 1))


def _hides_trainable(member: nn.Module | nn.Parameter, model: nn.Module, registered: set[int]) -> bool:
    if isinstance(member, nn.Parameter):
        return member.requires_grad and id(member) not in registered
    is_parent = any(part is model for part in member.modules())
    return not is_parent and any(_hides_trainable(parameter, model, registered) for parameter in member.parameters())
