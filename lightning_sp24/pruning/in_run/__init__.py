"""The "prune" recipe: calibrating on the last dense steps of a training run."""
