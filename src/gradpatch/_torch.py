"""Every use of private torch API, each with its reason. `require_known_torch` checks that they all exist."""

import contextlib
import datetime
import functools
import inspect
import operator
import sys
import traceback
from collections.abc import Callable, Iterable, Sequence
from types import FrameType, SimpleNamespace
from typing import Any, Protocol, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode

from gradpatch.errors import GradPatchError

Function = TypeVar("Function", bound=Callable[..., Any])

_NEEDED = (
    "_C._current_autograd_node",
    "_C._current_graph_task_id",
    "_C._storage_Use_Count",
    "_C._will_engine_execute_node",
    "_disable_dynamo",
    "_foreach_copy_",
    "autograd.Variable._execution_engine.queue_callback",
    "autograd._is_checkpoint_valid",
)
_NEEDED_FOR_DDP = (
    "distributed.Logger._set_comm_hook_name",
    "distributed.ProcessGroup._get_backend",
    "distributed.Reducer._get_zeros_like_grad_buckets",
    "distributed.Reducer._rebuild_buckets",
    "distributed.Reducer._remove_autograd_hooks",
    "distributed.Reducer.prepare_for_backward",
    "distributed.distributed_c10d._get_process_group_store",
    "distributed.distributed_c10d._world.pg_map",
    "nn.parallel.DistributedDataParallel._build_params_for_reducer",
    "nn.parallel.DistributedDataParallel._check_sync_bufs_pre_fwd",
    "nn.parallel.DistributedDataParallel._ddp_init_helper",
    "nn.parallel.DistributedDataParallel._match_all_reduce_for_bwd_pass",
    "nn.parallel.DistributedDataParallel._post_forward",
    "nn.parallel.DistributedDataParallel._pre_forward",
    "nn.parallel.DistributedDataParallel._sync_buffers",
)
_NEEDED_ON_WRAPPER = ("reducer", "logger", "bucket_bytes_cap", "_module_parameters", "_join_config")


def require_known_torch(wrapper: DistributedDataParallel | None = None, constructed: bool = True) -> None:
    """Refuse a torch whose internals have moved, before anything is changed."""
    wanted: list[tuple[object, str]] = [(torch, path) for path in _NEEDED]
    if wrapper is not None:
        wanted += [(torch, path) for path in _NEEDED_FOR_DDP]
        wanted += [(wrapper, name) for name in _NEEDED_ON_WRAPPER if constructed]
    for owner, path in wanted:
        try:
            operator.attrgetter(path)(owner)
        except AttributeError:
            raise GradPatchError(
                f"gradpatch does not recognise the internals of torch {torch.__version__}: {path} is missing. "
                "Upgrade gradpatch, or use gradpatch.safety_loss, which needs only torch's public API."
            ) from None


# The autograd engine. No public API says which backward is running or where it will go.

NO_TASK = -1


# The id of the running backward, or NO_TASK. A reentrant checkpoint's inner backward has its own.
# Bound directly, since every parameter's hook calls it.
current_task: Callable[[], int] = getattr(torch._C, "_current_graph_task_id", lambda: NO_TASK)


def current_node() -> Any:
    """In a final callback: the node whose inner backward has ended, or None after the outermost one."""
    return torch._C._current_autograd_node()


