"""The private parts of torch that tracing needs, each with its reason."""

# The attributes under which torch.compile, checkpoint_wrapper and Fabric keep the module that they wrap.
WRAPPER_ATTRIBUTES = ("_orig_mod", "_checkpoint_wrapped_module", "_forward_module")
