"""The parts of a label table: its separator or sheet, its column of files, its header and its rows."""

import itertools
import re
from pathlib import Path
from typing import NamedTuple

from pmoe import text
from pmoe.data.sources.file_index import FileIndex
from pmoe.data.sources.source import split_named
from pmoe.data.sources.tables import FILE_HEADER, is_image, number_in, readings
from pmoe.errors import UserError

LABEL_HEADER = re.compile(
    r"(?i)(true|finding)?.?(label|class|categor(y|ie)|target|tag|specie|breed|diagnosi|dx)e?s?.?(id|idx|index|name)?"
)
ROW_NUMBER_HEADER = re.compile(r"(?i)|unnamed.*|index|idx|#|no\.?|nr\.?|row.*|\.\.\.1")


class LabelTable(NamedTuple):
    path: Path
    header: list[str]
    """A name for each column, which is empty if it has none."""
    rows: list[text.Row]
    """All as long as the header."""
    file_columns: list[int]
    """The one to use, and then any that name the same files."""

    def column(self, at: int) -> list[str]:
        return [cells[at] for _, cells in self.rows]

    def name_of(self, column: int) -> str:
        return self.header[column] or str(column + 1)

    def column_named(self, name: str, option: str) -> int:
        """By its header, or its number from 1."""
        found = [at for at, own in enumerate(self.header) if own == name]
        found = found or [at for at, own in enumerate(self.header) if own.casefold() == name.casefold()]
        if not found and name.isdecimal() and 0 < int(name) <= len(self.header):
            return int(name) - 1
        if len(found) != 1:
            known = ", ".join(map(self.name_of, range(min(len(self.header), 50))))
            raise UserError(
                f"{option} {name}: {self.path} has {len(found) or 'no'} such columns; "
                f"give a number, or one of {known}"
            )
        return found[0]


def _files_named(rows: list[text.Row], index: FileIndex) -> list[int]:
    """For each column, how many files it names."""
    columns = itertools.zip_longest(*(cells for _, cells in rows), fillvalue="")
    return [sum(map(index.knows, set(column))) for column in columns]


def read_table(path: Path, index: FileIndex, file_column: str | None) -> LabelTable:
    tried = [(mark, rows, _files_named(rows, index)) for mark, rows in readings(path)]
    mark, rows, counts = max(
        tried, key=lambda each: (max(each[2], default=0), len(each[2]) > 1), default=("", [], [])
    )
    if not any(counts) or len(counts) < 2:
        raise UserError(
            f"{path} has no column of the images' names or ids beside one of labels; "
            "check that it belongs to --source, and save it as CSV with one row an image"
        )
    candidates = [at for at, count in enumerate(counts) if 2 * count > max(counts)]
    table = _with_header(path, rows, counts.index(max(counts)), index, by_spaces=mark == " ")
    if file_column:
        chosen = table.column_named(file_column, "--file-column")
    else:
        chosen = _file_column(table, [at for at in candidates if at < len(table.header)], index)
    same = [at for at in candidates if at != chosen and _name_the_same(table, at, chosen, index)]
    # Beside a single other column, that one holds the labels, whatever they look like.
    return table._replace(file_columns=[chosen, *same[: len(table.header) - 2]])


def _name_the_same(table: LabelTable, one: int, other: int, index: FileIndex) -> bool:
    for _, cells in table.rows:
        first, second = index.find(cells[one]), index.find(cells[other])
        if first and second and not set(first.files) & set(second.files):
            return False
    return True


def _file_column(table: LabelTable, candidates: list[int], index: FileIndex) -> int:
    """Where files are called 1.jpg and 2.jpg, row numbers and labels can pass for their names too."""
    for is_likelier in (
        lambda at: any(is_image(cells[at]) for _, cells in table.rows),
        lambda at: any(re.search(r"[/\\]", cells[at]) for _, cells in table.rows),
        lambda at: not LABEL_HEADER.fullmatch(table.header[at]),
        lambda at: not ROW_NUMBER_HEADER.fullmatch(table.header[at]),
        lambda at: FILE_HEADER.search(table.header[at]),
    ):
        candidates = list(filter(is_likelier, candidates)) or candidates
    if not all(_name_the_same(table, candidates[0], at, index) for at in candidates[1:]):
        choices = " or ".join(f"--file-column {table.name_of(at)}" for at in candidates)
        raise UserError(f"several columns of {table.path} could name the images; give {choices}")
    return candidates[0]


