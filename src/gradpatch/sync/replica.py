"""The forward hooks in a patched DDP wrapper that an earlier release pickled. A loaded wrapper is stock DDP."""


def _before_forward(*ignored: object) -> None:
    """Do nothing."""


_after_forward = _before_forward
