"""Run a script or a module as Python itself would.

This avoids `runpy`, which puts the former `__main__` back when the code ends, and so breaks pickling in threads and
exit handlers.
"""

import builtins
import importlib.util
import os
import pkgutil
import sys
from collections.abc import Callable
from functools import partial
from importlib.machinery import ModuleSpec, SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any

from gradpatch.errors import GradPatchError


def script(argv: list[str]) -> Callable[[], None]:
    """Return a function that runs as `python SCRIPT ARGS` does.

    The script may also be a directory or a zip file with a `__main__.py`.
    """
    path = os.path.join(os.getcwd(), argv[0])
    if not os.access(path, os.R_OK):
        raise GradPatchError(f"Cannot open the script {argv[0]!r}. Check the path, or put -m before a module's name.")
    sys.argv = list(argv)
    if (archive := pkgutil.get_importer(path)) is not None:
        if (spec := archive.find_spec("__main__")) is None:
            raise GradPatchError(f"{argv[0]!r} has no __main__.py. Name a script inside it.")
        _start_path_with(path, always=True)
        return partial(_run_spec, spec)
    _start_path_with(os.path.dirname(os.path.realpath(path)))
    return partial(_run_file, path)


def module(argv: list[str]) -> Callable[[], None]:
    """Return a function that runs as `python -m MODULE ARGS` does."""
    _start_path_with(os.getcwd())
    sys.argv = ["-m", *argv[1:]]
    spec = _find(argv[0])
    if spec.submodule_search_locations is not None:
        spec = _find(f"{argv[0]}.__main__")
    sys.argv[0] = spec.origin or argv[0]
    return partial(_run_spec, spec)


def _find(name: str) -> ModuleSpec:
    try:
        spec = importlib.util.find_spec(name) if all(name.split(".")) else None
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The package exists, and one of its own imports has failed.
        spec = None
    if spec is None:
        raise GradPatchError(f"No module named {name!r}. After -m, give a dotted name that Python can import.")
    return spec


def _start_path_with(folder: str, always: bool = False) -> None:
    """Put `folder` first on `sys.path`, where Python has put the place of our own command.

    Under -P or -I, Python has put nothing there, and `folder` is added only with `always`.
    """
    if not (sys.flags.isolated or getattr(sys.flags, "safe_path", False)):
        sys.path[0] = folder
    elif always:
        sys.path.insert(0, folder)


def _run_file(path: str) -> None:
    loader: Any
    if path.endswith(".pyc"):
        loader = SourcelessFileLoader("__main__", path)
        code = loader.get_code("__main__")
    else:  # `get_code` would leave a cache file.
        loader = SourceFileLoader("__main__", path)
        code = loader.source_to_code(loader.get_data(path), path)
    _run_as_main(code, __file__=path, __cached__=None, __loader__=loader)


def _run_spec(spec: ModuleSpec) -> None:
    loader: Any = spec.loader
    code = loader.get_code(spec.name)
    _run_as_main(
        code, __file__=spec.origin, __cached__=spec.cached, __loader__=loader, __package__=spec.parent, __spec__=spec
    )


def _run_as_main(code: Any, **attributes: Any) -> None:
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(attributes, __builtins__=builtins)
    if sys.version_info < (3, 14):  # Later Pythons give a script no __annotations__, and then no __cached__.
        main.__annotations__ = {}
    if sys.version_info >= (3, 15):
        del vars(main)["__cached__"]
    if "__mp_main__" in sys.modules:  # multiprocessing's alias, by which it unpickles what its children define.
        sys.modules["__mp_main__"] = main
    exec(code, vars(main))
