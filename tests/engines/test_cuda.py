"""The same loops on CUDA. They run in fresh processes, since CUDA does not survive a fork."""

import functools
import os
import shutil

import pytest
import torch

from support import cuda_worker
from support.ranks import ROOT, on_ranks, run_python, torchrun


def environment(**settings):
    variables = {**os.environ, **settings, "CUDA_VISIBLE_DEVICES": os.environ["TEST_CUDA_VISIBLE_DEVICES"]}
    if variables["CUDA_VISIBLE_DEVICES"] == "all":
        del variables["CUDA_VISIBLE_DEVICES"]
    return variables


@functools.cache
def gpu_count():
    if not (torch.version.cuda and shutil.which("nvidia-smi")):
        return 0
    return int(run_python("-c", "import torch; print(torch.cuda.device_count())", env=environment()).stdout.split()[-1])


@pytest.mark.parametrize(("backend", "control"), [("nccl", "gloo"), ("nccl", "group"), ("gloo", "gloo")])
def test_on_gpus(backend, control):
    """NCCL gets a rank for each GPU. gloo gets two, which share a GPU if there is only one."""
    if not gpu_count():
        pytest.skip("no GPU: gradpatch's CUDA path is not tested in this run")
    ranks = gpu_count() if backend == "nccl" else 2
    worker, options = ["-m", "support.cuda_worker"], {"cwd": ROOT / "tests", "seconds": 300}
    result = torchrun(*worker, backend, "cuda", ranks=ranks, env=environment(GRADPATCH_CENSUS=control), **options)
    assert result.returncode == 0 and result.stdout.count("exact") == ranks, result.stdout


def test_the_worker_on_cpu():
    """Keeps the CUDA tests from rotting on machines that skip them."""
    assert on_ranks(lambda rank: cuda_worker.main("gloo", "cpu") or "exact", init=False) == ["exact"] * 2
