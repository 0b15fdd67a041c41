"""What comparing the replicas costs at the default `compare_every`, as a share of a training step."""

import statistics
from functools import partial

import torch

import gradpatch
from cluster import on_ranks
from contenders import Contender
from gradpatch.options import Options
from meters import seconds_for
from workloads import WORKLOADS

WARM_UP, PAIRS = 6, 24


def measure(rank, device, name):
    """One model takes each step twice: once with a comparison, and once without."""
    contender = Contender("gradpatch", WORKLOADS[name], device)
    optimizer = torch.optim.AdamW(contender.model.parameters(), lr=1e-6)

    def train(step):
        contender.step(step)
        optimizer.step()

    def seconds(step, compare_every):
        gradpatch.patch(contender.model, compare_every=compare_every, on_missing="ignore")
        return seconds_for(partial(train, step), device)

    pairs = [{every: seconds(step, every) for every in (step % 2, 1 - step % 2)} for step in range(WARM_UP + PAIRS)]
    extra = statistics.median(pair[1] - pair[0] for pair in pairs[WARM_UP:])
    plain = statistics.median(pair[0] for pair in pairs[WARM_UP:])
    share = extra / plain / Options.compare_every
    return f"{name}: a comparison takes {1e3 * extra:.1f} ms and a step {1e3 * plain:.0f} ms, so it costs {share:.2%}"


if __name__ == "__main__":
    for workload in WORKLOADS:
        if not WORKLOADS[workload].slow_link and WORKLOADS[workload].more_steps == 1:
            print(on_ranks(measure, workload), flush=True)
