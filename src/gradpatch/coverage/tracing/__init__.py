"""Traces one step, to find where a parameter's path to the loss was cut."""
