"""Measure one step's time, traffic, operator calls and peak memory, in the same way for every contender."""

import ctypes
import re
import time
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

_M_MMAP_THRESHOLD = -3
_READS = (torch.ops.aten._local_scalar_dense, torch.ops.aten.nonzero, torch.ops.aten.equal)


def seconds_for(step, device):
    """Until the slowest rank has finished."""
    _settle(device)
    start = time.perf_counter()
    step()
    _settle(device)
    return time.perf_counter() - start


def _settle(device):
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    dist.barrier()


class Traffic(TorchDispatchMode):
    """Counts what Python or DDP's C++ reducer asks of torch: the bytes for a process group, operators, and reads.

    A read takes a tensor's values to the host, and on a GPU it would wait for the device.
    """

    def __init__(self):
        super().__init__()
        self.bytes = self.operators = self.reads = 0
        self._undo = ExitStack()

    def __enter__(self):
        for name in ("tolist", "numpy"):  # These two call no operator.
            self._undo.enter_context(mock.patch.object(torch.Tensor, name, self._counting(getattr(torch.Tensor, name))))
        return super().__enter__()

    def __exit__(self, *exception):
        self._undo.close()
        return super().__exit__(*exception)

    def _counting(self, method):
        def read(*args, **kwargs):
            self.reads += 1
            return method(*args, **kwargs)

        return read

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.operators += 1
        self.reads += operator.overloadpacket in _READS
        if operator.namespace == "c10d" and isinstance(args[0], list):
            self.bytes += sum(tensor.nbytes for tensor in args[0] if isinstance(tensor, torch.Tensor))
        return operator(*args, **(kwargs or {}))


class Memory:
    """The CUDA allocator's peak, or on Linux the process's peak resident size."""

    def __init__(self, device):
        self._device = device
        if device.type == "cpu":  # Freed tensors then leave the process at once, so its size follows what is live.
            self._libc = ctypes.CDLL(None)
            self._libc.mallopt(_M_MMAP_THRESHOLD, 16 * 1024)

    def restart(self):
        """Forget the peak so far, and return the present use."""
        if self._device.type == "cuda":
            torch.cuda.reset_peak_memory_stats(self._device)
        else:
            self._libc.malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")
        return self.peak()

    def peak(self):
        if self._device.type == "cuda":
            return torch.cuda.max_memory_allocated(self._device)
        return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
