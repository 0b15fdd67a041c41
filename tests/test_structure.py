"""The rules of the layout that import-linter cannot see."""

import ast
import re

from gradpatch.step.state import StepState
from support.ranks import ROOT

SOURCE = ROOT / "src" / "gradpatch"


def nodes_in(path):
    return ast.walk(ast.parse(path.read_text()))


def test_the_code_that_orders_a_step_never_names_ddp():
    texts = {path.name: path.read_text() for path in (SOURCE / "step").glob("*.py")}
    assert "coordinator.py" in texts
    assert [name for name, text in texts.items() if re.search(r"(?i)ddp|DistributedDataParallel", text)] == []


def test_only_one_module_writes_the_step_state():
    fields = set(vars(StepState()))
    writers = {
        path.relative_to(SOURCE).as_posix()
        for path in SOURCE.rglob("*.py")
        for node in nodes_in(path)
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in fields
    }
    assert writers == {"step/state.py"}


def test_no_test_file_imports_another():
    imports = [
        ast.unparse(node)
        for path in (ROOT / "tests").rglob("*.py")
        for node in nodes_in(path)
        if isinstance(node, (ast.Import, ast.ImportFrom))
    ]
    assert imports and [line for line in imports if re.search(r"\btest_", line)] == []
