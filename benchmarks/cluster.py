"""Run a function on fresh ranks of this machine and return rank 0's answer."""

import datetime
import json
import os
import sys
import tempfile
from pathlib import Path

import torch
import torch.distributed as dist
import torch.multiprocessing


def on_ranks(function, *arguments, ranks=2, device="cpu"):
    """Calls `function(rank, device, *arguments)`. CUDA uses NCCL if each rank can have a GPU, and gloo if not."""
    method = "fork" if device == "cpu" and sys.platform == "linux" else "spawn"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank, (ranks, device, folder, function, arguments), ranks, start_method=method
        )
        return json.loads(Path(folder, "answer").read_text())


def _rank(rank, ranks, device_type, folder, function, arguments):
    torch.set_num_threads(1)
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    device, backend = torch.device("cpu"), "gloo"
    if device_type == "cuda":
        device = torch.device("cuda", rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        backend = "nccl" if torch.cuda.device_count() >= ranks else "gloo"
    timeout = datetime.timedelta(minutes=5)
    dist.init_process_group(backend, f"file://{folder}/store", timeout, ranks, rank)
    answer = function(rank, device, *arguments)
    if rank == 0:
        Path(folder, "answer").write_text(json.dumps(answer))
    dist.barrier()
    dist.destroy_process_group()
