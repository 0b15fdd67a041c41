"""What is saved of a patched model must load where gradpatch is not installed."""

import io
import sys

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from gradpatch import autocast
from support.ranks import on_ranks
from support.sharding import needs_fsdp2, shard


def forget_gradpatch():
    for name in [name for name in sys.modules if name.partition(".")[0] == "gradpatch"]:
        sys.modules[name] = None
    with pytest.raises(ImportError):
        __import__("gradpatch.engines")


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def loaded(data):
    assert b"gradpatch" not in data
    return torch.load(io.BytesIO(data), weights_only=False)


def trained(model):
    optimizer = torch.optim.AdamW(model.parameters())
    gradpatch.set_batch_weight(model, 2)
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(torch.randn(3, 2)).float().sum()
    loss.backward()
    optimizer.step()
    return optimizer


@pytest.mark.parametrize("protected", [False, True], ids=["", "with autocast's cache switched off"])
def test_a_wrapper_and_its_module_load_and_train_as_stock(monkeypatch, protected):
    monkeypatch.setattr(autocast, "cache_drops_gradients", lambda: protected)

    def save(rank):
        net = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
        model = gradpatch.patch(DistributedDataParallel(net, find_unused_parameters=True))
        alone = gradpatch.patch(nn.Linear(2, 1))
        optimizers = trained(model), trained(alone)
        model(torch.randn(3, 2))  # A backward is still due.
        return saved((model, alone, optimizers))

    def load(rank):
        forget_gradpatch()
        model, alone, _ = loaded(files[rank])
        model.zero_grad()
        ((rank + 1) * model(torch.randn(3, 2)).sum() + alone(torch.ones(2))).backward()
        return model.find_unused_parameters, model.module[1].bias.grad.item()

    files = on_ranks(save)
    assert on_ranks(load) == [(True, 4.5)] * 2


@needs_fsdp2
def test_the_state_of_a_sharded_model():
    """torch cannot pickle the sharded module itself."""

    def work(rank):
        net = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
        optimizer = trained(gradpatch.patch(shard(net, list(net))))
        data = saved((net.state_dict(), list(net.parameters()), optimizer.state_dict()))
        forget_gradpatch()
        assert torch.equal(loaded(data)[0]["0.weight"].to_local(), net[0].weight.to_local())

    on_ranks(work)
