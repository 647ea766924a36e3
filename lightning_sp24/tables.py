"""Laying out tables for a terminal or a notebook."""

import html
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

Rows = Sequence[Sequence[str]]
"""The first is the header."""
_Entry = TypeVar("_Entry")

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def without_indices(name: str) -> str:
    """The glob that a name shares with its counterparts in a model's other blocks."""
    return _INDEX.sub("*", name)


def grouped(
    entries: Iterable[_Entry],
    cells: Callable[[_Entry], Sequence[str]],
    totals: Callable[[list[_Entry]], Sequence[str]] = lambda group: (),
) -> Rows:
    """Rows of a name, a count, the other `cells`, and the `totals` of the entries in the row.

    The first cell is the entry's name. Entries share a row if they differ only in its indices.
    """
    groups = defaultdict(list)
    for entry in entries:
        name, *others = cells(entry)
        groups[without_indices(name), *others].append(entry)
    rows = []
    for (glob, *others), group in groups.items():
        name = glob if len(group) > 1 else cells(group[0])[0]
        rows.append((name or "(model)", str(len(group)), *others, *totals(group)))
    return rows


def as_text(rows: Rows) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def as_html(rows: Rows) -> str:
    def line(row: Sequence[str], tag: str) -> str:
        cells = (f'<{tag} style="text-align: left">{html.escape(cell)}</{tag}>' for cell in row)
        return f"<tr>{''.join(cells)}</tr>"

    header, *body = rows
    lines = "".join(line(row, "td") for row in body)
    return f"<table><thead>{line(header, 'th')}</thead><tbody>{lines}</tbody></table>"
