"""Reads training texts and labels from text, CSV, TSV and JSON Lines files in UTF-8.

What would train on other rows than the user meant raises a DataError that names the cause.
"""

import csv
import io
import lzma
import re
import unicodedata
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import fsspec
from fsspec.utils import infer_compression

Table = Any  # a DataFrame, indexed by each row's place. pandas is imported only to read one.

_CSV, _JSON = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson")
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_HOW_TO_QUOTE = "Put quotes around such a text and double those inside it, or use JSON Lines."


class DataError(ValueError):
    """The user's data cannot be used as it is."""


def read_texts(path: Path, column: str = "text") -> list[str]:
    """One column of a CSV or JSON Lines file, or the non-blank lines of any other file."""
    if _format(path) in _CSV + _JSON:
        return [text for (text,) in read_columns(path, [column])]
    return [_tidy(line).rstrip() for line in _read(path).split("\n") if line.strip()]


def read_columns(path: Path, columns: Sequence[str]) -> list[tuple[str, ...]]:
    """The named columns of a CSV or JSON Lines file, without the rows where all are blank."""
    return list(_read_table(path, columns).itertuples(index=False, name=None))


def read_labelled(
    path: Path, text_column: str = "text", label_column: str = "label"
) -> list[tuple[str, str]]:
    """Pairs of a text and its label, from a CSV or JSON Lines file. Each row needs both."""
    pairs = []
    first_seen: dict[str, tuple[str, str]] = {}
    for place, text, cell in _read_table(path, [text_column, label_column]).itertuples():
        if not (text and cell):
            absent = label_column if text else text_column
            raise DataError(f"{path}: {place} has no {absent!r}. Fill it in, or drop the row.")
        label = _label(cell)
        other_place, other = first_seen.setdefault(label.casefold(), (place, label))
        if other != label:
            raise DataError(
                f"{path}: the labels {other!r} ({other_place}) and {label!r} ({place}) "
                "differ only in letter case. Spell them the same, or rename one."
            )
        pairs.append((text, label))
    return pairs


def _read(path: Path) -> str:
    files = fsspec.filesystem("file")
    try:
        with files.open(path.absolute(), "rt", compression="infer", encoding="utf-8-sig") as file:
            text: str = file.read()
    except FileNotFoundError:
        raise DataError(f"{path} is missing.") from None
    except UnicodeDecodeError:
        raise DataError(f"{path} is not UTF-8. Save it as text or CSV in UTF-8.") from None
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from None
    if "\0" in text or not text.strip():
        raise DataError(f"{path} is empty, or is not text in UTF-8.")
    return text


def _read_table(path: Path, columns: Sequence[str]) -> Table:
    if _format(path) not in _CSV + _JSON:
        raise DataError(f"{path} must be a .csv, .tsv or .jsonl file to have columns.")
    try:
        table = _read_csv(path, columns) if _format(path) in _CSV else _read_json(path)
    except ImportError:
        raise DataError(f"Reading {path} needs pandas: pip install pandas.") from None
    names = list(map(_key, table.columns))
    if wrong := [column for column in columns if names.count(_key(column)) != 1]:
        raise DataError(f"{path} must have one column {wrong[0]!r}, and has {[*table.columns]}.")
    table = table.iloc[:, [names.index(_key(column)) for column in columns]]
    unusable = table.isna() | table.map(lambda cell: isinstance(cell, list | dict))
    if len(places := table.index[unusable.any(axis=1)]):
        raise DataError(f"{path}: {places[0]} needs a text or number in each of {columns}.")
    table = table.map(lambda cell: _tidy(str(cell)).strip())
    if (table := table[(table != "").any(axis=1)]).empty:
        raise DataError(f"{path} has no rows with a value for {', '.join(columns)}.")
    return table


def _read_json(path: Path) -> Table:
    import pandas

    text = _read(path)
    by_line = not text.lstrip().startswith("[")
    try:
        table = pandas.read_json(io.StringIO(text), lines=by_line, dtype=False)
        lines = [f"line {n}" for n, line in enumerate(text.split("\n"), 1) if line.strip()]
        return table.set_axis(lines if by_line else [f"object {n + 1}" for n in table.index])
    except (ValueError, TypeError, AttributeError) as error:
        form = "a JSON object on each line, or one array of objects"
        raise DataError(f"{path} must hold {form} ({error}).") from None


