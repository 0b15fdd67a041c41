"""Adapters that a release pickled, as a checkpoint's hyperparameters may hold them. Never regenerate the file."""

import pickle

import pytest

from gradpatch import GradPatchError
from gradpatch.options import Options
from support.ranks import ROOT


def test_they_keep_their_options():
    adapters = pickle.loads((ROOT / "tests" / "stored" / "adapters-54e6a66.pickle").read_bytes())
    assert [adapter.options for adapter in adapters] == [Options(average="contributors", patience=7)] * 3
    for adapter in adapters:
        with pytest.raises(GradPatchError, match="has patched no model yet"):
            adapter.report()
