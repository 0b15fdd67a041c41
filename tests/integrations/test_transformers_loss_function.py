"""Releases of transformers differ in whether they count the labels for a `compute_loss_func`."""

import warnings

import pytest
import torch
from torch import nn

pytest.importorskip("transformers")
from gradpatch.integrations.transformers import GradPatchCallback
from transformers import Trainer, TrainingArguments

from support.ranks import on_ranks


class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("may_count", [True, False])
def test_the_warning_against_correcting_twice_comes_only_with_a_count(tmp_path, may_count):
    class Uncounted(Trainer):
        def get_batch_samples(self, batches, number, *rest):
            return [next(batches) for _ in range(number)], None

    def work(rank):
        counts = []

        def loss(outputs, labels, num_items_in_batch=None):
            counts.append(num_items_in_batch)
            return outputs.sum()

        options = {"use_cpu": True, "ddp_backend": "gloo", "save_strategy": "no", "report_to": [], "max_steps": 2}
        arguments = TrainingArguments(
            tmp_path, average_tokens_across_devices=True, remove_unused_columns=False, **options
        )
        data = [{"x": torch.ones(2), "labels": torch.ones(1, dtype=torch.long)}] * 32
        callbacks = [GradPatchCallback(average="contributors")]
        kind = Trainer if may_count else Uncounted
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            kind(Net(2, 1), arguments, train_dataset=data, compute_loss_func=loss, callbacks=callbacks).train()
        assert sum("corrects twice" in str(one.message) for one in caught) == (counts[0] is not None)

    on_ranks(work)
