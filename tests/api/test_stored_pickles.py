"""Objects that a release pickled. Never regenerate them: later releases must go on opening them."""

import pickle

import pytest
import torch

import gradpatch
from support.pool import on_reused_ranks
from support.ranks import ROOT

STORED = ROOT / "tests" / "stored"


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch 2.13 wrote it")
def test_a_patched_wrapper_loads_as_stock_ddp_and_can_be_patched():
    def work(rank):
        model = torch.load(STORED / "wrapper-54e6a66.pt", weights_only=False)
        assert not gradpatch.status(model).patched and model.find_unused_parameters is True
        for prepare in (lambda model: model, gradpatch.patch):
            prepare(model).zero_grad()
            output = model(torch.ones(2) * rank)
            output.sum().backward()
            assert (output.item(), model.module[0].weight.grad.tolist()) == (3 + 3 * rank, [[0.5, 0.5]])

    on_reused_ranks(work)


def test_a_report():
    report = pickle.loads((STORED / "report-54e6a66.pickle").read_bytes())
    assert (report.syncs, report.missing) == (1, ["spare"])
    assert "spare" in str(report) and "spare" in report.to_html() and report.to_dict()
