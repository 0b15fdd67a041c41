"""docs/errors.md has every message of gradpatch's, and quotes torch's and Lightning's as they are."""

import ast
import importlib.metadata
import importlib.util
import mmap
import re
from pathlib import Path

import pytest
import torch

from support.manual import read, rows, section
from support.messages import messages, messages_in

ERRORS = read("docs/errors.md")


def quoted(text):
    """The phrases in backticks in the first column of its tables."""
    return [phrase for row in rows(text) for phrase in re.findall(r"`(.+?)`", row[0])]


def own_phrases():
    advice = section(read("docs/stalls.md"), "What the advice means")
    return quoted(ERRORS[ERRORS.index("## From gradpatch") :]) + quoted(advice)


def unlisted(texts, phrases):
    """The messages that no phrase singles out. A phrase that fits several could hide a new one."""
    fits = ([text for text in texts if phrase in text] for phrase in phrases)
    listed = {found[0] for found in fits if len(found) == 1}
    return [text for text in texts if text not in listed]


def words_to_quote(text, texts):
    words = text.split("`")[0].split()
    starts = (" ".join(words[:count]) for count in range(6, len(words)))
    return next((start for start in starts if sum(start in other for other in texts) == 1), " ".join(words))


def test_every_message_is_listed():
    found = messages()
    assert len(found) > 100
    advice = [
        f"{found[text]}: {text}\n    | `{words_to_quote(text, found)}` | ITS CAUSE AND CURE |"
        for text in unlisted(list(found), own_phrases())
    ]
    if advice:
        pytest.fail(
            "Add these rows to a table under 'From gradpatch' in docs/errors.md, or for a stall's advice to the one "
            "in docs/stalls.md. Any words will do that this message has and no other; if it has a row already, quote "
            "more of it. If a sentence is no error or warning, add its file to REPORTS in tests/support/messages.py."
            "\n\n" + "\n".join(advice),
            pytrace=False,
        )


def test_every_listed_message_exists():
    found = messages()
    gone = [phrase for phrase in own_phrases() if not any(phrase in text for text in found)]
    assert not gone, f"No message has these words any more. Reword or remove them in errors.md or stalls.md: {gone}"


def test_every_row_has_words_and_a_cure():
    assert [row for row in rows(ERRORS) if len(row) != 2 or "`" not in row[0] or len(row[1].split()) < 2] == []


def test_the_search_finds_each_way_of_writing_a_message():
    source = '''
"""A docstring is no message, however long a sentence it may be."""
_KEPT = "This one is kept in a constant, and raised elsewhere."
_CURE = "Call the function again, on each and every rank."
raise gradpatch.GradPatchError(f"The {name!r} is unknown.")
raise refusal("a new mode", "Leave it out.")
logger.warning("Waited for %g seconds", seconds)
'''
    texts = [text for _, text in messages_in(ast.parse(source))]
    assert texts == [
        "This one is kept in a constant, and raised elsewhere.",
        "The … is unknown.",
        "gradpatch cannot serve a new mode",
        "Waited for … seconds",
    ]
    assert unlisted(texts, ["is ", "a new mode", "Waited for"]) == texts[:2]


def absent_from(files, phrases):
    for path in files:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            phrases = [phrase for phrase in phrases if content.find(phrase.encode()) < 0]
    return phrases


@pytest.mark.slow
def test_torch_has_the_words_that_are_quoted():
    folder = Path(torch.__file__).parent
    sources = [folder / name for name in ["utils/checkpoint.py", "amp/grad_scaler.py", "nn/parallel/distributed.py"]]
    libraries = [path for kind in ["cpu", "cuda"] for path in folder.glob(f"lib/*torch_{kind}.*")]
    elsewhere = set()
    if not torch.distributed.is_nccl_available():
        elsewhere.add("Watchdog caught collective operation timeout")
    if torch.__version__ < "2.13":  # The page has the words of both an old gloo and a new one.
        elsewhere.add("Is there a distributed collective mismatch in your code?")
    assert set(absent_from(sources + libraries, quoted(section(ERRORS, "From torch")))) <= elsewhere


def test_lightning_has_the_words_that_are_quoted():
    if (spec := importlib.util.find_spec("lightning")) is None:
        pytest.skip("Lightning is not installed")
    folder = Path(spec.origin).parent / "pytorch"
    files = [folder / "strategies" / "ddp.py", folder / "loops" / "optimization" / "automatic.py"]
    absent = absent_from(files, quoted(section(ERRORS, "From Lightning")))
    is_pinned = f"lightning=={importlib.metadata.version('lightning')}" in read("requirements/full.txt").split()
    too_new = [] if is_pinned else ["by returning None in distributed training is not supported"]  # 2.2 lacks it.
    assert set(absent) <= set(too_new)
