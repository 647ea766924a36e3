"""Matching many globs against many names, without trying every pair."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase
from itertools import accumulate

_WORD = re.compile(r"\d+|[^\W\d]+")
_WILDCARD = re.compile(r"[*?]|\[.*\]", re.DOTALL)
_REGEX_SYNTAX = re.compile(r"[\\^$|(+]|^\.\*|^re:")
_AS_GLOB = {r"^re:|^\^|\$$": "", r"\\[dw][+*]?|(?<!\\)\.[*+]": "*", r"\\\.": "."}


class NameIndex:
    def __init__(self, names: Iterable[str]) -> None:
        self._names = dict.fromkeys(names)
        self._by_word: dict[str, list[str]] = defaultdict(list)
        for name in self._names:
            for word in set(_WORD.findall(name)):
                self._by_word[word].append(name)

    def matching(self, glob: str) -> list[str]:
        if not _WILDCARD.search(glob):
            return [glob] if glob in self._names else []
        # A match has every word of the glob that no wildcard could extend. Try the rarest one's.
        text = _WILDCARD.sub("*", glob)
        candidates: list[Collection[str]] = [
            self._by_word.get(word[0], ())
            for word in _WORD.finditer(text)
            if "*" not in text[max(word.start() - 1, 0) : word.end() + 1]
        ]
        fewest = min(candidates, key=len, default=self._names)
        return [name for name in fewest if fnmatchcase(name, glob)]


def lineage(name: str) -> Iterable[str]:
    """The names of the modules that lead to `name`, and `name` itself."""
    return accumulate(name.split("."), "{}.{}".format)


def looks_like_regex(pattern: str) -> bool:
    return bool(_REGEX_SYNTAX.search(pattern))


def regex_as_glob(pattern: str) -> str:
    """A guess, good enough for a suggestion."""
    for syntax, replacement in _AS_GLOB.items():
        pattern = re.sub(syntax, replacement, pattern)
    return pattern
