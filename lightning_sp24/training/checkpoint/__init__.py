"""What a run stores, and applying it where no run is going on."""

from lightning_sp24.training.checkpoint.format import CheckpointError

__all__ = ["CheckpointError"]
