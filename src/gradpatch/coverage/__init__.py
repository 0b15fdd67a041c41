"""Gradient coverage: which parameters are not learning, and why."""
