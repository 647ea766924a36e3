"""Laying out tables for a terminal or a notebook. The first row is the header."""

import html
import re
from collections.abc import Sequence

Rows = Sequence[Sequence[str]]

_INDEX = re.compile(r"(?<![^.])\d+(?![^.])")


def without_indices(name: str) -> str:
    """The glob that a name shares with its counterparts in a model's other blocks."""
    return _INDEX.sub("*", name)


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
