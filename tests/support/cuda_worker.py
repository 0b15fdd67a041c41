"""The body of the CUDA tests, started by torchrun as `-m support.cuda_worker BACKEND DEVICE`. DEVICE may be cpu."""

import copy
import datetime
import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from support.loops import CATALOGUE
from support.ranks import assert_replicas_equal
from support.reference import AVERAGES, SMALL_BUCKETS, Layers, Training, loss_of, one_head_each
from support.several_models import first_cut_off_on_some_ranks, pair, wrap_each

LOOPS = [
    "different_layers_in_different_orders",
    "large_heads_that_one_rank_alone_uses",
    "sparse_embedding",
    "channels_last",
    "shared_layer_delivers_ever_more_often",
    "accumulation_with_and_without_no_sync",
    "frozen_and_unfrozen",
    "dropped_batches",
    "skipped_forwards_with_buffers",
    "collective_in_backward",
]


def check_loops(device):
    torch.manual_seed(0)
    trainings = [CATALOGUE[name]() for name in LOOPS]
    trainings.append(Training(pair(), first_cut_off_on_some_ranks, wrap=wrap_each))
    for training in trainings:
        training.ranks, training.tolerance = dist.get_world_size(), 1e-8
        training.module.to(device)
        for average in AVERAGES:
            training.check_rank(dist.get_rank(), average)


def check_side_stream(device):
    """The nodes belong to the default stream, while forward and backward run on another."""

    def step(turn):
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            one_head_each(turn)
        torch.cuda.current_stream().wait_stream(side)

    training = Training(Layers("t a b c").to(device), step, ranks=dist.get_world_size(), ddp=SMALL_BUCKETS)
    training.check_rank(dist.get_rank(), "world")


def check_fp16_with_a_scaler(device):
    rank, size = dist.get_rank(), dist.get_world_size()
    module = Layers("t a b c").to(device)
    model = gradpatch.patch(DistributedDataParallel(module))
    plain = copy.deepcopy(module)
    optimizers = [torch.optim.SGD(one.parameters(), lr=0.1) for one in (module, plain)]
    scaler = torch.amp.GradScaler(device.type, init_scale=256.0)
    for step in range(6):
        for optimizer in optimizers:
            optimizer.zero_grad()
        with torch.autocast(device.type, dtype=torch.float16):
            loss = loss_of(model, "t" + "abc"[rank % 3], step)
        scaler.scale(loss * (float("inf") if (step, rank) == (3, size - 1) else 1)).backward()
        scaler.step(optimizers[0])
        scaler.update()
        if step != 3:
            (sum(loss_of(plain, "t" + "abc"[other % 3], step) for other in range(size)) / size).backward()
            optimizers[1].step()
    assert scaler.get_scale() == 128
    assert_replicas_equal(module)
    torch.testing.assert_close(module.state_dict(), plain.state_dict(), rtol=0, atol=2e-3)


def main(backend, device_type):
    device = torch.device("cpu")
    if device_type == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=90))
    check_loops(device)
    check_fp16_with_a_scaler(device)
    if device_type == "cuda":
        check_side_stream(device)
    dist.barrier()
    print("exact", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
