"""What looking at the gradients costs a settled run in the worst case, in which all of them are zeros for ever."""

import statistics
from functools import partial

import torch

import gradpatch
from cluster import on_ranks
from contenders import Contender
from gradpatch.learning import watch
from meters import seconds_for
from workloads import WORKLOADS, sampler_for

PAIRS = 16


def measure(rank, device, name):
    """One model takes each step twice. A great patience keeps up the looks, and a small one leaves them out."""
    model = Contender("gradpatch", WORKLOADS[name], device).model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6)

    def train(step):
        optimizer.zero_grad()
        (0 * model(sampler_for(rank, step)).mean()).backward()
        optimizer.step()

    def seconds(step, patience):
        gradpatch.patch(model, patience=patience, on_missing="ignore")
        return seconds_for(partial(train, step), device)

    for step in range(watch._CLOSE_LOOKS):
        seconds(step, 1)
    pairs = [{patience: seconds(step, patience) for patience in (1, 10**6)[:: step % 2 or -1]} for step in range(PAIRS)]
    extra = statistics.median(pair[10**6] - pair[1] for pair in pairs)
    plain = statistics.median(pair[1] for pair in pairs)
    share = extra / plain / watch._LOOK_EVERY
    return f"{name}: a look takes {1e3 * extra:.1f} ms and a step {1e3 * plain:.0f} ms, so it costs {share:.2%}"


if __name__ == "__main__":
    for workload in ("small_tensors", "language_model", "host_bound"):
        print(on_ranks(measure, workload), flush=True)
