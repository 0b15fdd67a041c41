"""Each example fails under stock DDP and works patched, and so does the demo."""

import multiprocessing
import os
import re
import runpy
import sys
import tempfile

import psutil
import pytest

from gradpatch.autocast import cache_drops_gradients
from support.ranks import ROOT
from support.sharding import needs_fsdp2

STOCK_ERROR = "Expected to have finished reduction"


def run_example(name, *arguments):
    """Return the exit code and the output. Forking spares each run the import of torch."""

    def as_main():
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
        sys.stdout = sys.stderr = os.fdopen(1, "w", closefd=False)
        sys.argv = [str(ROOT / "examples" / name), *arguments]
        sys.path.insert(0, str(ROOT / "examples"))
        runpy.run_path(sys.argv[0], run_name="__main__")

    with tempfile.TemporaryFile("a+") as output:
        process = multiprocessing.get_context("fork").Process(target=as_main)
        process.start()
        process.join(90)
        if process.is_alive():
            for child in [*psutil.Process(process.pid).children(recursive=True), process]:
                child.kill()
            process.join()
        output.seek(0)
        return process.exitcode, output.read()


def figure_after(words, output):
    return float(re.search(rf"{words} ([-+.\de]*\d)", output)[1])


@pytest.mark.parametrize(
    "name", ["unused_branch.py", "missing_edge_types.py", "detector_without_positives.py", "detached_attention.py"]
)
def test_stock_ddp_fails(name):
    code, output = run_example(name, "--stock")
    assert code == 1 and STOCK_ERROR in output, output


@pytest.mark.parametrize(
    ("name", "words", "low", "high"),
    [
        ("unused_branch.py", "Loss", 0, 0.3),
        ("missing_edge_types.py", "writes: learned", -0.51, -0.49),
        ("detector_without_positives.py", "no positives in", 10, 50),
        ("detached_attention.py", "ranks 1 to 3 by", 0, 1e-6),
        ("no_grad_in_autocast.py", "has norm", 0.01, 10),
    ],
)
def test_patched_works(name, words, low, high):
    code, output = run_example(name)
    assert code == 0 and "Replicas differ by 0." in output, output
    assert low <= figure_after(words, output) <= high


def test_the_autocast_example_says_whether_torch_has_the_bug():
    code, output = run_example("no_grad_in_autocast.py", "--stock")
    want = (1, STOCK_ERROR) if cache_drops_gradients() else (0, "no longer has this bug")
    assert code == want[0] and want[1] in output, output


@pytest.mark.slow
@needs_fsdp2
def test_stock_fsdp_hangs_until_its_timeout():
    code, output = run_example("sharded_vision_tower.py", "--stock")
    assert code == 1 and "Timed out" in output, output


@needs_fsdp2
def test_patched_fsdp_trains():
    code, output = run_example("sharded_vision_tower.py")
    assert code == 0 and figure_after("Loss", output) < 0.01, output


@pytest.mark.slow
def test_demo():
    code, output = run_example("demo.py")
    assert code == 0 and STOCK_ERROR in output, output
    assert figure_after("Held-out accuracy: digit", output) > 90
    assert figure_after("between the ranks:", output) == 0
    assert figure_after("from one process:", output) < 1e-9
    assert re.search(r"decoder.*not-called", output[output.index("Gradient coverage") :])
