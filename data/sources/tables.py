"""Tables that people save beside their images: their cells, and the marks and headers in those."""

import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from functools import cache
from pathlib import Path, PurePosixPath

from pmoe import text
from pmoe.data.images import ENDINGS, refuse_large
from pmoe.data.sources.files import File
from pmoe.errors import UserError

TICKS = {"x", "X", "\N{CHECK MARK}", "\N{HEAVY CHECK MARK}"}
# A spreadsheet writes its truth values in its user's language.
PRESENT = "true yes y wahr vrai verdadero verdadeiro vero waar"
ABSENT = "false no n falsch faux falso onwaar"
WORDS = dict.fromkeys([*PRESENT.split(), *TICKS], 1) | dict.fromkeys(ABSENT.split(), 0)
SPLITS = {0: "train", 1: "validation", 2: "test"}
"""As CelebA numbers them."""
PARTITION_HEADER = re.compile(r"(?i)(eval.?|data.?)?(partition|split|set|subset)")
FILE_HEADER = re.compile(r"(?i)id|name|file|im(a?g)|path|^$")
ZIP_SIGNATURE, OLD_EXCEL_SIGNATURE = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"


def is_image(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in ENDINGS


@cache
def number_in(cell: str) -> int | None:
    """A whole number, or 1 and 0 for words such as yes and no."""
    return WORDS.get(cell.lower(), text.whole_number(cell))


def is_mark(cell: str) -> bool:
    return number_in(cell) in (1, 0, -1)


def readings(path: Path) -> Iterator[tuple[str, list[text.Row]]]:
    """Each way to take the file as rows that are not empty: by any separator that it holds, or by sheet.

    Each comes with its separator, or with nothing.
    """
    if not path.is_file():
        raise UserError(f"--labels {path} is no file; give a CSV, text or .xlsx file")
    data = File(PurePosixPath(path.name), path.parent, path.parent).read()
    if data.startswith((ZIP_SIGNATURE, OLD_EXCEL_SIGNATURE)):
        yield from (("", rows) for rows in _sheets(data, path))
        return
    content = text.decode(data, path)
    for mark in (mark for mark in (*text.SEPARATORS, " ") if mark in content):
        rows = []
        for line, cells in text.rows(content, mark, path):
            if len(cells) == 1 and mark in cells[0]:
                # A spreadsheet that expected another separator puts each line in one cell, and quotes it.
                cells = text.rows(cells[0], mark, path)[0][1]
            if cells:
                rows.append((line, cells))
        yield mark, rows


def _sheets(data: bytes, path: Path) -> list[list[text.Row]]:
    import openpyxl

    try:
        refuse_large(
            sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()), str(path)
        )
        with warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
            sheets = []
            for sheet in book.worksheets:
                # The size that a file states can be far off.
                sheet.reset_dimensions()
                lines = enumerate(sheet.iter_rows(values_only=True), 1)
                rows = (
                    (line, ["" if value is None else str(value) for value in values])
                    for line, values in lines
                )
                sheets.append([(line, own) for line, cells in rows if (own := text.trimmed(cells))])
            return sheets
    except UserError:
        raise
    except Exception as error:  # openpyxl raises whatever another kind of file leads it to.
        raise UserError(f"{path} is neither text nor an .xlsx workbook; save it as CSV") from error
