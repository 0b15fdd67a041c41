"""FSDP2 with a real architecture, and through each framework as far as that goes on a CPU."""

import pytest
import torch
from torch.utils.data import DataLoader

pytest.importorskip("lightning")
pytest.importorskip("peft")
import lightning
from accelerate import Accelerator, DistributedType, PartialState
from gradpatch.integrations import lightning as for_lightning
from gradpatch.integrations import transformers as for_transformers
from gradpatch.integrations.accelerate import GradPatchPlugin
from transformers import Trainer, TrainingArguments

import gradpatch
from support.architectures import llava, llava_batch
from support.one_process import Branching, assert_exact, batch_of, sgd, step, trained
from support.ranks import on_ranks, whole
from support.sharding import needs_fsdp2, shard

pytestmark = [pytest.mark.slow, needs_fsdp2]
DROPPED = {(0, 0), (1, 3), (0, 4), (1, 4), (0, 5), (1, 5), (0, 7), (1, 7)}


def weights(model):
    return torch.cat([whole(parameter.detach()).flatten() for parameter in model.parameters()])


def shard_branches(net):
    return shard(net, [net.trunk, *net.heads, net.idle])


@pytest.mark.parametrize(("average", "reentrant"), [("world", False), ("contributors", True)])
def test_llava_with_text_only_batches(average, reentrant):
    def work(rank):
        model = llava(reentrant)
        tower = [part for part in model.model.vision_tower.modules() if type(part).__name__ == "CLIPEncoderLayer"]
        units = [
            *tower,
            model.model.multi_modal_projector,
            *model.model.language_model.layers,
        ]
        optimizer = sgd(gradpatch.patch(shard(model, units), average=average).parameters())
        for index in range(4):
            model(**llava_batch(rank, index)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return weights(model)

    optimizer = sgd((alone := llava()).parameters())
    for index in range(4):
        step(optimizer, lambda rank, index: alone(**llava_batch(rank, index)).loss, [index], average)
    assert_exact(on_ranks(work), weights(alone))


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = Branching()

    def configure_model(self):
        shard_branches(self.net)

    def training_step(self, index):
        return None if (self.global_rank, index) in DROPPED else self.net(*batch_of(self.global_rank, index))

    def configure_optimizers(self):
        return sgd(self.parameters())


def test_lightnings_model_parallel_strategy():
    from lightning.pytorch.strategies import ModelParallelStrategy  # New in Lightning 2.3.

    def work(rank):
        quiet = {
            "logger": False,
            "enable_checkpointing": False,
            "enable_progress_bar": False,
            "enable_model_summary": False,
        }
        callback, strategy = for_lightning.GradPatchCallback(), ModelParallelStrategy(2, 1)
        options = {"max_epochs": 1, "accumulate_grad_batches": 2, "use_distributed_sampler": False, **quiet}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy=strategy, callbacks=[callback], **options)
        trainer.fit(module := Module(), DataLoader(list(range(8)), batch_size=None))
        assert callback.report().missing == ["idle.weight", "idle.bias"] and not gradpatch.status(module).patched
        return weights(module)

    assert_exact(on_ranks(work), trained(8, accumulate=2, dropped=DROPPED))


def sharding_on_cpu(accelerator, monkeypatch):
    """Accelerate shards only on an accelerator. This sets it up as for one, and does the sharding in its place."""
    from accelerate import FullyShardedDataParallelPlugin

    def prepare(*objects):
        for model in (one for one in objects if isinstance(one, Branching)):
            accelerator._models.append(shard_branches(model))
        return tuple(one if isinstance(one, Branching) else accelerator._prepare_one(one, True) for one in objects)

    accelerator.state.distributed_type = PartialState().distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(fsdp_version=2)
    monkeypatch.setattr(accelerator, "_prepare_fsdp2", prepare)


def test_accelerate(monkeypatch):
    def work(rank):
        accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
        sharding_on_cpu(accelerator, monkeypatch)
        GradPatchPlugin().attach(accelerator)
        model, _ = accelerator.prepare(net := Branching(), sgd(net.parameters()))
        optimizer = sgd(model.parameters())
        for index in range(8):
            with accelerator.accumulate(model):
                accelerator.backward(None if (rank, index) in DROPPED else model(*batch_of(rank, index)))
            if index % 2:
                optimizer.step()
                optimizer.zero_grad()
        return weights(model)

    assert_exact(on_ranks(work), trained(8, accumulate=2, dropped=DROPPED))


def test_the_trainers_callback_patches_a_model_that_is_sharded(tmp_path, monkeypatch):
    def work(rank):
        callback = for_transformers.GradPatchCallback()
        trainer = Trainer(Branching(), TrainingArguments(tmp_path, use_cpu=True, ddp_backend="gloo", report_to=[]))
        sharding_on_cpu(trainer.accelerator, monkeypatch)
        trainer.is_fsdp_enabled, trainer.model_wrapped = True, shard_branches(trainer.model)

        def begin(self):
            callback.on_train_begin(self.args, self.state, self.control)

        begin(trainer)
        optimizer = sgd(trainer.model.parameters())
        for index in range(8):
            trainer.accelerator.backward(None if (rank, index) in DROPPED else trainer.model(*batch_of(rank, index)))
            optimizer.step()
            optimizer.zero_grad()
        return weights(trainer.model)

    assert_exact(on_ranks(work), trained(8, dropped=DROPPED))
