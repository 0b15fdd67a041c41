"""Exact DistributedDataParallel training, whichever gradients are missing."""

from gradpatch.errors import GradPatchError, GradPatchWarning

__version__ = "0.1.0"
__all__ = ["GradPatchError", "GradPatchWarning"]
