"""The tests of torch's that end differently under gradpatch, and why that is as it should be."""

from typing import NamedTuple

INTERNALS = "tests the stock reducer's internals"
REMOVED_ERROR = "expects an error that gradpatch removes"
REFUSED = "a mode refused by name"


class Difference(NamedTuple):
    kind: str
    why: str
    sign: str  # A pattern that the patched run's traceback must contain.


_USED_MAP = Difference(INTERNALS, "reads the stock reducer's map of used parameters", r"variable_usage_tensor")
_TIMINGS = Difference(INTERNALS, "reads the reducer's timings from DDP's logging data", r"'NoneType' and 'int'")
_UNUSED = Difference(REMOVED_ERROR, "an unused parameter is no longer an error", r"error (was )?not raised")
_MIXED_PRECISION = Difference(REFUSED, "DDP's mixed_precision=", r"GradPatchError: .*mixed_precision=")
_STEP_IN_BACKWARD = Difference(REFUSED, "an optimizer in backward", r"GradPatchError: .*optimizer that steps in")

EXPLAINED = {
    "test_ddp_control_flow_different_across_ranks": _USED_MAP,
    "test_ddp_control_flow_same_across_ranks": _USED_MAP,
    "test_ddp_logging_data_cpu": _TIMINGS,
    "test_ddp_logging_data_gpu": _TIMINGS,
    "test_ddp_profiling_torch_profiler": Difference(
        INTERNALS, "expects the broadcast that rebuilds the reducer's buckets", r"assertGreaterEqual\(event_count, 1\)"
    ),
    "test_detect_ddp_is_actually_static": Difference(
        INTERNALS, "asks the reducer whether the graph has changed", r"_ddp_graph_static"
    ),
    "test_different_graph_across_ranks": Difference(
        INTERNALS, "reads has_rebuilt_buckets from DDP's logging data", r"AssertionError: 0 is not true"
    ),
    "test_skip_all_reduce_unused_parameters": Difference(
        INTERNALS, "reads num_buckets_reduced from DDP's logging data", r"None is not 2"
    ),
    "test_ddp_multiple_nested_unused_params_err_ignore_params": _UNUSED,
    "test_ddp_multiple_nested_unused_params_error": _UNUSED,
    "test_ddp_unused_params_rebuild_buckets_exception": _UNUSED,
    "test_invalid_static_graph": Difference(
        REMOVED_ERROR, "the graph may change, even with static_graph=True", r"RuntimeError not raised"
    ),
    "test_static_graph_api_cpu": Difference(
        REMOVED_ERROR, "static_graph has no effect, so it is never too late to set it", r"RuntimeError not raised"
    ),
    "test_ddp_join_respects_forward_sync_buffers_false": Difference(
        REFUSED, "never clears its gradients under join(), where stock shrinks them", r"GradPatchError: Under join\(\)"
    ),
    "test_ddp_apply_optim_in_backward": _STEP_IN_BACKWARD,
    "test_ddp_apply_optim_in_backward_grad_as_bucket_view_false": _STEP_IN_BACKWARD,
    "test_ddp_apply_optim_in_backward_ignored_params": _STEP_IN_BACKWARD,
    "test_ddp_native_mixed_precision_grad_as_bucket_view_no_set_grad_none": _MIXED_PRECISION,
    "test_ddp_native_mixed_precision_grad_as_bucket_view_set_grad_to_none": _MIXED_PRECISION,
    "test_ddp_native_mixed_precision_ignored_params": _MIXED_PRECISION,
    "test_ddp_native_mixed_precision_no_grad_as_bucket_view_no_set_grad_none": _MIXED_PRECISION,
    "test_ddp_native_mixed_precision_no_grad_as_bucket_view_set_grad_to_none": _MIXED_PRECISION,
}
