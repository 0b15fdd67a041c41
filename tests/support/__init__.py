"""Helpers and catalogues of scenarios. Tests import these, and never each other."""
