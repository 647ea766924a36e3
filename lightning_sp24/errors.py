"""The package's warning category, and the wording that its messages have in common."""

import difflib
import warnings
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any


class Sparse24Warning(UserWarning):
    """Something is correct but not what was asked for: slower, or less sparse."""


def did_you_mean(word: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    nearest = difflib.get_close_matches(word, list(known), n=3, cutoff=cutoff)
    return f" Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""


def check_choice(option: str, value: object, choices: Iterable[str]) -> None:
    known = list(choices)
    if not isinstance(value, str) or value not in known:
        raise ValueError(
            f"{option}={value!r} is not one of {', '.join(map(repr, known))}."
            + did_you_mean(str(value), known)
        )


def listing(names: Iterable[str], limit: int = 8) -> str:
    names = list(names)
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def warn(message: str) -> None:
    warnings.warn(message, Sparse24Warning, stacklevel=3)


def plain_number(value: Any) -> Any:
    """NumPy's numbers as Python's, which a checkpoint can hold. Anything else as it is."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    return int(value) if isinstance(value, Integral) else float(value)


def is_positive_int(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0
