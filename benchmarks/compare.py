"""Step time, traffic, operator calls and peak memory beside torch's own options, taking turns within one run."""

import argparse
import gc
import random
import statistics
import sys
import warnings
from collections import defaultdict
from functools import partial

import torch

from cluster import on_ranks
from contenders import Contender
from gradpatch import GradPatchWarning
from meters import Memory, Traffic, seconds_for
from workloads import WORKLOADS

WARM_UP, TRAFFIC_STEPS, MEMORY_STEPS = 8, 3, 5


def measure_all_steps(run, name, steps):
    """Bucket views get a run of their own, since two patched models in one process would have to take turns."""
    workload = WORKLOADS[name]
    races = [(*workload.peers, "gradpatch"), (workload.leanest, "gradpatch+views")]
    return [run(measure_steps, name, labels, steps) for labels in races]


def measure_steps(rank, device, name, labels, steps):
    workload = WORKLOADS[name]
    warnings.simplefilter("ignore", GradPatchWarning)
    contenders = [Contender(label, workload, device) for label in labels]
    results = {contender.name: defaultdict(list) for contender in contenders}
    order = random.Random(0)
    for step in range(WARM_UP + steps * workload.more_steps):
        for contender in order.sample(contenders, len(contenders)):
            seconds = seconds_for(partial(contender.step, step), device)
            results[contender.name]["seconds"] += [seconds] if step >= WARM_UP else []
    ours = contenders[-1]
    for step in range(TRAFFIC_STEPS):
        for contender in contenders:
            with Traffic() as traffic:
                contender.step(-step)
            for figure in ("bytes", "operators", "reads"):
                results[contender.name][figure].append(getattr(traffic, figure))
        results[ours.name]["used"].append(sum(p.nbytes for p in ours.model.parameters() if p.grad is not None))
        for peer in contenders[:-1]:
            torch.testing.assert_close(ours.gradients(), peer.gradients(), rtol=1e-4, atol=1e-6)
    return results


def measure_memory(rank, device, name):
    """Each contender alone. The first round pays for the libraries' own first use, and is thrown away."""
    workload, memory, peaks = WORKLOADS[name], Memory(device), {}
    for steps in (2, MEMORY_STEPS):
        for label in (workload.peers[0], "gradpatch", workload.leanest, "gradpatch+views"):
            gc.collect()
            before = memory.restart()
            contender, peaks[label] = Contender(label, workload, device), []
            for step in range(steps):
                memory.restart()
                contender.step(step)
                peaks[label].append(memory.peak() - before)
            del contender
    return peaks


def ratios_to_fastest(results):
    """Step by step, so that a machine whose speed drifts moves both sides alike."""
    *peers, ours = (result["seconds"] for result in results.values())
    return max(([a / b for a, b in zip(ours, theirs)] for theirs in peers), key=statistics.median)


def spread(values, unit, digits):
    low, middle, high = (quartile / unit for quartile in statistics.quantiles(values, n=4, method="inclusive"))
    return f"{middle:.{digits}f} ({low:.{digits}f} to {high:.{digits}f})"


def show(name, results, with_views, peaks):
    workload = WORKLOADS[name]
    ratio = spread(ratios_to_fastest(results), 1, 3)
    lean_ratio = spread(ratios_to_fastest(with_views), 1, 3)
    traffic = sum(results["gradpatch"]["bytes"]) / sum(results["gradpatch"]["used"])
    print(f"\n{name}: {ratio} x the fastest peer's time{f', target {workload.target}' if workload.target else ''}")
    print(f"  With bucket views on both sides, {lean_ratio}. Sends {traffic:.2f} x the used bytes; gradients agree.")
    print(f"  {'':19}{'step, ms':26}{'sent, MB':10}{'operators':11}{'host reads':12}peak memory, MB")
    for label, result in (results | with_views).items():
        sent, operators, reads = (statistics.median(result[figure]) for figure in ("bytes", "operators", "reads"))
        counts = f"{sent / 1e6:<10.1f}{operators:<11.0f}{reads:<12.0f}"
        peak = peaks.get(label)
        memory = f"{statistics.median(peak) / 1e6:.0f}, at most {max(peak) / 1e6:.0f}" if peak else ""
        print(f"  {label:19}{spread(result['seconds'], 1e-3, 1):26}{counts}{memory}", flush=True)


def draw(ratios, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 0.9 + 0.4 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    lows, middles, highs = zip(*(statistics.quantiles(values, n=4, method="inclusive") for values in ratios.values()))
    errors = [[m - low for m, low in zip(middles, lows)], [high - m for m, high in zip(middles, highs)]]
    bars = axes.barh(list(ratios), middles, xerr=errors, color="#3f7cac")
    axes.bar_label(bars, fmt="%.2f", label_type="center", color="white")
    axes.axvline(1, color="black", linewidth=0.8, linestyle="--")
    axes.invert_yaxis()
    axes.set_xlabel("Step time over the best stock option's (median and quartiles)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.device_count() else "cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--steps", type=int, default=30, help="timed steps for each contender")
    parser.add_argument("--chart", metavar="FILE", help="draw the time ratios into this image")
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"no workload {unknown.pop()!r}; choose from {', '.join(WORKLOADS)}")
    if options.device == "cpu" and sys.platform != "linux":
        parser.error("measuring CPU memory needs Linux")
    print(f"torch {torch.__version__}, {options.ranks} ranks on {options.device}. Medians, with quartiles in brackets.")
    run, ratios = partial(on_ranks, ranks=options.ranks, device=options.device), {}
    for name in options.workloads or WORKLOADS:
        results, with_views = measure_all_steps(run, name, options.steps)
        show(name, results, with_views, run(measure_memory, name))
        ratios[name] = ratios_to_fastest(results)
    if options.chart:
        draw(ratios, options.chart)


if __name__ == "__main__":
    main()
