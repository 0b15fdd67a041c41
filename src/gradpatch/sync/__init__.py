"""One synchronisation. A gradient passes through one way: watched, bucketed, reduced, counted."""
