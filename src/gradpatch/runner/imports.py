"""Hears of the import of certain modules, without importing any."""

import importlib.util
import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class ImportWatch:
    """Calls back with each of the named modules: at once if it is loaded, and otherwise as its import ends."""

    def __init__(self, names: Collection[str], on_import: Callable[[ModuleType], None]) -> None:
        self._awaited, self._on_import = set(names), on_import
        sys.meta_path.insert(0, self)
        for module in filter(None, map(sys.modules.get, names)):
            on_import(module)

    def stop(self) -> None:
        self._awaited.clear()
        if self in sys.meta_path:
            sys.meta_path.remove(self)

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._awaited:
            return None
        self._awaited.remove(name)  # So that the search below goes on to the other finders.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._awaited.add(name)
        if spec is not None and spec.loader is not None:
            self._call_back_after(spec.loader, name)
        return spec

    def _call_back_after(self, loader: Any, name: str) -> None:
        load = loader.exec_module

        def load_then_call_back(module: ModuleType) -> None:
            load(module)
            if module.__name__ == name and name in self._awaited:  # One loader serves all modules of a zip file.
                self._on_import(module)

        loader.exec_module = load_then_call_back
