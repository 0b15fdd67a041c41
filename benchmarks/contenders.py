"""gradpatch and torch's own options, each ready to take a step."""

import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from workloads import sampler_for

LINK_BYTES_PER_SECOND = 200e6
_FLAGS = {
    "find_unused": {"find_unused_parameters": True},
    "find_unused+views": {"find_unused_parameters": True, "gradient_as_bucket_view": True},
}


class Contender:
    def __init__(self, name, workload, device):
        torch.manual_seed(0)
        self.name = name
        module = workload.build().to(device)
        self.model = DistributedDataParallel(module, bucket_cap_mb=workload.bucket_cap_mb, **_FLAGS.get(name, {}))
        if name == "gradpatch":
            gradpatch.patch(self.model)
        if workload.slow_link:
            self.model.register_comm_hook(ThreadPoolExecutor(1), over_a_slow_link)

    def step(self, number):
        self.model.zero_grad()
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
