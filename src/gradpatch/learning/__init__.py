"""Finds the parameters that get a gradient and still do not learn."""