def _read_csv(path: Path, columns: Sequence[str]) -> Table:
    import pandas

    text = _read(path)
    start, separator = _find_header(path, text, columns)
    csv.field_size_limit(2**31 - 1)
    try:  # of pandas' engines, only this one refuses a quote that closes in the middle of a cell
        table = pandas.read_csv(
            io.StringIO(text), sep=separator, engine="python", skiprows=start, header=None,
            dtype=object, keep_default_na=False, skip_blank_lines=False, skipinitialspace=True,
        )  # fmt: skip
    except ValueError as error:
        cause = _unmatched_quote(text, separator) or f"a row has too many cells ({error})"
        raise DataError(f"{path}: {cause}. {_HOW_TO_QUOTE}") from None
    rows = pandas.Series(map(separator.join, table.fillna("").to_numpy()))
    lines_above = start + (rows.str.count("\n") + 1).cumsum().shift(fill_value=0)
    table.index = rows.index = [f"line {count + 1}" for count in lines_above]
    table.columns = table.iloc[0]
    labels = table.loc[:, [_key(name) in map(_key, columns[1:]) for name in table.columns]]
    _refuse_joined_rows(path, rows, separator, set(labels.to_numpy().flat))
    # Files that were joined end to end repeat their header.
    return table[(rows != rows.iloc[0]) & (rows.str.strip(separator + " ") != "")]


def _find_header(path: Path, text: str, columns: Sequence[str]) -> tuple[int, str]:
    """How many lines lie above the one that names the columns, and its separator."""
    for index, line in enumerate(lines := text.split("\n", 20)[:20]):
        if line.startswith(("```", "~~~")):
            raise DataError(f"{path}: line {index + 1} is a Markdown fence. Keep only the table.")
        if set(map(_key, columns)) <= set(map(_key, re.split(r"[,;\t|]", line.replace('"', "")))):
            # With no separator there is one column, in which a comma is text.
            return index, max("\t,;|" if _format(path) == ".tsv" else "\x1f,;\t|", key=line.count)
    raise DataError(
        f"{path}: no header row has the columns {list(columns)}. The file starts with "
        f"{lines[0][:200]!r}. Add a header, or ask for another column."
    )


def _unmatched_quote(text: str, separator: str) -> str:
    """pandas does not say where it is."""
    other = f"[^{separator}\n]"
    for cell in re.finditer(f'(?<!{other}) *"((?:[^"]|"")*+"(?!{other}))?', text):
        if not cell[1]:
            line = text.count("\n", 0, cell.start()) + 1
            return f"a quote on line {line} does not close at the end of a cell"
    return ""


def _refuse_joined_rows(path: Path, rows: Table, separator: str, labels: set[str]) -> None:
    """Two stray quotes make one valid cell of the rows between them, which still look like rows.

    Texts often hold commas, so there a line also needs a label to look like one.
    """
    separators = rows.iloc[0].count(separator)
    for place, row in rows[rows.str.contains("\n")].items():
        parts = [part.split(separator) for part in row.split("\n") if part]
        whole = [c for c in parts if len(c) > separators and (separator == "\t" or labels & {*c})]
        if len(whole) > (len(parts) + 1) / 2:
            raise DataError(f"{path}: a quote on {place} joins several rows. {_HOW_TO_QUOTE}")


def _format(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if infer_compression(str(name)) else name).suffix


def _key(name: object) -> str:
    return str(name).strip().casefold()


def _tidy(text: str) -> str:
    """What looks the same should get the same tokens."""
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " "))


def _label(cell: str) -> str:
    """One spelling for each class: spreadsheets curl quotes, and write 1 as 1.0 or 1.00E+00."""
    label = " ".join(unicodedata.normalize("NFKC", cell).translate(_STRAIGHT_QUOTES).split())
    is_formatted = re.fullmatch(r"-?\d+(\.\d+|(\.\d+)?[eE][+-]\d\d?)", label)
    return str(int(float(label))) if is_formatted and float(label).is_integer() else label
