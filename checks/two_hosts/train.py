"""One rank of the job that run.py starts. It resumes from the checkpoint in its folder, if there is one."""

import argparse
import datetime
import time
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import workload
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from gradpatch.comm.messages import Message
from gradpatch.engines.ddp.engine import engine_of

CHECKPOINT_EVERY = 10


def train(folder: Path) -> None:
    rank, checkpoint = dist.get_rank(), folder / "checkpoint.pt"
    module, optimizer = workload.build()
    first_step = 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, weights_only=True)
        module.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        first_step = saved["steps"]
    model = gradpatch.patch(DistributedDataParallel(module, bucket_cap_mb=0.1), expect_missing=["never_used.*"])

    start = time.perf_counter()
    for step in range(first_step, workload.STEPS):
        optimizer.zero_grad()
        model(step, rank).backward()
        optimizer.step()
        if rank == 0:
            if (step + 1) % CHECKPOINT_EVERY == 0:
                state = {"model": module.state_dict(), "optimizer": optimizer.state_dict(), "steps": step + 1}
                torch.save(state, folder / "partial.pt")
                (folder / "partial.pt").replace(checkpoint)
            (folder / f"done-{step + 1}").touch()
    step_ms = 1000 * (time.perf_counter() - start) / (workload.STEPS - first_step)

    result = {"weights": module.state_dict(), "first_step": first_step, "step_ms": step_ms, **probe_control(model)}
    torch.save(result, folder / f"result-{rank}.pt")


def probe_control(model: DistributedDataParallel) -> dict:
    control = engine_of(model).group.control
    start = time.perf_counter()
    for _ in range(5):
        ranks = np.ones(1, np.int64)
        control.sum(Message.USED_MAP, ranks)
    control_ms = 1000 * (time.perf_counter() - start) / 5
    return {"is_separate": control.is_separate, "ranks_counted": int(ranks[0]), "control_ms": control_ms}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("timeout", type=float, help="the process group's, in seconds")
    arguments = parser.parse_args()
    dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=arguments.timeout))
    try:
        train(arguments.folder)
    except Exception as error:
        (arguments.folder / f"error-{dist.get_rank()}.txt").write_text(f"{type(error).__name__}: {error}")
        raise
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
