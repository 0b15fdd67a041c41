"""Runs one loop on this rank, and holds each step against the reference."""

import contextlib
import time
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from gradpatch._torch.cuda import delay_stream
from gradpatch._torch.fsdp import as_computed
from gradpatch.check.loops import Loop
from gradpatch.check.model import Net
from gradpatch.check.reference import LOSS_SCALE, Reference, Turn, autocast, build, optimizer_for

STEPS = 10  # The buckets are planned anew after 1, 2, 4 and 8.
_DELAY_SECONDS = 0.004


def find_faults(loop: Loop, device: torch.device) -> list[str]:
    """What went wrong on this rank. The loop goes on after a wrong value, so that the ranks stay in step."""
    with _on_side_stream(loop):
        training = _Training(loop, device)
    with _on_side_stream(loop):
        faults = [f"step {step}: {fault}" for step in range(STEPS) for fault in training.step(step)]
        return faults + ([] if _replicas_are_equal(training.net) else ["the replicas have drifted apart"])


class _Training:
    """A model on this rank, beside its reference."""

    def __init__(self, loop: Loop, device: torch.device) -> None:
        self._loop, self._device = loop, device
        self._reference = Reference(loop, device, dist.get_world_size())
        self.net = build(loop, device, distributed=True)
        self.net.table.requires_grad_(loop.patched)  # Stock DDP cannot reduce a sparse gradient on NCCL.
        self._wrapper: Any = _wrapped(self.net, loop, device)
        if loop.patched:
            gradpatch.patch(self._wrapper, average=loop.average, on_missing="ignore", compare_every=4)
        self._model = loop.prepare(self._wrapper)
        self._optimizer = optimizer_for(self.net, loop, distributed=True)
        self._scaler = torch.amp.GradScaler(device.type, LOSS_SCALE, enabled=loop.scaler)

    def step(self, step: int) -> list[str]:
        wanted = self._reference.gradients(step)
        self._optimizer.zero_grad(set_to_none=self._loop.set_to_none)
        with self._late_if(step % 2 == 1 and step // 2 % dist.get_world_size() == dist.get_rank()):
            for number, is_local in enumerate([*self._loop.earlier_passes, False]):
                with self._no_sync() if is_local else contextlib.nullcontext():
                    self._run_pass(Turn(self._loop, step, number, dist.get_rank()))
        # The copies are queued at once, as the optimizer's kernels would be. A rank that joins late has none yet.
        found = self._gradients()
        self._scaler.step(self._optimizer)
        found = self._gradients() if self._loop.drop else found
        self._scaler.update()
        faults = [] if self._scaler.get_scale() in (1, LOSS_SCALE / (1 if wanted else 2)) else ["wrong loss scale"]
        self._scaler.update(LOSS_SCALE)
        if wanted is not None:
            faults += self._differences("the gradient of", found, wanted)
            self._reference.step(found)
        ours, theirs = list(map(_whole, self.net.parameters())), list(self._reference.net.parameters())
        faults += self._differences("the weight", [*ours], [*theirs])
        with torch.no_grad():  # Half precision would magnify a difference in the last bit.
            for mine, other in zip(ours, theirs):
                other.copy_(mine)
        return faults

    def _run_pass(self, turn: Turn) -> None:
        loop = self._loop
        with autocast(loop, self._device, cache=True):
            loss = self._model(loop.route, turn.batch(self._device), turn.choice)
        if loop.drop is not None and turn.is_dropped:
            loop.drop(self._model)
            return
        loss = loss if loop.patched else loss + gradpatch.safety_loss(self.net)
        self._scaler.scale(loss * torch.inf if turn.overflows else loss).backward()

    def _gradients(self) -> list[Tensor | None]:
        return [None if parameter.grad is None else _whole(parameter.grad) for parameter in self.net.parameters()]

    @contextlib.contextmanager
    def _no_sync(self) -> Iterator[None]:
        if self._loop.sharding is None:
            with self._wrapper.no_sync():
                yield
        else:
            self._wrapper.set_requires_gradient_sync(False)
            yield
            self._wrapper.set_requires_gradient_sync(True)

    @contextlib.contextmanager
    def _late_if(self, late: bool) -> Iterator[None]:
        """Hold up each gradient on this rank. A stream that fails to wait, here or on a peer, then reads too early."""

        def hold_up(gradient: Tensor) -> None:
            delay_stream(_DELAY_SECONDS) if self._device.type == "cuda" else time.sleep(_DELAY_SECONDS)

        wholes = as_computed(self.net)
        trained = [
            wholes.get(id(parameter), parameter) for parameter in self.net.parameters() if parameter.requires_grad
        ]
        handles = [parameter.register_hook(hold_up) for parameter in trained if late]
        yield
        for handle in handles:
            handle.remove()

    def _differences(self, what: str, found: list[Tensor | None], wanted: list[Tensor | None]) -> list[str]:
        scale = max((float(tensor.detach().abs().max()) for tensor in wanted if tensor is not None), default=0)
        faults = []
        for (name, _), got, want in zip(self.net.named_parameters(), found, wanted):
            if want is None and got is not None and not self._loop.patched:
                want = torch.zeros_like(got)  # That is what safety_loss gives.
            if got is None or want is None:
                faults += [] if got is want else [f"{what} {name} {'is' if got is None else 'is not'} None"]
            elif not (error := float((got.to_dense() - want).detach().abs().max())) <= self._loop.tolerance * scale:
                faults.append(f"{what} {name} is off by {error:.3g}, beside values of up to {scale:.3g}")
        return faults


def _wrapped(net: Net, loop: Loop, device: torch.device) -> nn.Module:
    if loop.sharding is None:
        return DistributedDataParallel(net, bucket_cap_mb=loop.bucket_cap_mb, gradient_as_bucket_view=loop.bucket_views)
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard  # An older torch has none.

    mesh = init_device_mesh(device.type, (dist.get_world_size(),))
    for unit in [net.trunk, net.gate, net.dead, *net.heads, net]:
        sharded: Any = fully_shard(unit, mesh=mesh, **loop.sharding)
        sharded.set_force_sum_reduction_for_comms(device.type == "cpu")  # On torch 2.8, gloo cannot average.
    return net


def _whole(tensor: Any) -> Tensor:
    """A copy, gathered from the ranks if it is sharded."""
    return tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach().clone()


@contextlib.contextmanager
def _on_side_stream(loop: Loop) -> Iterator[None]:
    if not loop.side_stream:
        yield
        return
    (side := torch.cuda.Stream()).wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        yield
    torch.cuda.current_stream().wait_stream(side)


def _replicas_are_equal(net: nn.Module) -> bool:
    mine = nn.utils.parameters_to_vector(map(_whole, net.parameters()))
    dist.broadcast(first := mine.clone(), 0)
    return torch.equal(mine, first)
