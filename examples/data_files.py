"""Reads text, CSV and JSON Lines files as editors and spreadsheets save them.

Whatever is accepted gives the same rows as a tidy file would. Anything ambiguous or damaged raises
a DataError that names the line.
"""

import codecs
import csv
import io
import json
import lzma
import re
import unicodedata
import zlib
from collections.abc import Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path

import fsspec
from fsspec.utils import infer_compression

Row = tuple[str, ...]
NumberedRow = tuple[int, Row]  # with the line that it starts on

_TABLE_SUFFIXES = (".csv", ".tsv")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_DELIMITERS = ",;\t|"
_MOST_ROWS_ABOVE_HEADER = 20
_FENCED = re.compile(r"(\s*)(```+|~~~+)[^\n]*(\n.*\n)[ \t]*\2\s*", re.DOTALL)
_STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
_FORMATTED_NUMBER = re.compile(r"-?\d+(\.\d+|(\.\d+)?[eE][+-]\d\d?)")


class DataError(ValueError):
    """The user's data cannot be used as it is."""


def read_texts(path: Path, column: str = "text") -> list[str]:
    """One column of a CSV or JSON Lines file, or the non-blank lines of any other file."""
    if _format(path) in _TABLE_SUFFIXES + _JSON_SUFFIXES:
        return [text for (text,) in read_columns(path, [column])]
    return [line.rstrip() for line in _read(path).split("\n") if line.strip()]


def read_columns(path: Path, columns: Sequence[str]) -> list[Row]:
    """The named columns of a CSV or JSON Lines file, without the rows where all are blank."""
    return [row for _, row in _numbered_rows(path, columns)]


def read_labelled(
    path: Path, text_column: str = "text", label_column: str = "label"
) -> list[tuple[str, str]]:
    """Pairs of a text and its label, from a CSV or JSON Lines file. Each row needs both."""
    pairs = []
    first_seen: dict[str, tuple[int, str]] = {}
    for line, (text, cell) in _numbered_rows(path, [text_column, label_column]):
        if not (text and cell):
            absent = label_column if text else text_column
            raise DataError(f"{path}: line {line} has no {absent!r}. Fill it in, or drop the row.")
        label = _label(cell)
        other_line, other = first_seen.setdefault(label.casefold(), (line, label))
        if other != label:
            raise DataError(
                f"{path}: the labels {other!r} (line {other_line}) and {label!r} (line {line}) "
                "differ only in letter case. Spell them the same, or rename one."
            )
        pairs.append((text, label))
    return pairs


def _numbered_rows(path: Path, columns: Sequence[str]) -> list[NumberedRow]:
    if _format(path) not in _TABLE_SUFFIXES + _JSON_SUFFIXES:
        raise DataError(f"{path} must be a .csv, .tsv or .jsonl file to have columns.")
    content = _read(path)
    if fenced := _FENCED.fullmatch(content):  # pasted from Markdown; the lines keep their numbers
        content = fenced[1] + fenced[3]
    parse = _parse_json if _format(path) in _JSON_SUFFIXES else _parse_table
    try:
        rows = [(line, tuple(map(str.strip, row))) for line, row in parse(content, columns)]
    except DataError as error:
        raise DataError(f"{path}: {error}") from None
    if rows := [(line, row) for line, row in rows if any(row)]:
        return rows
    raise DataError(f"{path} has no rows with a value for {', '.join(columns)}.")


def _label(cell: str) -> str:
    """One spelling for each class: spreadsheets curl quotes, and write 1 as 1.0 or 1.00E+00."""
    label = " ".join(unicodedata.normalize("NFKC", cell).translate(_STRAIGHT_QUOTES).split())
    if _FORMATTED_NUMBER.fullmatch(label) and (number := Decimal(label)) == int(number):
        return str(int(number))
    return label


def _format(path: Path) -> str:
    name = Path(path.name.lower())
    return (name.with_suffix("") if infer_compression(str(name)) else name).suffix


