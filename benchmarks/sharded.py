"""Step time and peak memory under FSDP2, beside stock FSDP2."""

import gc
import statistics
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import gradpatch
from cluster import on_ranks
from meters import Memory, seconds_for
from workloads import WORKLOADS, TaskHeads, sampler_for

WARM_UP, MEMORY_STEPS = 4, 4


class EveryHead(TaskHeads):
    """What stock FSDP2 needs: a dummy pass through the other heads, times zero."""

    def forward(self, sampler):
        chosen, x = sampler.choice(self.heads), self.trunk(self.input(sampler))
        return sum(head(x) if head is chosen else 0 * head(x[:1]) for head in self.heads)


# The model as stock FSDP2 needs it, its units, the timed steps, and the target for the time.
CASES = {
    "language_model": (WORKLOADS["language_model"].build, lambda model: model.encoder.layers, 60, 1.03),
    "task_heads": (EveryHead, lambda model: model.heads, 10, 0.25),
}


def build(name, device, patched):
    torch.manual_seed(0)
    stock, units, *_ = CASES[name]
    model = (WORKLOADS[name].build if patched else stock)().to(device)
    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in [*units(model), model]:
        fully_shard(unit, mesh=mesh)
    return gradpatch.patch(model, on_missing="ignore") if patched else model


def step(model, number):
    model.zero_grad()
    model(sampler_for(dist.get_rank(), number)).square().mean().backward()


def time_ratios(rank, device, name):
    models = {patched: build(name, device, patched) for patched in (False, True)}
    pairs = [
        {one: seconds_for(partial(step, models[one], number), device) for one in (number % 2 > 0, number % 2 < 1)}
        for number in range(WARM_UP + CASES[name][2])
    ]
    return [pair[True] / pair[False] for pair in pairs[WARM_UP:]]


def peak_memory(rank, device, name):
    """Each alone. The first round pays for the libraries' own first use, and is thrown away."""
    memory, peaks = Memory(device), []
    for patched in (False, True, False, True):
        gc.collect()
        before, model, steps = memory.restart(), build(name, device, patched), []
        for number in range(MEMORY_STEPS):
            memory.restart()
            step(model, number)
            steps.append(memory.peak() - before)
        peaks.append(statistics.median(steps))
        del model
    return peaks[2:]


if __name__ == "__main__":
    run = partial(on_ranks, device="cuda" if torch.cuda.device_count() > 1 else "cpu")
    for case, (*_, target) in CASES.items():
        low, median, high = statistics.quantiles(run(time_ratios, case), n=4)
        stock_peak, our_peak = run(peak_memory, case)
        print(f"sharded {case}: {median:.3f} ({low:.2f} to {high:.2f}) x stock's time, target {target}", end="; ")
        print(f"peak memory {our_peak / 1e6:.0f} MB beside {stock_peak / 1e6:.0f}, target 1.05 x", flush=True)
