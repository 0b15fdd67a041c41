"""The examples run and learn. tests/runner/test_cli.py runs the one for `gradpatch run`."""

import re
import runpy
import sys

import pytest

from support.ranks import ROOT, on_ranks, run_python

EXAMPLES = ROOT / "examples" / "frameworks"


def run_example(name, *arguments):
    sys.argv = [name, *arguments]
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    sys.stdout.flush()


@pytest.mark.slow
def test_lightning_under_ddp_spawn(tmp_path):
    pytest.importorskip("lightning")
    result = run_python(EXAMPLES / "lightning_skip_batches.py", cwd=tmp_path, seconds=180)
    assert result.returncode == 0, result.stdout
    assert "Gradient coverage: " in result.stdout and "never learned: []" in result.stdout
    assert float(re.search(r"loss on new data: (\S+)", result.stdout)[1]) < 1


def test_accelerate(capfd):
    pytest.importorskip("accelerate")
    on_ranks(lambda rank: run_example("accelerate_two_modalities.py"), init=False)
    assert "DistributedDataParallel learned an audio weight of -1.00" in capfd.readouterr().out


@pytest.fixture
def distilgpt2():
    hub = pytest.importorskip("huggingface_hub")

    def download(rank):  # In a fork, so that this process starts no threads.
        try:
            hub.snapshot_download("distilbert/distilgpt2", allow_patterns=["*.json", "*.txt", "model.safetensors"])
        except OSError as error:
            return str(error)

    if failure := on_ranks(download, ranks=1, init=False, seconds=600)[0]:
        pytest.skip(f"distilgpt2 cannot be downloaded: {failure}")


@pytest.mark.slow
def test_all_splits_of_unequal_texts_give_one_curve_only_with_batch_weights(distilgpt2):
    result = run_python(ROOT / "examples" / "unequal_texts.py", "--steps", "3", seconds=300)
    assert result.returncode == 0, result.stdout
    weighted, unweighted = map(float, re.findall(r"differ by (\S+)\.", result.stdout))
    assert weighted < 1e-4 and unweighted > 1e-2, result.stdout


@pytest.mark.slow
def test_transformers_fine_tunes_distilgpt2_where_stock_ddp_fails(distilgpt2, capfd):
    pytest.importorskip("peft")

    def stock(rank):
        with pytest.raises(RuntimeError, match=r"ready only once|finished reduction"):
            run_example("transformers_two_adapters.py", "--steps", "3", "--stock")

    on_ranks(stock, seconds=120)
    on_ranks(lambda rank: run_example("transformers_two_adapters.py", "--steps", "3"), seconds=120)
    printed = capfd.readouterr().out
    losses = re.findall(r"loss (\S+) before, (\S+) after", printed)
    assert len(losses) == 2 and all(float(after) < float(before) for before, after in losses), printed
    assert "Gradient coverage: " in printed
