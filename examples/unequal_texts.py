"""Fine-tune a small language model on texts of very unequal length, with one batch of 8 split in three ways.

    pip install transformers
    python examples/unequal_texts.py

With `set_batch_weight`, all three splits give the same loss curve. Without it, each gives another.
"""

import argparse
import contextlib
import functools
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

import gradpatch
import launch

PRETRAINED = "distilbert/distilgpt2"
BATCH = 8
SPLITS = {"1 x 8": (1, 1), "2 x 4": (2, 1), "2 x 2 x 2": (2, 2)}  # Ranks, and passes of each.


def texts_of(step):
    """Mostly short replies, and now and then a long report."""
    choose = random.Random(step).choice
    towns, skies = ["Oslo", "Lima", "Cairo", "Perth"], ["rain", "sun", "fog", "snow"]

    def report():
        return " ".join(f"{choose(towns)} expects {choose(skies)} by {choose(range(12)) + 1}." for _ in range(7))

    return [report() if choose(range(4)) == 0 else choose(["No idea.", "Ask later.", "Yes."]) for _ in range(BATCH)]


def train(weighted, passes, steps, file, rank, stock):
    tokenizer = AutoTokenizer.from_pretrained(PRETRAINED, pad_token="<|endoftext|>")
    module = AutoModelForCausalLM.from_pretrained(PRETRAINED).eval()  # Dropout would differ between the splits.
    module.requires_grad_(False).transformer.h[-1].requires_grad_(True)
    model = gradpatch.patch(DistributedDataParallel(module))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    curve = torch.zeros(steps, 2, dtype=torch.float64)
    for step in range(steps):
        mine = texts_of(step)[rank :: dist.get_world_size()]
        for number in range(passes):
            batch = tokenizer(mine[number::passes], padding=True, return_tensors="pt")
            labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)
            tokens = labels[:, 1:].ne(-100).sum()
            with model.no_sync() if number < passes - 1 else contextlib.nullcontext():
                loss = model(**batch, labels=labels).loss
                if weighted:
                    gradpatch.set_batch_weight(model, tokens)
                (loss / passes).backward()
            curve[step] += torch.stack([loss.detach() * tokens, tokens])
        optimizer.step()
        optimizer.zero_grad()
    dist.all_reduce(curve)
    if rank == 0:
        np.save(file, (curve[:, 0] / curve[:, 1]).numpy())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--steps", type=int, default=6)
    steps = parser.parse_args().steps
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for weighted in (True, False):
            print(f"Loss per token in each step, {'with' if weighted else 'without'} set_batch_weight:", flush=True)
            curves, file = [], Path(folder, "curve.npy")
            for name, (ranks, passes) in SPLITS.items():
                if not launch.run(functools.partial(train, weighted, passes, steps, file), False, ranks):
                    sys.exit(1)
                curves.append(np.load(file))
                print(f"  {name:10}", *(f"{loss:.4f}" for loss in curves[-1]), flush=True)
            print(f"  The splits differ by {np.ptp(curves, axis=0).max():.1e}.", flush=True)


if __name__ == "__main__":
    main()
