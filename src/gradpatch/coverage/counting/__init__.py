"""Counts the results of a run's synchronisations, and sounds the alarm for a parameter that gets no gradient."""