def _words_are_one_label(rows: list[list[str]]) -> bool:
    """Of rows that were cut at spaces. Columns would have a cell in every row, and numbers or splits."""
    if len(set(map(len, rows))) > 1:
        return True
    if (
        all(split_named(cells[-1]) for cells in rows)
        or len({tuple(cells[1:]) for cells in rows}) == len(rows) > 20
    ):
        return False
    # One number may follow a word, as in `Boeing 707`.
    words = {word for cells in rows for word in (cells[1:2] if len(cells) == 3 else cells[1:])}
    return all(number_in(word) is None for word in words)


def _with_header(
    path: Path, rows: list[text.Row], column: int, index: FileIndex, by_spaces: bool
) -> LabelTable:
    def name_in(cells: list[str]) -> str:
        return cells[column] if column < len(cells) else ""

    # pandas' header of 0, 1, 2 names no image, unless the other rows have bare numbers too.
    is_numbered = rows[0][1] == list(map(str, range(len(rows[0][1]))))
    start = int(is_numbered and any(is_image(name_in(cells)) for _, cells in rows))
    first = next(at for at in range(start, len(rows)) if index.knows(name_in(rows[at][1])))
    if by_spaces and column == 0 and _words_are_one_label([c for _, c in rows[first:] if index.knows(c[0])]):
        rows = [(line, text.trimmed([cells[0], " ".join(cells[1:])])) for line, cells in rows]
    known = [cells for _, cells in rows[first:] if index.knows(name_in(cells))]
    values, width = set(itertools.chain(*known)), max(map(len, known))
    usual = {_form(name_in(cells)) for cells in known[:1000]}
    bare_words = any(not is_image(form) and "0" not in form for form in usual)

    def is_an_images(cells: list[str]) -> bool:
        """Whether a row above the first that has a file is only one that has none."""
        name, rest = name_in(cells), [cell for at, cell in enumerate(cells) if cell and at != column]
        if not name or not rest:
            return False
        return (
            is_image(name)
            or (_form(name) in usual and any(map(str.isdigit, name)))
            or (bare_words and set(rest) <= values and not FILE_HEADER.search(name))
        )

    while first > start and is_an_images(rows[first - 1][1]) and len(rows[first - 1][1]) <= width + 1:
        first -= 1
    above = [cells for _, cells in rows[:first]]
    headers = [cells for cells in above if len(cells) > 1]
    # Of several lines, such as a title, the names and their units: the last that looks most like the names.
    header = max(
        reversed(headers),
        key=lambda cells: (len(cells) >= width - 1, len(set(cells)) >= width - 1),
        default=[],
    )
    # R, and CelebA's own list, have no name for the first column.
    if len(header) == width - 1 and all(len(cells) == width for cells in known):
        is_over_files = column < len(header) and FILE_HEADER.search(header[column])
        if not is_over_files or (column and FILE_HEADER.search(header[column - 1])):
            header = ["", *header]
    body = [(line, cells) for line, cells in rows[first:] if cells not in above]
    usual_width = sorted(map(len, known))[len(known) // 2]
    if header and usual_width <= len(header) < width:
        line, cells = next(row for row in body if len(row[1]) > len(header))
        raise UserError(
            f"{path}, line {line}: it has {len(cells)} cells, and the header {len(header)}; "
            "put quotes around a label that holds the separator, or name every column"
        )
    width = max(width, len(header))
    padded = [(line, (cells + [""] * width)[:width]) for line, cells in body]
    return LabelTable(path, header + [""] * (width - len(header)), padded, [column])


def _form(name: str) -> str:
    """`IMG_0042` and `IMG_7` have the same."""
    return re.sub("[0-9a-f]{8,}|[0-9]+", "0", name)