def _read(path: Path) -> str:
    """The file's text, decompressed and decoded, with Unix line ends."""
    if not path.is_file():
        raise DataError(f"{path} is {'a folder, not a file' if path.is_dir() else 'missing'}.")
    try:
        with fsspec.filesystem("file").open(path.absolute(), compression="infer") as file:
            raw = file.read()
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        raise DataError(f"{path} cannot be read: {error}") from error

    is_utf16 = raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    remedy = "Save it as text, CSV or JSON Lines in UTF-8."
    if b"\0" in raw and not is_utf16:
        raise DataError(f"{path} is not a text file. {remedy}")
    try:
        text = raw.decode("utf-16" if is_utf16 else "utf-8")
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}: line {line} is not UTF-8. {remedy}") from None
    # Files that were joined end to end have a byte-order mark at each seam.
    if not (text := _tidy(text.replace("\ufeff", "").rstrip("\x1a"))).strip():
        raise DataError(f"{path} is empty.")
    return text


def _parse_table(content: str, columns: Sequence[str]) -> list[NumberedRow]:
    """The delimiter is the one that reveals the wanted header, which sniffing can get wrong."""
    csv.field_size_limit(max(csv.field_size_limit(), len(content)))
    failures = []
    for delimiter in _DELIMITERS:
        top = csv.reader(io.StringIO(content), delimiter=delimiter, skipinitialspace=True)
        for header in islice(top, _MOST_ROWS_ABOVE_HEADER):
            if set(map(_key, columns)) <= set(map(_key, header)):
                try:
                    return list(_table_rows(content, delimiter, header, top.line_num, columns))
                except DataError as failure:  # a header of one column fits every delimiter
                    failures.append(failure)
                break
    if failures:
        raise failures[0]
    first_line = content.strip().partition("\n")[0][:200]
    wanted = " and ".join(f"the column {column!r}" for column in columns)
    raise DataError(
        f"no header row has {wanted}. The file starts with {first_line!r}. Add a header, or ask "
        "for another column."
    )


def _table_rows(
    content: str, delimiter: str, header: list[str], header_line: int, columns: Sequence[str]
) -> Iterator[NumberedRow]:
    places = _places(header, columns, header_line)
    lines = islice(io.StringIO(content), header_line, None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = header_line + 1
    try:
        for cells in reader:
            if cells == ["```"]:
                raise DataError(f"line {line} is a Markdown fence. Keep only the table inside it.")
            if any(map(str.strip, cells[len(header) :])):
                raise DataError(
                    f"line {line} has more cells than the header. Put quotes around text that "
                    f"contains {delimiter!r}."
                )
            if cells != header and any(map(str.strip, cells)):
                if len(cells) <= max(places):
                    raise DataError(f"line {line} has fewer cells than the header.")
                yield line, tuple(cells[place] for place in places)
            line = header_line + reader.line_num + 1
    except csv.Error as error:
        raise DataError(f"the quotes of the row on line {line} do not match ({error}).") from None


def _parse_json(content: str, columns: Sequence[str]) -> Iterator[NumberedRow]:
    for line, record in _json_records(content):
        if not isinstance(record, dict):
            raise DataError(f'line {line} must hold objects like {{"{columns[0]}": "..."}}.')
        values = list(record.values())
        cells = [values[place] for place in _places(record, columns, line)]
        if any(isinstance(cell, list | dict) for cell in cells):
            raise DataError(f"line {line} has a list or an object where text is expected.")
        yield line, tuple("" if cell is None else _tidy(str(cell)) for cell in cells)


def _json_records(content: str) -> Iterator[tuple[int, object]]:
    """Each value with the line that it starts on. Indented objects and an array are read too."""
    decoder = json.JSONDecoder(parse_constant=lambda _: None)  # NaN stands for a missing value
    position, line = 0, 1
    while position < len(content):
        end = position + 1
        if not content[position].isspace():
            try:
                value, end = decoder.raw_decode(content, position)
            except json.JSONDecodeError as error:
                raise DataError(f"line {error.lineno} is not JSON: {error.msg}.") from None
            yield from ((line, item) for item in (value if isinstance(value, list) else [value]))
        line += content.count("\n", position, end)
        position = end


def _places(names: Iterable[str], columns: Sequence[str], line: int) -> list[int]:
    keys = list(map(_key, names))
    for column in columns:
        if (count := keys.count(_key(column))) != 1:
            raise DataError(
                f"line {line} has {count or 'no'} fields named {column!r}, among {list(names)}. "
                "Rename one, or ask for another column."
            )
    return [keys.index(_key(column)) for column in columns]


def _key(name: str) -> str:
    return name.strip().casefold()


def _tidy(text: str) -> str:
    text = text.replace("\r\n", "\n").replace("\r", "\n").replace("\N{NO-BREAK SPACE}", " ")
    return unicodedata.normalize("NFC", text)
