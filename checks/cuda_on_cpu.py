"""Let tests that were written for one GPU per rank run on the CPU. It tests their logic, and nothing about CUDA."""

import functools
from types import ModuleType

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode


def lift_gpu_skips() -> None:
    """Call this before the tests are imported, which is when their decorators are applied."""
    from torch.testing._internal import common_distributed

    common_distributed.skip_if_no_gpu = lambda test: test
    common_distributed.skip_if_lt_x_gpu = lambda *args, **kwargs: lambda test: test


def fit_to_cpu(tests: ModuleType) -> None:
    """Give each rank a GPU's number, and crop the images of the join() test, which take a CPU many minutes."""
    tests.init_multigpu_helper = lambda world_size, backend: {rank: [rank] for rank in range(world_size)}
    uneven_input = tests.DDPUnevenTestInput

    def cropped_input(*, inp, **fields):
        is_image = isinstance(inp, torch.Tensor) and inp.dim() == 4
        return uneven_input(inp=inp[..., :16, :16] if is_image else inp, **fields)

    tests.DDPUnevenTestInput = cropped_input


def redirect_to_cpu() -> None:
    """For the rest of this process's life."""
    construct = DistributedDataParallel.__init__

    @functools.wraps(construct)
    def construct_on_cpu(self, module, device_ids=None, output_device=None, *args, **kwargs):
        construct(self, module, None, None, *args, **kwargs)

    DistributedDataParallel.__init__ = construct_on_cpu
    for name in ("set_device", "synchronize", "_lazy_init"):
        setattr(torch.cuda, name, lambda *args, **kwargs: None)  # One each: dynamo tells them apart by identity.
    torch.cuda.current_device = lambda: 0
    # SyncBatchNorm has no CPU kernels. A local one fails the tests of its statistics, and lets the others go on.
    DistributedDataParallel._passing_sync_batchnorm_handle = lambda *args: None
    torch.nn.SyncBatchNorm.forward = torch.nn.BatchNorm1d.forward
    _CpuForCuda().__enter__()


class _CpuForCuda(TorchFunctionMode):
    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if func is torch.Tensor.cuda:
            return args[0]
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if func in (torch.Tensor.to, torch._C._nn._parse_to):
            args = tuple(map(_on_cpu, args))
        return func(*args, **kwargs)


def _on_cpu(value: object) -> object:
    names_gpu = type(value) is int or (isinstance(value, (str, torch.device)) and str(value).startswith("cuda"))
    return "cpu" if names_gpu else value
