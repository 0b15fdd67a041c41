"""Where a Python number goes within one function. No hook sees that, so this reads the function's source."""

import ast
import functools
import linecache
from collections.abc import Iterator, Mapping
from types import CodeType
from typing import NamedTuple

Keys = frozenset[object]  # The places or keys under which a container holds the number.
WHOLE: Keys = frozenset([...])  # It is the value itself, or may be anywhere in it.
_NOWHERE: Keys = frozenset()
_ITSELF = ""  # In place of a name, for the lines that hold the conversion, or that it steers.
_METHODS, _BUILT_INS = ("item", "tolist", "numpy"), ("float", "int", "bool")
_COLLECTING = frozenset({"append", "appendleft", "extend", "insert", "add", "update", "setdefault"})
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Reach(NamedTuple):
    """The lines that compute with the number, under which names they do, and where it is in what is returned."""

    names_by_line: Mapping[int, frozenset[str]]
    returned: Keys


@functools.lru_cache(maxsize=1024)
def reach_of(code: CodeType, line: int, callee: str, keys: Keys) -> Reach | None:
    """Follow the number that `callee`, or else a conversion, gives on this line. None if the source cannot be read."""
    if (tree := _parsed("".join(linecache.getlines(code.co_filename)))) is None:
        return None
    if code.co_name.startswith("<") and code.co_name != "<module>":  # A lambda or a comprehension is one expression.
        return Reach({line: frozenset([_ITSELF] if keys == WHOLE else [])}, keys)
    around = [node for node in ast.walk(tree) if isinstance(node, _FUNCTIONS) and line in _lines(node)]
    function = next((node for node in reversed(around) if getattr(node, "name", "") == code.co_name), tree)
    spread = _Spread(line, callee, keys)
    for statement in list(_statements(function)) * 2:  # Twice, for loops.
        spread.through(statement)
    return Reach(spread.names_by_line, spread.returned)


class _Spread:
    """Takes a function's statements in turn, and notes which names come to hold the number."""

    def __init__(self, line: int, callee: str, keys: Keys) -> None:
        self.names_by_line: dict[int, frozenset[str]] = {}
        self.returned = _NOWHERE
        self._line, self._callee, self._keys = line, callee, keys
        self._names: dict[str, Keys] = {}
        self._steered: set[int] = set()

    def through(self, statement: ast.stmt) -> None:
        parts = _own_expressions(statement)
        is_source = statement.lineno <= self._line <= max((part.end_lineno or 0 for part in parts), default=0)
        converts = is_source and any(self._gives_it(node) for part in parts for node in ast.walk(part))
        keys = _NOWHERE.union(*(self._keys_in(part, is_source, converts) for part in parts))
        if keys:
            if isinstance(statement, ast.AugAssign):
                self._note(statement, {_ITSELF} if is_source else set(self._names_used_in(statement.value)))
            for target in _targets(statement):
                self._assign(target, keys)
            self.returned |= keys if isinstance(statement, ast.Return) else _NOWHERE
            if isinstance(statement, (ast.If, ast.While, ast.For)):
                self._steered.update(_lines(statement))

    def _keys_in(self, part: ast.expr, is_source: bool, converts: bool) -> Keys:
        """Where the number is in the value of an expression. It also notes the lines that compute with it."""
        if (items := _items(part)) is not None:  # They only stand side by side.
            return frozenset(key for key, item in items if self._keys_in(item, is_source, converts))
        if part.lineno not in self._steered:
            if isinstance(part, ast.Name):
                return self._names.get(part.id, _NOWHERE)
            if is_source and self._gives_it(part):
                return self._keys
            if is_source and self._keys != WHOLE:  # A container that is passed straight on is lost from sight.
                return self._keys if isinstance(part, ast.Call) and not converts else _NOWHERE
        holds_source = is_source and (not converts or any(map(self._gives_it, ast.walk(part))))
        names = {_ITSELF} if holds_source or part.lineno in self._steered else set(self._names_used_in(part))
        self._note(part, names)
        return WHOLE if names else _NOWHERE

    def _note(self, node: ast.stmt | ast.expr, names: set[str]) -> None:
        self.names_by_line.update({line: self.names_by_line.get(line, frozenset()) | names for line in _lines(node)})

    def _gives_it(self, node: ast.AST) -> bool:
        called = node.func if isinstance(node, ast.Call) else None
        method, function = getattr(called, "attr", None), getattr(called, "id", None)
        return self._callee in (method, function) if self._callee else method in _METHODS or function in _BUILT_INS

    def _names_used_in(self, node: ast.AST) -> Iterator[str]:
        if isinstance(node, (ast.Name, ast.Attribute)) and ast.unparse(node) in self._names:
            yield ast.unparse(node)
        elif isinstance(node, ast.Subscript) and (keys := self._names.get(ast.unparse(node.value))):
            yield from [ast.unparse(node.value)] if _key(node.slice) is ... or keys & {..., _key(node.slice)} else ()
        else:
            for child in ast.iter_child_nodes(node):
                yield from self._names_used_in(child)

    def _assign(self, target: ast.expr, keys: Keys) -> None:
        if (items := _items(target)) is not None:
            for place, item in items:
                if keys & {..., place} or isinstance(item, ast.Starred):
                    self._assign(item.value if isinstance(item, ast.Starred) else item, WHOLE)
        elif isinstance(target, ast.Subscript):
            self._assign(target.value, frozenset([_key(target.slice)]))
        else:
            self._names[ast.unparse(target)] = self._names.get(ast.unparse(target), _NOWHERE) | keys


@functools.lru_cache(maxsize=16)
def _parsed(source: str) -> ast.AST | None:
    try:
        return ast.parse(source) if source else None
    except (SyntaxError, ValueError):
        return None


def _lines(node: ast.stmt | ast.expr) -> range:
    return range(node.lineno, (node.end_lineno or node.lineno) + 1)


def _statements(node: ast.AST) -> Iterator[ast.stmt]:
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, (*_FUNCTIONS, ast.ClassDef, ast.expr)):
            if isinstance(child, ast.stmt):
                yield child
            yield from _statements(child)


def _own_expressions(statement: ast.stmt) -> list[ast.expr]:
    """What it evaluates itself, without its block and the names that it assigns."""
    children = [item.context_expr for item in getattr(statement, "items", ())] or ast.iter_child_nodes(statement)
    expressions = [child for child in children if isinstance(child, ast.expr)]
    return [child for child in expressions if not isinstance(getattr(child, "ctx", None), ast.Store)]


def _targets(statement: ast.stmt) -> list[ast.expr]:
    called = getattr(getattr(statement, "value", None), "func", None)
    if isinstance(statement, ast.Expr) and isinstance(called, ast.Attribute) and called.attr in _COLLECTING:
        return [called.value]
    return [*getattr(statement, "targets", ()), *filter(None, [getattr(statement, "target", None)])]


def _items(node: ast.expr) -> list[tuple[object, ast.expr]] | None:
    if isinstance(node, ast.Dict):
        return [(_key(key), value) for key, value in zip(node.keys, node.values)]
    return list(enumerate(node.elts)) if isinstance(node, (ast.Tuple, ast.List)) else None


def _key(node: ast.expr | None) -> object:
    return node.value if isinstance(node, ast.Constant) else ...
