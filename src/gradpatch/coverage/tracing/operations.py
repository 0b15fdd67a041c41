"""What a call into torch does with its arguments, as far as its name tells."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor

# These hand the value to Python or to another library.
ESCAPES = {
    "item": ".item()",
    "tolist": ".tolist()",
    "numpy": ".numpy()",
    "__float__": "float()",
    "__int__": "int()",
    "__index__": "int()",
    "__bool__": "bool()",
    "__complex__": "complex()",
    "__array__": "conversion to numpy",
    "__dlpack__": "conversion by DLPack",
}
ALWAYS_DETACH = {
    "detach": ".detach()",
    "detach_": ".detach_()",
    "detach_copy": "detach_copy()",
    "data": ".data",
    "tensor": "torch.tensor()",
    "new_tensor": ".new_tensor()",
    "__deepcopy__": "copy.deepcopy()",
}
# These keep the graph with some arguments and drop it with others.
MAY_DETACH = {
    "as_tensor": "torch.as_tensor()",
    "asarray": "torch.asarray()",
    "full": "torch.full()",
    "full_like": "torch.full_like()",
    "new_full": ".new_full()",
    "scalar_tensor": "torch.scalar_tensor()",
    "grad": "torch.autograd.grad() without create_graph",
}
SET_DATA = "set data"

_VALUE_PROPERTIES = frozenset({"data", "T", "mT", "H", "mH", "real", "imag"})
# Bookkeeping, and checks whose result is no part of what the model computes.
_IGNORED = frozenset(
    {"requires_grad_", "share_memory_", "isnan", "isinf", "isfinite", "isposinf", "isneginf", "allclose", "equal"}
    | {"size", "dim", "numel", "stride", "is_contiguous", "is_floating_point", "register_hook", "__len__", "__hash__"}
)
_SHAPE_FROM_OTHER = frozenset({"to", "type_as", "view_as", "expand_as", "reshape_as", "resize_as", "resize_as_"})
_COMPARISONS = frozenset(
    {"gt", "ge", "lt", "le", "eq", "ne", "greater", "greater_equal", "less", "less_equal", "not_equal", "isclose"}
)
_CASTS = frozenset({"to", "as_tensor", "asarray", "type", "type_as", "long", "int", "short", "char", "byte", "bool"})
_AUGMENTED = ("add", "sub", "mul", "truediv", "div", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift")
_IN_PLACE_OPERATORS = frozenset({"__setitem__", *(f"__i{operator}__" for operator in _AUGMENTED)})


def name_of(function: Callable[..., Any]) -> str | None:
    """The operation's name, or `None` if it passes on no value."""
    name: str = getattr(function, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(getattr(function, "__self__", None), "__name__", "")
        if name == "__get__":
            return attribute if attribute in _VALUE_PROPERTIES else None
        return SET_DATA if (name, attribute) == ("__set__", "data") else None
    return None if name in _IGNORED else name.partition(".")[0]  # torch.ops names its overloads "add.Tensor".


def values_read(name: str, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The arguments whose values matter, and not only their shape, type or device."""
    tensors = tensors_in((args, kwargs))
    if name.endswith("_like") or name.startswith("new_") or name in ("new", SET_DATA):
        return tensors[1:]
    return tensors[:1] if name in _SHAPE_FROM_OTHER else tensors


def values_written(name: str, args: Any, kwargs: Mapping[str, Any]) -> list[Tensor]:
    """The arguments that are changed in place."""
    if kwargs.get("out") is not None:
        return tensors_in(kwargs["out"])
    in_place = name in _IN_PLACE_OPERATORS or name == SET_DATA or (name.endswith("_") and not name.endswith("__"))
    if in_place or kwargs.get("inplace") is True:
        return tensors_in(args[0]) if args else tensors_in(kwargs)[:1]
    return []


def describe_undifferentiable(name: str, result: Tensor) -> str:
    name = name.strip("_")
    if name in _COMPARISONS:
        return "a comparison"
    return f"a cast to {result.dtype}" if name in _CASTS else f"{name}()"


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, (tuple, list, dict)):
        parts = value.values() if isinstance(value, dict) else value
        return [tensor for part in parts if not isinstance(part, (int, float)) for tensor in tensors_in(part)]
    return tensors_in((value.start, value.stop, value.step)) if isinstance(value, slice) else []
