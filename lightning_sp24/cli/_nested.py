"""Naming the tensors in nested dictionaries, which a pickle can make endless."""

from collections.abc import Mapping
from pathlib import Path

from torch import Tensor

_DEEPEST = 100
# Sharing is normal, as when one state dict is saved as both "model" and "best".
_VISITS_PER_ENTRY = 16
_FREE_VISITS = 10_000


def find_tensors(content: object, file: Path) -> dict[str, Tensor]:
    """By their dotted paths, and without an optimizer's state."""
    tensors: dict[str, Tensor] = {}
    seen: set[int] = set()
    visits_left = _FREE_VISITS

    def refusal(cause: str) -> ValueError:
        return ValueError(f"{file} is not a plain checkpoint: {cause}. Save the state dict alone.")

    def visit(value: object, name: str, parents: tuple[int, ...]) -> None:
        nonlocal visits_left
        if isinstance(value, Tensor):
            tensors[name or "(tensor)"] = value
        if not isinstance(value, Mapping) or "param_groups" in value:
            return
        if id(value) in parents:
            raise refusal(f"the dictionary at {name!r} contains itself")
        if len(parents) == _DEEPEST:
            raise refusal(f"its dictionaries are nested over {_DEEPEST} deep")
        visits_left += len(value) * (-1 if id(value) in seen else _VISITS_PER_ENTRY)
        if visits_left < 0:
            raise refusal("the same dictionaries recur in it too often to be listed")
        seen.add(id(value))
        parents = (*parents, id(value))
        for key, entry in value.items():
            visit(entry, f"{name}.{key}" if name else str(key), parents)

    try:
        visit(content, "", ())
    except RecursionError:
        raise refusal("a key is nested too deeply") from None
    return tensors
