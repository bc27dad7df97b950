"""Files that people write, as text and as tables."""

import csv
import io
import re
import sys
import unicodedata
from collections import Counter

from pmoe.errors import UserError

ENCODINGS = ["utf_8", "utf_16", "cp1252"]
SEPARATORS = "\t;,|"
FORMULA_STARTS = ("=", "+", "-", "@")

Row = tuple[int, list[str]]
"""A line's number, and its cells."""


def decode(data: bytes, name: object) -> str:
    """With plain line ends."""
    from charset_normalizer import from_bytes

    if (text := from_bytes(data, cp_isolation=ENCODINGS).best()) is None:
        raise UserError(f"cannot read {name}, which is not text in UTF-8 or UTF-16; save it as UTF-8 text")
    if text.encoding == "cp1252":
        print(f"Note: {name} is not UTF-8, so it is read as Windows-1252.", file=sys.stderr)
    return io.StringIO(str(text), newline=None).read()


def whole_number(cell: str) -> int | None:
    """Also as a spreadsheet writes one: `+1`, `1.0`, `1,0` or `1E+00`."""
    cell = unicodedata.normalize("NFKC", cell).replace("\N{MINUS SIGN}", "-")
    if not re.fullmatch(r"[-+]?[0-9]{1,9}([.,]0{0,2}|\.0*|(\.[0-9]+)?[eE]\+[0-9]{1,2})?", cell):
        return None
    return int(value) if (value := float(cell.replace(",", "."))).is_integer() else None


def separator(text: str) -> str | None:
    """The one that most lines hold, if they do. Commas yield to others, as they may be decimal commas."""
    lines = [line for line in text[: 2**16].split("\n") if line.strip()]
    counts = Counter(mark for line in lines for mark in SEPARATORS if mark in line)
    return next((mark for mark in SEPARATORS if 2 * counts[mark] > len(lines)), None)


def trimmed(cells: list[str]) -> list[str]:
    """Stripped, and without the empty ones at the row's end."""
    # Interned, since a large table repeats a few values millions of times.
    cells = list(map(sys.intern, map(str.strip, cells)))
    while cells and not cells[-1]:
        cells.pop()
    return cells


def inert(value: object) -> object:
    """For a CSV file: a spreadsheet would run text that starts like a formula, unless it is a number."""
    risky = isinstance(value, str) and value.lstrip().startswith(FORMULA_STARTS)
    return f"'{value}" if risky and not re.fullmatch(r"[-+][0-9]+(\.[0-9]+)?", str(value)) else value


def rows(text: str, mark: str | None, name: object) -> list[Row]:
    """Each is `trimmed`. With no `mark`, a line is one cell."""
    reader = csv.reader(io.StringIO(text), delimiter=mark or "\0", skipinitialspace=True)
    table = []
    try:
        for cells in reader:
            table.append((reader.line_num, trimmed(cells)))
    except csv.Error as error:
        raise UserError(f"{name}, line {reader.line_num}: {error}; check its quotes") from None
    return table
