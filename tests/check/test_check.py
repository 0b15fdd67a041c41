"""`gradpatch check` passes when all is well, and fails by name when it is not."""

import contextlib
import io
import json
import time

import pytest
import torch.distributed as dist

from gradpatch import cli
from gradpatch.check import loops, probes, suite
from gradpatch.step import group_sync
from support.ranks import on_ranks, torchrun


def check(tmp_path, *arguments, ranks=2, **options):
    """Run the command on forked ranks, and return their exit statuses, rank 0's output and the checks in its file."""

    def work(rank):
        with contextlib.redirect_stdout(io.StringIO()) as output:
            return cli.main(["check", "--json", str(tmp_path / "check.json"), *arguments]), output.getvalue()

    returned = on_ranks(work, ranks, init=False, seconds=120, **options)
    saved = json.loads((tmp_path / "check.json").read_text())
    return returned, saved, {one["name"]: (one["outcome"], one["detail"]) for one in saved["checks"]}


@pytest.fixture
def only(monkeypatch):
    def choose(*names):
        monkeypatch.setattr(suite, "LOOPS", [loop for loop in loops.LOOPS if loop.name in names])
        monkeypatch.setattr(probes, "_TIMED", 5)
        monkeypatch.setattr(probes, "_LAYERS", 2)

    return choose


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 3])
def test_all_loops_pass(ranks, tmp_path, only):
    only(*(loop.name for loop in loops.LOOPS))
    returned, saved, checks = check(tmp_path, ranks=ranks)
    skipped = {name for name, (outcome, detail) in checks.items() if outcome != "passed" and "torch 2.8" not in detail}
    assert skipped == {"side stream", "SyncBatchNorm", "host synchronisations", *["drift is named"][ranks - 1 :]}, (
        checks
    )
    assert [status for status, _ in returned] == [0] * ranks and saved["passed"] and len(checks) > 25
    assert (saved["backend"], saved["ranks"]) == ("gloo", ranks) and min(saved["step_ms"].values()) > 0
    assert "skipped  needs a GPU" in returned[0][1] and "Control group: " in returned[0][1]


def test_a_broken_average_fails(tmp_path, only, monkeypatch):
    only("mean over all ranks", "mean over contributors")
    monkeypatch.setattr(group_sync, "scales", lambda divisor, used, *_: used * 0 + 1.0)
    returned, saved, checks = check(tmp_path)
    outcome, detail = checks["mean over contributors"]
    assert outcome == "failed" and detail.startswith("rank 0, step 0: the gradient of heads.0.weight is off by")
    assert checks["mean over all ranks"] == checks["drift is named"] == ("passed", "")
    assert [status for status, _ in returned] == [1, 1] and not saved["passed"] and "FAILED" in returned[0][1]


def test_a_hang_fails_by_name(tmp_path, only, monkeypatch):
    only()
    hang = loops.Loop("stuck", prepare=lambda wrapper: time.sleep(60 * dist.get_rank()) or wrapper, patience=0.02)
    monkeypatch.setattr(suite, "LOOPS", [hang])
    _, saved, checks = check(tmp_path, may_die=[0, 1])
    assert checks["stuck"] == ("hung", "ranks 0, 1 did not finish in 1.2 s")
    assert checks["step time"] == ("not run", "") and not saved["passed"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--device", "cuda"], "sees none"),
        (["--backend", "nccl"], "needs GPUs"),
        (["--timeout", "nan"], "positive number"),
        (["--json", "."], "cannot be written"),
    ],
)
def test_bad_arguments_are_refused_before_anything_starts(arguments, words, capsys):
    assert cli.main(["check", *arguments]) == 2 and words in capsys.readouterr().err


@pytest.mark.slow
def test_under_torchrun():
    result = torchrun("-m", "gradpatch", "check", seconds=240)
    assert result.returncode == 0 and result.stdout.count(" skipped.\n") == 1, result.stdout
