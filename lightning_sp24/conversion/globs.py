"""Matching globs against the names of modules."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from itertools import accumulate


def matching(glob: str, names: Collection[str]) -> list[str]:
    """The names that match. An exact name takes one look-up, so a list may name every layer."""
    return [glob] if glob in names else [name for name in names if fnmatchcase(name, glob)]


def lineage(name: str) -> Iterable[str]:
    """The names of the modules that lead to `name`, and `name` itself."""
    return accumulate(name.split("."), "{}.{}".format)
