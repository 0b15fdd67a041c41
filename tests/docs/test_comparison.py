"""The table of docs/comparison.md says what happens."""

import re

import pytest
import torch

from support.loops import CATALOGUE
from support.manual import read, rows, section
from support.stock_options import TURNS, outcome

TEXT = section(read("docs/comparison.md"), "Case by case")
TABLE = {re.search(r"\(`(\w+)`\)$", row[0])[1]: row[1:] for row in rows(TEXT) if len(row) > 2}


def test_the_table_names_loops_of_the_catalogue_and_each_cure():
    head = next(line for line in TEXT.splitlines() if line.startswith("| The loop"))
    assert [cell.strip("` ").lower() for cell in head.split("|")[2:-1]] == list(TURNS)
    assert TABLE and set(TABLE) <= set(CATALOGUE)


@pytest.mark.slow
@pytest.mark.skipif(f"torch {torch.__version__.partition('+')[0]}." not in TEXT, reason="the table is of another torch")
@pytest.mark.parametrize("name", TABLE)
def test_row(name):
    assert {cure: outcome(CATALOGUE[name](), cure) for cure in TURNS} == dict(zip(TURNS, TABLE[name], strict=True))
