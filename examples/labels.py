"""Reading a classifier's texts, with one spelling for each class."""

import re
import unicodedata
from pathlib import Path

from lightning_sp24.data_files import DataError, read_labelled

_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")


def read_classes(path: Path, text_column: str, label_column: str) -> list[tuple[str, str]]:
    """Pairs of a text and its class, from a CSV or JSON Lines file. Each row needs both."""
    rows = read_labelled(path, text_column, label_column)
    cells, spellings = {cell for _, cell in rows}, dict[str, str]()
    pairs = [(text, _spelling(cell)) for text, cell in rows]
    for text, label in pairs:
        row = f"the row with {(text or label)[:60]!r}"
        if not (text and label):
            absent = label_column if text else text_column
            raise DataError(f"{path}: {row} has no {absent!r}. Fill it in, or drop the row.")
        if (other := spellings.setdefault(label.casefold(), label)) != label:
            raise DataError(
                f"{path}: the labels {other!r} and {label!r} differ only in letter case. Spell "
                "them the same, or rename one."
            )
        if "json" not in "".join(path.suffixes).lower() and _holds_rows(text, cells):
            raise DataError(
                f"{path}: stray quotes join several rows into {row}. Put quotes around a text "
                "that has any, and double those inside it; or use JSON Lines."
            )
    return pairs


def _spelling(cell: str) -> str:
    """A label without what spreadsheets do: they curl quotes, and write 1 as 1.0 or 1.00E+00."""
    label = " ".join(unicodedata.normalize("NFKC", cell).translate(_STRAIGHT_QUOTES).split())
    is_formatted = re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?[eE][+-]\d\d?)", label)
    return str(int(float(label))) if is_formatted and float(label).is_integer() else label


def _holds_rows(text: str, labels: set[str]) -> bool:
    """Whether a text has a label beside a separator for each of its line ends, as rows would."""
    lines = [re.split("[,;\t|]", line) for line in text.split("\n") if line]
    labelled = sum(len(cells) > 1 and not labels.isdisjoint(cells) for cells in lines)
    return labelled >= len(lines) - 1 > 0
