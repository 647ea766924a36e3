"""Resuming where only rank 0 has the saved state. The others' would each be as large."""

from collections.abc import Mapping
from typing import Any

from lightning_sp24.distributed.ranks import Ranks
from lightning_sp24.training.checkpoint.format import FORMAT, CheckpointError

_MARK = "on_first_rank"


def placeholder() -> dict[str, Any]:
    """What the ranks other than 0 store in place of the state."""
    return {"format": FORMAT, _MARK: True}


def from_first_rank(stored: Any, ranks: Ranks) -> Any:
    """`stored`, or rank 0's in place of a placeholder. A collective, a layer at a time."""
    lacking = ranks.gather(isinstance(stored, Mapping) and _MARK in stored)
    if lacking[0]:
        raise CheckpointError(
            "This lightning_sp24 state was saved by another rank than 0, which alone gathers the "
            "state of a sharded model. Save and load rank 0's."
        )
    if not any(lacking):
        return stored
    is_first = ranks.index == 0
    shared = ranks.first({**stored, "layers": dict.fromkeys(stored["layers"])} if is_first else {})
    for name in shared["layers"]:
        shared["layers"][name] = ranks.first(stored["layers"][name] if is_first else None)
    return shared
