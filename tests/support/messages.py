"""Find the text of every error and warning in the source, with `…` for the parts that vary."""

import ast
import re

from support.ranks import ROOT

# The first argument of these calls is a message, however short.
_SPEAKS = re.compile(r"\w+(Error|Warning)|warn|warning|error|fail|_say")
# Elsewhere, any long sentence is taken for one, unless it is a cure or belongs to a report.
_CURE = re.compile(r"(Call|Capture|Configure|If|Leave|Make|Pass|Patch|Remove|Run|Set|Shard|Switch|To|Use) ")
_ENDS_A_SENTENCE = re.compile(r"(\.( …)*|:)$")
REPORTS = ("coverage/causes.py", "coverage/report/page.py", "coverage/report/summary.py", "check/results.py")
_FEWEST_WORDS = 8


def messages():
    """A dict from each message to the place where it stands."""
    found = {}
    for path in sorted([*(ROOT / "src").rglob("*.py"), *(ROOT / "integrations").rglob("*.py")]):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        for line, text in messages_in(tree, is_report=path.as_posix().endswith(REPORTS)):
            found.setdefault(text, f"{path.relative_to(ROOT).as_posix()}:{line}")
    return found


def messages_in(node, is_report=False):
    """Yield (line, text)."""
    children = list(ast.iter_child_nodes(node))
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return  # A docstring.
    if text := _text(node):
        is_sentence = len(text.split()) >= _FEWEST_WORDS and _ENDS_A_SENTENCE.search(text)
        if is_sentence and not is_report and not _CURE.match(text):
            yield node.lineno, text
        return
    if isinstance(node, ast.Call) and node.args and (text := _text(node.args[0])):
        name = ast.unparse(node.func).rpartition(".")[2]
        if name == "refusal":
            yield node.lineno, f"gradpatch cannot serve {text}"
            return
        if _SPEAKS.fullmatch(name) and sum(map(str.isalpha, text)) >= 8:  # A shorter one only joins others.
            yield node.lineno, text
            children.remove(node.args[0])
    for child in children:
        yield from messages_in(child, is_report)


def _text(node):
    if isinstance(node, ast.JoinedStr):
        text = "".join(part.value if isinstance(part, ast.Constant) else "…" for part in node.values)
    elif isinstance(node, ast.Constant) and isinstance(node.value, str):
        text = re.sub(r"%[gsdr]|\{\w+\|\w+\}", "…", node.value)
    else:
        return None
    return " ".join(text.split())
