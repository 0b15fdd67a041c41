"""Every way in takes the same options, with the same defaults."""

import argparse
import inspect
from dataclasses import asdict

import pytest

import gradpatch
from gradpatch.adapting.adapter import Adapter
from gradpatch.options import Options
from gradpatch.runner import command

DEFAULTS = asdict(Options())


@pytest.mark.parametrize("function", [gradpatch.patch, Adapter])
def test_signatures_and_docstrings_name_them_all(function):
    options = [one for one in inspect.signature(function).parameters.values() if one.kind is one.KEYWORD_ONLY]
    assert {one.name: repr(one.default) for one in options} == {name: repr(value) for name, value in DEFAULTS.items()}
    assert all(f"{name}: " in (function.__init__ if function is Adapter else function).__doc__ for name in DEFAULTS)


def test_the_command_line():
    command.add_arguments(parser := argparse.ArgumentParser())
    parsed = vars(parser.parse_args(["--sync-on", "backward", "--compare-every", "0", "train.py"]))
    assert Options(**{name: parsed[name] for name in DEFAULTS}) == Options(sync_on="backward", compare_every=0)
