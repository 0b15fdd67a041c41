"""gradpatch and torch's own options, each ready to take a step."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from workloads import sampler_for

LINK_BYTES_PER_SECOND = 200e6
_FLAGS = {"find_unused": "find_unused_parameters", "views": "gradient_as_bucket_view"}


class Contender:
    def __init__(self, name, workload, device):
        torch.manual_seed(0)
        self.name, self._workload = name, workload
        flags = {_FLAGS[part]: True for part in name.split("+") if part in _FLAGS}
        module = workload.build().to(device)
        self.model = DistributedDataParallel(module, bucket_cap_mb=workload.bucket_cap_mb, **flags)
        if name.startswith("gradpatch"):
            gradpatch.patch(self.model)
        if workload.slow_link:
            self.model.register_comm_hook(ThreadPoolExecutor(1), over_a_slow_link)

    def step(self, number):
        self.model.zero_grad(set_to_none=self._workload.set_to_none)
        for _ in range(self._workload.passes - 1):
            with self.model.no_sync():
                self._pass(number)
        self._pass(number)

    def _pass(self, number):
        loss = self.model(sampler_for(dist.get_rank(), number)).square().mean()
        if self.name == "zero_loss":
            loss = loss + 0 * sum(parameter.sum() for parameter in self.model.parameters())
        loss.backward()

    def gradients(self):
        return [torch.zeros_like(p) if p.grad is None else p.grad for p in self.model.parameters()]


def over_a_slow_link(wire, bucket):
    """The real all-reduce, with its result held back for as long as one wire would need."""
    buffer = bucket.buffer().div_(dist.get_world_size())
    work = dist.all_reduce(buffer, async_op=True)
    arrived = torch.futures.Future(devices=[buffer.device] if buffer.is_cuda else None)

    def carry():
        time.sleep(buffer.nbytes / LINK_BYTES_PER_SECOND)
        work.wait()
        arrived.set_result(buffer)

    wire.submit(carry)
    return arrived
