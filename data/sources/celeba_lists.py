"""CelebA's lists of attributes and of the partition, as released or as a spreadsheet saves them."""

import re
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from pmoe import text
from pmoe.data.info import MAX_ATTRIBUTES
from pmoe.data.sources.files import File
from pmoe.data.sources.source import split_named
from pmoe.data.sources.tables import FILE_HEADER, PARTITION_HEADER, SPLITS, is_image, is_mark, number_in
from pmoe.errors import UserError

_NAMES = """5_o_Clock_Shadow Arched_Eyebrows Attractive Bags_Under_Eyes Bald Bangs Big_Lips Big_Nose
Black_Hair Blond_Hair Blurry Brown_Hair Bushy_Eyebrows Chubby Double_Chin Eyeglasses Goatee Gray_Hair
Heavy_Makeup High_Cheekbones Male Mouth_Slightly_Open Mustache Narrow_Eyes No_Beard Oval_Face Pale_Skin
Pointy_Nose Receding_Hairline Rosy_Cheeks Sideburns Smiling Straight_Hair Wavy_Hair Wearing_Earrings
Wearing_Hat Wearing_Lipstick Wearing_Necklace Wearing_Necktie Young"""
OFFICIAL = {name.lower().replace("_", ""): name for name in _NAMES.split()}


class Table(NamedTuple):
    above: list[list[str]]
    """The lines before the first row: any title, count and header."""
    rows: list[text.Row]
    file_column: int
    notes: list[str]


def key_of(name: str) -> str:
    """Without any folder, or the ending, since the lists say .jpg for the PNG release too."""
    return name.replace("\\", "/").rpartition("/")[2].rpartition(".")[0].replace(".", "_")


def _official(name: str) -> str | None:
    return OFFICIAL.get(re.sub(r"[\W_]", "", name.lower()))


def _lines(file: File) -> Iterator[text.Row]:
    content = text.decode(file.read(), file)
    for line, cells in text.rows(content, text.separator(content) or " ", file):
        # A spreadsheet puts each line of the text lists in one cell.
        if cells := cells[0].split() if len(cells) == 1 else cells:
            yield line, cells


def _table(file: File) -> Table:
    lines = list(_lines(file))
    first = next((at for at, (_, cells) in enumerate(lines) if any(map(is_image, cells))), None)
    if first is None:
        raise UserError(f"{file} has no row with an image's name, such as 000001.jpg; add that column")
    column = next(at for at, cell in enumerate(lines[first][1]) if is_image(cell))
    table, left_out = Table([cells for _, cells in lines[:first]], [], column, []), []
    for line, cells in lines[first:]:
        if len(cells) > column and is_image(cells[column]):
            table.rows.append((line, cells))
        elif any(map(is_image, cells)):
            raise UserError(
                f"{file}, line {line}: the image's name is not in column {column + 1}; mend the row"
            )
        elif cells not in table.above:
            left_out.append(line)
    if left_out:
        table.notes.append(f"{len(left_out):,} lines of {file} name no image, such as line {left_out[0]}")
    return table


def _header(table: Table, file: File) -> list[str]:
    """A name, perhaps empty, for each column."""
    # Of several lines above the rows, the header names the most.
    header = max(
        table.above, key=lambda cells: (sum(map(bool, map(_official, cells))), len(set(cells))), default=[]
    )
    (line, cells), column = table.rows[0], table.file_column
    if not 0 < len(header) <= 2 * MAX_ATTRIBUTES or all(number_in(name) is not None for name in header):
        raise UserError(f"{file} needs a line of 1 to {MAX_ATTRIBUTES} attribute names above line {line}")
    # The text list has no name for the column of files, and pandas none for its row numbers.
    over_files = header[column] if column < len(header) else ""
    one_short = len(header) + 1 == len(cells)
    if _official(over_files) or (
        one_short and not any(map(_official, header)) and not FILE_HEADER.search(over_files)
    ):
        named = next((at for at, name in enumerate(header) if name and not FILE_HEADER.search(name)), 0)
        first = min(named, next((at for at, name in enumerate(header) if _official(name)), named))
        return [""] * (column + 1 - first) + header
    return header


