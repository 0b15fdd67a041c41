"""The order of a training step, for any engine: when a backward is synchronised, and what happens in which order."""
