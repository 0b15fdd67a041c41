"""The loops of `gradpatch check` on CUDA. They run in fresh processes, since CUDA does not survive a fork."""

import functools
import os
import shutil

import pytest
import torch

from support.ranks import run_python, torchrun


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
    settings = {"env": environment(GRADPATCH_CENSUS=control), "seconds": 600}
    result = torchrun("-m", "gradpatch", "check", "--device", "cuda", "--backend", backend, ranks=ranks, **settings)
    assert result.returncode == 0 and "needs a GPU" not in result.stdout, result.stdout
