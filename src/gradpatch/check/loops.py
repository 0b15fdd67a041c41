"""The training loops that are checked. Each is described here, and `training.py` runs it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel

import gradpatch
from gradpatch.check import model as routes
from gradpatch.check.model import WIDTH, Centre, Route
from gradpatch.hooks import MaskedAverageState, masked_average_hook
from gradpatch.options import Average

NO_GPU = "needs a GPU"
_BF16, _FP16 = 2e-2, 3e-3  # The reference plays every rank on this one's device, which may round otherwise.


@dataclass(frozen=True)
class Loop:
    """One way to train. The defaults are a plain loop in which each rank uses one head of three."""

    name: str
    route: Route = routes.one_head
    average: Average = "world"
    earlier_passes: tuple[bool, ...] = ()  # Before a step's last pass: whether each runs under no_sync().
    set_to_none: bool = True
    autocast: torch.dtype | None = None
    scaler: bool = False  # One step then overflows on one rank.
    fused: bool = False
    drop: Callable[[nn.Module], object] | None = None  # What a rank does instead of backward, now and then.
    # A layer that needs the batches of all ranks: as one process has it, and as each rank has it.
    norms: tuple[Callable[[], nn.Module], Callable[[], nn.Module]] | None = None
    side_stream: bool = False  # DDP is built on one stream, as Lightning does, and the loop runs on another.
    sharding: dict[str, Any] | None = None  # The arguments of `fully_shard`, in place of DDP.
    patched: bool = True  # If not, the loss gets `safety_loss`.
    prepare: Callable[[Any], Any] = lambda wrapper: wrapper  # It returns the model to train.
    bucket_views: bool = False
    bucket_cap_mb: float = 0.006  # About one layer.
    tolerance: float = 1e-4  # Of a gradient's largest element.
    needs_gpu: bool = False
    patience: float = 1  # A multiple of the usual time limit.


def _compile(wrapper: DistributedDataParallel) -> Any:
    # On a CPU, inductor would need a C++ compiler and most of a minute.
    use_inductor = wrapper.device.type == "cuda" and _inductor_works(wrapper.device)
    return torch.compile(wrapper, backend="inductor" if use_inductor else "aot_eager")


def _inductor_works(device: torch.device) -> bool:
    """It needs triton, a C compiler, Python's headers and a recent GPU. That it lacks one is no fault of gradpatch."""
    try:
        torch.compile(lambda x: x.sin() + 1)(torch.ones(2, device=device))
    except Exception as error:
        warnings.warn(f"inductor cannot run here ({type(error).__name__}), so the check uses aot_eager.", stacklevel=1)
        return False
    return True


def _register(hook: Any, wrapper: DistributedDataParallel) -> DistributedDataParallel:
    wrapper.register_comm_hook(MaskedAverageState(wrapper) if hook is masked_average_hook else None, hook)
    return wrapper


LOOPS = [
    Loop("unused branch", routes.unused_branch),
    Loop("detached attention", routes.detached_attention),
    Loop("detector without positives", routes.boxes_or_none),
    Loop("missing edge types", routes.some_edge_types),
    Loop("no_grad in autocast", routes.no_grad_first, autocast=torch.bfloat16, tolerance=_BF16),
    Loop("mean over all ranks"),
    Loop("mean over contributors", average="contributors"),
    Loop("accumulation under no_sync", earlier_passes=(True, True)),
    Loop("accumulation without no_sync", average="contributors", earlier_passes=(False,), set_to_none=False),
    Loop("reentrant checkpointing", partial(routes.checkpointed, reentrant=True)),
    Loop("non-reentrant checkpointing", partial(routes.checkpointed, reentrant=False)),
    Loop("bucket views", routes.wide_now_and_then_twice, bucket_views=True),
    Loop("bucket views, zeroed", routes.wide_now_and_then_twice, bucket_views=True, set_to_none=False),
    Loop("sparse embedding", routes.embedded),
    Loop("dropped batch", drop=lambda model: gradpatch.backward(model, None), set_to_none=False),
    Loop("skipped backward", drop=lambda model: None),
    Loop("bf16", autocast=torch.bfloat16, tolerance=_BF16),
    Loop("fp16 with GradScaler", autocast=torch.float16, scaler=True, tolerance=_FP16),
    Loop("fused AdamW", fused=True),
    Loop("fused AdamW with GradScaler", autocast=torch.float16, scaler=True, fused=True, tolerance=_FP16),
    Loop("side stream", set_to_none=False, side_stream=True, needs_gpu=True),
    Loop("all-reduce comm hook", average="contributors", prepare=partial(_register, default_hooks.allreduce_hook)),
    Loop("fp16 comm hook", prepare=partial(_register, default_hooks.fp16_compress_hook), tolerance=2e-2),
    Loop(
        "masked_average_hook",
        average="contributors",
        earlier_passes=(False,),
        patched=False,
        prepare=partial(_register, masked_average_hook),
    ),
    Loop("collective in backward", norms=(Centre, partial(Centre, across_ranks=True)), tolerance=2e-3),
    Loop(
        "SyncBatchNorm",
        norms=(partial(nn.BatchNorm1d, WIDTH), partial(nn.SyncBatchNorm, WIDTH)),
        tolerance=2e-3,
        needs_gpu=True,
    ),
    Loop("torch.compile", prepare=_compile, bucket_cap_mb=25, tolerance=2e-3, patience=5),
    Loop("FSDP2: skipped units", routes.some_edge_types, sharding={}),
    Loop("FSDP2: contributors", average="contributors", earlier_passes=(False,), sharding={}),
    Loop("FSDP2: accumulation", earlier_passes=(True, True), sharding={"reshard_after_forward": False}),
    Loop("FSDP2: checkpointing", partial(routes.checkpointed, reentrant=False), sharding={}),
    Loop("FSDP2: dropped batch", drop=lambda model: gradpatch.backward(model, None), set_to_none=False, sharding={}),
]