def after_current_task(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def will_execute(nodes: Sequence[Any]) -> list[bool]:
    """Which nodes the running backward reaches. It cannot see into reentrant checkpoints."""
    reaches = torch._C._will_engine_execute_node  # type: ignore[attr-defined]
    return [node is not None and reaches(node) for node in nodes]


def accumulates_everywhere() -> bool:
    """False under `torch.autograd.grad` and `backward(inputs=...)`."""
    return bool(torch.autograd._is_checkpoint_valid())


def never_compiled(function: Function) -> Function:
    """Like `torch.compiler.disable`, but it leaves the slow import of dynamo until the first call."""
    return cast(Function, torch._disable_dynamo(function))


def skip_when_compiling(function: Callable[..., Any]) -> None:
    """Cheaper than `never_compiled`, as it adds no wrapper, but it does not cover what `function` calls."""
    from torch._dynamo.decorators import skip

    skip(function)


def compiler_is_loaded() -> bool:
    """Nothing can have been compiled before that, and asking the compiler itself would import it."""
    return "torch._dynamo" in sys.modules


def compiled_autograd_is_on() -> bool:
    from torch._dynamo import compiled_autograd, config

    running = getattr(compiled_autograd, "in_compiled_autograd_region", False)
    return bool(running or compiled_autograd.compiled_autograd_enabled or getattr(config, "compiled_autograd", False))


# Tensors and modules


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """One call, and on CUDA one kernel, for many copies."""
    if targets:
        torch._foreach_copy_(targets, sources)


def storage_users(tensor: Tensor) -> int:
    """Grows with each tensor that shares this one's memory, so it tells whether a user still holds a gradient."""
    return int(torch._C._storage_Use_Count(tensor.untyped_storage()._cdata))


version_of: Callable[[Tensor], int] = operator.attrgetter("_version")  # It grows with each change in place.


def base_of(tensor: Tensor) -> Tensor | None:
    """The tensor that this one is a view of. Changing a view in place routes its gradient straight there."""
    return tensor._base


def member_tables(module: nn.Module) -> list[Any]:
    """The live dicts of parameters and children. Reading them is ten times cheaper than `parameters()`."""
    tables = (table for part in module.modules() for table in (part._parameters, part._modules))
    return [table for table in tables if isinstance(table, dict)]  # TorchScript's are not, and cannot grow.


def uncompiled(module: nn.Module) -> nn.Module:
    """The module inside `torch.compile`'s wrapper."""
    inner = dict(module.named_children()).get(COMPILED_ATTRIBUTE)
    return module if inner is None else uncompiled(inner)


def steps_in_backward(parameter: Tensor) -> bool:
    return hasattr(parameter, "_in_backward_optimizers")


# Tracing, for the causes of missing gradients

# The attributes under which torch.compile, checkpoint_wrapper and Fabric keep the module that they wrap.
COMPILED_ATTRIBUTE = "_orig_mod"
WRAPPER_ATTRIBUTES = (COMPILED_ATTRIBUTE, "_checkpoint_wrapped_module", "_forward_module")

# The function through which no_grad, enable_grad and set_grad_enabled reach a TorchFunctionMode.
GRAD_MODE_SWITCH = "_set_grad_enabled"

# Autograd nodes that carry many tensors side by side, each output depending on one input only.
SIDE_BY_SIDE_NODES = ("_DDPSinkBackward", "BackwardHookFunctionBackward")


def is_compiled(module: nn.Module) -> bool:
    """Whether this is `torch.compile`'s wrapper, or has had `compile()` called on it."""
    return COMPILED_ATTRIBUTE in module._modules or module.__dict__.get("_compiled_call_impl") is not None


def compilations() -> int:
    """How often dynamo has compiled a frame. Nothing on a module shows that it is compiled from outside."""
    return sum(getattr(sys.modules.get("torch._dynamo.convert_frame"), "FRAME_COMPILE_COUNTER", {}).values())


def before_compiling(callback: Callable[[], None]) -> Callable[[], None]:
    """Call back before dynamo reads a frame, and with it the global hooks. Returns what undoes this."""
    from torch._dynamo import callback_handler

    def on_start(*ignored: Any) -> None:
        callback()

    def undo() -> None:
        if on_start in callback_handler.start_callbacks:  # torch.compiler.reset() drops them all.
            callback_handler.remove_start_callback(on_start)

    callback_handler.register_start_callback(on_start)
    return undo


def is_innermost_mode(mode: TorchFunctionMode) -> bool:
    return torch.overrides._get_current_function_mode() is mode


def leave_mode(mode: TorchFunctionMode) -> None:
    """Take `mode` off this thread's stack, if it is there. `__exit__` would pop whichever mode is on top."""
    stack = torch.overrides._get_current_function_mode_stack()
    if mode in stack:
        above = stack[stack.index(mode) + 1 :]
        for _ in range(len(above) + 1):
            torch.overrides._pop_mode()
        for other in above:
            torch.overrides._push_mode(other)


def running_module_calls() -> list[FrameType]:
    """The module calls on this thread's stack, innermost first. No hook runs after a KeyboardInterrupt."""
    call = nn.Module._call_impl.__code__
    return [frame for frame, _ in traceback.walk_stack(inspect.currentframe()) if frame.f_code is call]


def keywords_of_module_call() -> dict[str, Any]:
    """For a global forward pre-hook, which is given only the positional arguments."""
    return dict(running_module_calls()[0].f_locals["kwargs"])


def in_function_forward() -> bool:
    """`autograd.Function` switches forward-mode gradients off as well, which tells it from `no_grad`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def function_behind(node: Any) -> type | None:
    """The `autograd.Function` that made this node, if one did."""
    return getattr(type(node), "_forward_cls", None)


# Process groups


def _backend(group: dist.ProcessGroup, device: torch.device) -> Any:
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.


def collective_counters(groups: Iterable[dist.ProcessGroup], device: torch.device) -> list[Callable[[], int]]:
    """For each group whose backend counts them, a function that says how many collectives it has started."""
    counters = []
    for group in groups:
        with contextlib.suppress(AttributeError, RuntimeError):
            counter = _backend(group, device)._get_sequence_number_for_group
            counter()
            counters.append(counter)
    return counters


def live_groups() -> list[dist.ProcessGroup]:
    """Every process group of this process that has not been destroyed."""
    return list(dist.distributed_c10d._world.pg_map)


def group_timeout(group: dist.ProcessGroup, device: torch.device) -> datetime.timedelta:
    try:
        return cast(datetime.timedelta, _backend(group, device).options._timeout)
    except (AttributeError, RuntimeError):
        return dist.default_pg_timeout


def connect_gloo(group: dist.ProcessGroup, prefix: str, timeout: datetime.timedelta) -> Any:
    """A gloo twin of `group`. `new_group` would need every rank of the job to call it, in the same order."""
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_process_group_store(group))
    return dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)


# DistributedDataParallel


class ReducerClient(Protocol):
    """What takes over the duties of a parked reducer."""

    def arm(self) -> None: ...
    def shadow_peers(self) -> None: ...
    def comm_hook_registered(self, name: str) -> None: ...
    def wait_at_synchronisation(self, futures: list[Any]) -> None: ...


@functools.cache
def _parked_classes() -> tuple[type, type]:
    """Subclasses, because `register_comm_hook` hands the reducer to C++. Built late: some torches lack them."""

    class ParkedReducer(dist.Reducer):
        client: ReducerClient

        @never_compiled
        def prepare_for_backward(self, output: list[Tensor]) -> None:
            self.client.arm()  # DDP's forward calls this, and so do Lightning and Accelerate.

        def _get_zeros_like_grad_buckets(self) -> list[Any]:
            self.client.shadow_peers()  # Under join(), a finished rank does its share here.
            return []

        def _install_post_backward_futures(self, futures: list[Any]) -> None:
            self.client.wait_at_synchronisation(futures)

        def _rebuild_buckets(self) -> bool:
            return False

        def _idle(self, *ignored: Any) -> None:
            """The real methods would start or expect collectives."""

        prepare_for_forward = _push_all_rebuilt_params = _set_static_graph = _delay_all_reduce = _idle

    class ParkedLogger(dist.Logger):
        client: ReducerClient
        earlier: Any

        def _get_ddp_logging_data(self) -> Any:
            now = super()._get_ddp_logging_data()  # type: ignore[misc]
            strings, numbers = {**self.earlier.strs_map, **now.strs_map}, {**now.ints_map, **self.earlier.ints_map}
            return SimpleNamespace(strs_map=strings, ints_map=numbers)

        def _set_comm_hook_name(self, comm_hook: str) -> None:
            super()._set_comm_hook_name(comm_hook)
            self.client.comm_hook_registered(comm_hook)  # The only trace that a C++ hook leaves.

        def set_runtime_stats_and_log(self) -> None:
            """There are no timings to collect."""

    return ParkedReducer, ParkedLogger


def park_reducer(wrapper: Any, client: ReducerClient) -> None:
    """Free DDP's buckets and route its calls to `client`, which lives as long as the wrapper does.

    DDP leaves its reducer out of copies and pickles, so those come out as stock DDP.
    """
    hook_name = comm_hook_name(wrapper)
    reducer_class, logger_class = _parked_classes()
    placeholder = torch.zeros(1, device=wrapper.device, requires_grad=True)
    with torch.enable_grad():
        reducer = reducer_class([placeholder], [[0]], [1], wrapper.process_group)
    logger = logger_class(reducer)
    reducer.client = logger.client = client
    logger.earlier = wrapper.logger._get_ddp_logging_data()
    if reducer_client(wrapper) is None:
        wrapper.reducer._remove_autograd_hooks()
    wrapper.reducer, wrapper.logger = reducer, logger
    if hook_name:
        logger._set_comm_hook_name(hook_name)


def has_reducer(wrapper: Any) -> bool:
    return "reducer" in wrapper.__dict__


def reducer_client(wrapper: Any) -> Any:
    return getattr(wrapper.__dict__.get("reducer"), "client", None)


def restore_reducer(wrapper: Any, static_graph: bool) -> None:
    """Build a stock reducer, as DDP does when it is unpickled, and give it the user's comm hook."""
    hook_name = comm_hook_name(wrapper)
    parameters, sparse = wrapper._build_params_for_reducer()
    with torch.enable_grad():
        wrapper._ddp_init_helper(
            parameters, sparse, wrapper._build_debug_param_to_name_mapping(parameters), static_graph
        )
    wrapper._has_rebuilt_buckets = False
    if static_graph:
        wrapper._set_static_graph()
    if hook := python_comm_hook(wrapper):
        wrapper.logger._set_comm_hook_name(hook_name)
        dist._register_comm_hook(wrapper.reducer, hook[1], hook[0])
    elif hook_name:
        wrapper._register_builtin_comm_hook(getattr(dist.BuiltinCommHookType, hook_name.rpartition(".")[2]))


def when_constructed(wrapper: Any, callback: Callable[[], None]) -> None:
    """From inside DDP's constructor: call back once it has a reducer. No hook of torch's runs that late."""

    def build_reducer_then_call_back(*args: Any, **kwargs: Any) -> None:
        del wrapper._ddp_init_helper
        wrapper._ddp_init_helper(*args, **kwargs)
        callback()

    wrapper._ddp_init_helper = build_reducer_then_call_back


def python_comm_hook(wrapper: Any) -> tuple[Callable[..., Any], Any] | None:
    hooks = getattr(wrapper, "_comm_hooks", None)
    return hooks[-1] if hooks else None


def comm_hook_name(wrapper: Any) -> str:
    return str(wrapper._get_ddp_logging_data().get("comm_hook", ""))


def parameters_at_wrapping(wrapper: Any) -> list[nn.Parameter]:
    """The parameters that DDP made equal on all ranks."""
    return list(wrapper._module_parameters)


def uses_python_reducer(wrapper: Any) -> bool:
    return bool(getattr(wrapper, "_use_python_reducer", False))


def delays_all_reduce(wrapper: Any) -> bool:
    return bool(getattr(wrapper, "_delay_all_reduce_params", None))


def divides_by_active_ranks(wrapper: Any) -> bool:
    return not getattr(wrapper, "_divide_by_initial_world_size", True)


def broadcast_buffers_early(wrapper: Any) -> None:
    """Do the broadcast that the coming forward would do. Under join() it must keep its place among others."""
    if not wrapper._join_config.enable and not hasattr(wrapper, "buffer_hook") and wrapper._check_sync_bufs_pre_fwd():
        wrapper._sync_buffers()
        wrapper.require_forward_param_sync = False


def run_empty_forward(wrapper: Any) -> None:
    """The collectives and bookkeeping of DDP's forward, without the module."""
    wrapper._pre_forward(None)
    wrapper._post_forward(None)
