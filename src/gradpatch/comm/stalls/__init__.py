"""Says where each rank stands when a run has stopped moving. It needs no collective, so it works while one hangs."""
