"""The "prune" recipe: calibrating on a run's batches, then solving for 2:4 weights."""
