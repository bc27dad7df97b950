"""Rows of results, as CSV files and as text."""

import csv
import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pmoe import folders
from pmoe.text import inert

Row = dict[str, Any]
"""Values by column. A column that a row lacks, or that is None, stays empty."""


def columns(rows: Sequence[Mapping[str, Any]]) -> list[str]:
    return list({name: None for row in rows for name in row})


def write_csv(path: Path, rows: Sequence[Mapping[str, Any]]) -> None:
    names, writer = columns(rows), csv.writer(text := io.StringIO())
    writer.writerow(map(inert, names))
    writer.writerows([inert(row.get(name)) for name in names] for row in rows)
    folders.write(path, text.getvalue())


def cell(value: Any) -> str:
    """A value as people read it."""
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e3 <= abs(value) < 1e6 else f"{value:.4g}"
    return "" if value is None else str(value)


def as_text(rows: Sequence[Mapping[str, Any]]) -> str:
    """Aligned columns, for a terminal."""
    names = columns(rows)
    lines = [names, *([cell(row.get(name)) for name in names] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
