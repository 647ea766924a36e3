"""Reading texts from text, CSV, TSV and JSON Lines files in UTF-8, or saying why that fails."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import unicodedata
import zlib
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TextIO

_OPENERS: dict[str, Callable[..., TextIO]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_CSV, _JSON = (".csv", ".tsv"), (".json", ".jsonl", ".ndjson")
_Rows = Iterator[tuple[str, list[tuple[str, object]]]]
"""Each row's place in its file, and its cells with their columns' names."""


class DataError(ValueError):
    """The user's data cannot be used as it is."""


def read_texts(path: Path, column: str | None = None) -> list[str]:
    """One column of a table, "text" by default, or the non-blank lines of any other file."""
    if column is None and _format(path) not in _CSV + _JSON:
        return [_tidy(line).rstrip() for line in read_file(path).split("\n") if line.strip()]
    return [text for (text,) in read_labelled(path, column or "text")]


def read_labelled(path: Path, text_column: str, *label_columns: str) -> list[tuple[str, ...]]:
    """Each row's text and labels as they are written, without the rows where all are blank."""
    text, columns, table = read_file(path), (text_column, *label_columns), []
    if _format(path) not in _CSV + _JSON:
        raise DataError(f"{path} must be a .csv, .tsv or .jsonl file to have columns.")
    rows = _csv_rows(path, text, columns) if _format(path) in _CSV else _json_rows(path, text)
    for place, cells in rows:
        row = []
        for column in columns:
            found = [value for name, value in cells if _key(name) == _key(column)]
            if len(found) != 1 or not isinstance(found[0], str | bool):
                raise DataError(f"{path}: {place} needs one {column!r}, with a text or a number.")
            row.append(_tidy(str(found[0])).strip())
        table += [tuple(row)] if any(row) else []
    if not table:
        raise DataError(f"{path} has no rows with a value for {', '.join(columns)}.")
    return table


def read_file(path: Path) -> str:
    opener = _OPENERS.get(path.suffix.lower(), open)
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read()
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"{path} is missing or cannot be read: {error}") from None
    if re.search("[\0\udc80-\udcff]", text):
        raise DataError(
            f"{path} is not UTF-8, or has NUL bytes. Save it as text in UTF-8, or unpack a zip or "
            "tar file."
        )
    if not text.strip():
        raise DataError(f"{path} is empty.")
    return text


def _json_rows(path: Path, text: str) -> _Rows:
    decode = json.JSONDecoder(parse_float=str, parse_int=str).decode  # numbers stay as written
    place, is_array = "its array", text.lstrip().startswith("[")
    try:
        entries: list[Any] = decode(text) if is_array else text.split("\n")
        for number, entry in enumerate(entries, 1):
            place = f"object {number}" if is_array else f"line {number}"
            if is_array or entry.strip():
                yield place, list((entry if is_array else decode(entry)).items())
    except (ValueError, AttributeError, RecursionError) as error:
        form = "a JSON object on each line, or one array of objects"
        raise DataError(f"{path} must hold {form}, and fails at {place}: {error}") from None


def _csv_rows(path: Path, text: str, columns: Sequence[str]) -> _Rows:
    start, separator = _find_header(path, text.split("\n", 20)[:20], columns)
    csv.field_size_limit(2**31 - 1)
    lines = io.StringIO(text.split("\n", start)[start])
    reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True), start
    try:
        header = next(reader)
        while (line := start + reader.line_num) and (row := next(reader, None)) is not None:
            if row == header or not "".join(row).strip():  # joined files repeat their header
                continue
            if separator == "\t" and any("\t" in cell and "\n" in cell for cell in row):
                raise csv.Error("a quote joins several rows")
            if len(row) != len(header):
                raise csv.Error(f"it has {len(row)} cells, and the header has {len(header)}")
            yield f"line {line + 1}", list(zip(header, row, strict=True))
    except csv.Error as error:
        raise DataError(
            f"{path}: line {line + 1} is no row of the table ({error}). Put quotes around a text "
            "with quotes, separators or line ends, and double those inside it; or use JSON Lines."
        ) from None


def _find_header(path: Path, lines: list[str], columns: Sequence[str]) -> tuple[int, str]:
    """The index and separator of the one line that names the columns, below any narrower titles."""
    cells = [[key for key in map(_key, re.split("[,;\t|]", line)) if key] for line in lines]
    headers = [row for row in cells if set(map(_key, columns)) <= set(row)]
    start = cells.index(headers[0]) if headers else 0
    if not headers or any(len(row) >= len(headers[0]) for row in cells[:start]):
        raise DataError(
            f"{path}: no header row has the columns {list(columns)}, or a title above it is as "
            f"wide. The file starts with {lines[0][:200]!r}. Make the header its first line, or "
            "ask for another column."
        )
    if others := [row for row in headers if row != headers[0]]:
        raise DataError(
            f"{path}: lines {start + 1} and {cells.index(others[0]) + 1} could both be the header. "
            f"Delete the title, or give {columns[0]!r} a name that is not among the values."
        )
    return start, max("\x1f\t,;|", key=lines[start].count)  # with none, a comma is text


def _format(path: Path) -> str:
    return (Path(path.stem) if path.suffix.lower() in _OPENERS else path).suffix.lower()


def _key(name: str) -> str:
    return _tidy(name).strip(' "').casefold()


def _tidy(text: str) -> str:
    """One spelling for what looks the same, so that it gets the same tokens."""
    return unicodedata.normalize("NFC", text.replace("\N{NO-BREAK SPACE}", " "))