def _attribute_columns(table: Table, header: list[str], file: File) -> dict[str, int]:
    """The release's attributes in its order, whatever the file's, then any other column of marks."""
    columns: dict[str, int] = {}
    ignored = []
    for at, name in enumerate(header):
        if at == table.file_column or not name:
            continue
        if _official(name) or (not PARTITION_HEADER.fullmatch(name) and _holds_marks(table, at)):
            if columns.setdefault(_official(name) or name, at) != at:
                raise UserError(f"{file} has two columns named {name}; remove one")
        else:
            ignored.append(name)
    if not 0 < len(columns) <= MAX_ATTRIBUTES:
        raise UserError(
            f"{file} has {len(columns)} columns of 1, and -1 or 0; it needs 1 to {MAX_ATTRIBUTES}"
        )
    if ignored:
        table.notes.append(f"in {file}, these columns are not attributes: {', '.join(ignored)}")
    return {name: columns[name] for name in OFFICIAL.values() if name in columns} | columns


def _holds_marks(table: Table, at: int) -> bool:
    return all(at < len(cells) and is_mark(cells[at]) for _, cells in table.rows)


def read_attributes(file: File) -> tuple[list[str], dict[str, int], list[str]]:
    """The attributes' names, each image's as bits, and notes for the user."""
    table = _table(file)
    header = _header(table, file)
    names = list(columns := _attribute_columns(table, header, file))
    marks: dict[str, int] = {}
    places, used = [columns[name] for name in reversed(names)], set[str]()
    needed, named = (
        max(places) + 1,
        sum(1 for at, name in enumerate(header) if name and at != table.file_column),
    )
    for line, cells in table.rows:
        image = cells[table.file_column]
        if len(cells) > len(header) and "" in cells:
            # Cutting the text list at every space leaves an empty cell before each 1.
            cells = list(filter(None, cells))
        if len(cells) < needed or (len(cells) > len(header) and number_in(cells[len(header)]) is not None):
            raise UserError(
                f"{file}, line {line}: {image} has {len(cells) - len(header) + named} values for {named} "
                "attributes; mend the row or the header, or download the file again"
            )
        values = [cells[at] for at in places]
        used.update(values)
        try:
            bits = int("".join(map(_bit, values)), 2)
        except KeyError as error:
            raise UserError(
                f"{file}, line {line}: {image} has the value {error}; use 1, and -1 or 0"
            ) from None
        if marks.setdefault(key_of(image), bits) != bits:
            raise UserError(f"{file}, line {line}: {image} already has other values; remove one row")
    if {0, -1} <= set(map(number_in, used)):
        _refuse_unknowns(table, columns, file)

    notes = table.notes
    for stated in (int(cells[0]) for cells in table.above if len(cells) == 1 and cells[0].isdecimal()):
        if stated != len(marks):
            notes.append(f"{file} says {stated:,} rows and has {len(marks):,}")
    return names, marks, notes


@cache
def _bit(cell: str) -> str:
    if (number := number_in(cell)) not in (1, 0, -1):
        raise KeyError(cell)
    return "1" if number == 1 else "0"


def _refuse_unknowns(table: Table, columns: dict[str, int], file: File) -> None:
    for name, at in columns.items():
        if {0, -1} <= {number_in(cells[at]) for _, cells in table.rows}:
            raise UserError(
                f"{file} has both 0 and -1 for {name}, so one may mean unknown; use just one of them"
            )


def read_partition(file: File) -> dict[str, str]:
    table = _table(file)
    (_, first), header = table.rows[0], table.above[-1] if table.above else []
    named = [at for at, name in enumerate(header) if PARTITION_HEADER.fullmatch(name)]
    others = [at for at, cell in enumerate(first) if cell and at != table.file_column]
    if len(named) == 1 and len(header) == len(first):
        others = named
    elif len(others) > 1:
        others = [at for at in others if all(_split_in(cells, at) for _, cells in table.rows)]
    if len(others) != 1:
        raise UserError(f"{file} needs one column of 0, 1 and 2; put `partition` above it in a header")
    partition: dict[str, str] = {}
    for line, cells in table.rows:
        if not (split := _split_in(cells, others[0])):
            raise UserError(
                f"{file}, line {line}: {' '.join(cells)[:60]!r} should be an image's name, then 0, 1 or 2"
            )
        if partition.setdefault(key_of(image := cells[table.file_column]), split) != split:
            raise UserError(f"{file}, line {line}: {image} is already in another split; remove one row")
    return partition


def _split_in(cells: list[str], at: int) -> str | None:
    cell = cells[at] if at < len(cells) else ""
    return split_named(cell) if cell.isalpha() else SPLITS.get(number_in(cell))  # type: ignore[arg-type]
