"""What a label table's columns say: the split, and one class or many attributes an image."""

import re
import shlex
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pmoe import text
from pmoe.data.sources.label_table import ROW_NUMBER_HEADER, LabelTable
from pmoe.data.sources.source import split_named
from pmoe.data.sources.tables import PARTITION_HEADER, is_mark, number_in
from pmoe.errors import UserError

LABEL_HEADER = re.compile(
    r"(?i)(true|finding)?.?(label|class|categor(y|ie)|target|tag|specie|breed|diagnosi|dx)e?s?.?(id|idx|index|name)?"
)
ASIDE_HEADER = re.compile(
    r"(?i:(.*[ _.-])?(id|note|comment|remark|url|date|time|width|height|size|fold)s?)|.*[a-z]I[dD]"
)
VALIDATION_HEADER = re.compile(r"(?i)is.?val(id|idation)?")
UNKNOWN = {"", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "?"}
MAX_GRADES = 20


class Labels(NamedTuple):
    """For each of a table's rows."""

    classes: list[str | None] | None
    """None for a row whose label is unknown."""
    attributes: list[list[str] | None] | None
    """Those that it has."""
    attribute_names: Sequence[str] = ()
    """Where columns give them."""


def _cells(table: LabelTable, column: int) -> list[str]:
    return [cells[column] for _, cells in table.rows]


def split_column(table: LabelTable) -> tuple[int | None, list[str | None]]:
    """If there is one; and each row's split."""
    for at, name in enumerate(table.header if len(table.header) > 2 else []):
        if at in table.file_columns:
            continue
        cells = _cells(table, at)
        splits = {cell: split_named(cell) if len(cell) < 16 else None for cell in set(cells)}
        if VALIDATION_HEADER.fullmatch(name) and all(map(is_mark, splits)):
            return at, ["validation" if number_in(cell) == 1 else "train" for cell in cells]
        if PARTITION_HEADER.fullmatch(name) and splits.keys() == {"0", "1", "2"}:
            return at, [("train", "validation", "test")[int(cell)] for cell in cells]
        if all(splits.values()) and ("train" in splits.values() or PARTITION_HEADER.fullmatch(name)):
            return at, [splits[cell] for cell in cells]
        if PARTITION_HEADER.fullmatch(name) and any(splits.values()):
            line, cell = next((line, own[at]) for line, own in table.rows if not splits[own[at]])
            raise UserError(
                f"{table.path}, line {line}: its {name} is {cell!r}; use train, validation or test"
            )
    return None, [None] * len(table.rows)


def _holds_marks(table: LabelTable, column: int) -> bool:
    """Mostly, so that a slip in one is refused, and does not pass for another kind of column."""
    counts = Counter(filter(None, _cells(table, column)))
    return 2 * sum(count for cell, count in counts.items() if is_mark(cell)) > counts.total()


def _is_aside(table: LabelTable, column: int) -> bool:
    """Row numbers, ids and remarks."""
    name, distinct = table.header[column], set(_cells(table, column))
    if (
        ROW_NUMBER_HEADER.fullmatch(name)
        and len(distinct) == len(table.rows)
        and all(map(str.isdecimal, distinct))
    ):
        return True
    if LABEL_HEADER.fullmatch(name):
        return False
    if ASIDE_HEADER.fullmatch(name):
        return not _holds_marks(table, column) or name.lower().endswith("fold")
    return bool(PARTITION_HEADER.fullmatch(name)) or len(distinct) > max(MAX_GRADES, len(table.rows) / 2)


def _one_of_equals(table: LabelTable, columns: list[int]) -> int | None:
    """If they all sort the images alike, as a class's number and name do: one with names."""
    ways = len(set(zip(*(_cells(table, at) for at in columns), strict=True)))
    if any(len(set(_cells(table, at))) != ways for at in columns):
        return None
    return min(
        columns,
        key=lambda at: all(text.whole_number(cell) is not None for cell in _cells(table, at)),
        default=None,
    )


def label_columns(table: LabelTable, split: int | None, asked: Sequence[str]) -> list[int]:
    """One of labels, or several of marks."""
    if asked:
        return list(dict.fromkeys(table.column_named(name, "--label-column") for name in asked))
    filled = [
        at
        for at in range(len(table.header))
        if at not in (*table.file_columns, split) and any(_cells(table, at))
    ]
    if not filled:
        raise UserError(f"{table.path} has no column of labels beside the images' names; add one")
    columns = [at for at in filled if not _is_aside(table, at)] or filled
    marks = [at for at in columns if _holds_marks(table, at)]
    named = [at for at in columns if LABEL_HEADER.fullmatch(table.header[at])]
    if marks == columns and (not named or len(marks) > 2):
        return columns
    # Beside many columns of marks, a class may well be a summary of them, or the other way round.
    if len(set(marks) - set(named)) < 2 and (one := _one_of_equals(table, named or columns)) is not None:
        return [one]
    choices = [[table.name_of(at)] for at in columns if at not in marks or len(marks) < 3][:8]
    choices += [list(map(table.name_of, marks))] if len(marks) > 1 else []
    listed = ", or ".join(f"--label-column {shlex.join(names)}" for names in choices)
    raise UserError(f"several columns of {table.path} could hold the labels; give {listed}")


def read_labels(table: LabelTable, columns: list[int], kind: str | None, in_several_rows: bool) -> Labels:
    """`kind` is `single` or `multi`, if the user has said."""
    if len(columns) > 1 and (kind != "multi" or all(_holds_marks(table, at) for at in columns)):
        return _from_marks(table, columns, kind)
    cells = ["|".join(filter(None, (own[at] for at in columns))) for _, own in table.rows]
    distinct = set(cells) - UNKNOWN
    if kind == "single" or not (mark := _list_separator(table, distinct, kind, in_several_rows)):
        _refuse_measurements(table, distinct)
        return Labels([None if cell in UNKNOWN else cell for cell in cells], None)
    return Labels(None, [None if cell and cell in UNKNOWN else _listed(cell, mark) for cell in cells])


def _refuse_measurements(table: LabelTable, cells: set[str]) -> None:
    fractions = [cell for cell in cells if re.fullmatch(r"-?[0-9]*[.,][0-9]*[1-9][0-9]*", cell)]
    if len(fractions) > MAX_GRADES:
        raise UserError(
            f"{table.path} has measurements such as {min(fractions)}, and not classes; "
            "name the labels with --label-column"
        )


def _listed(cell: str, mark: str) -> list[str]:
    """Also as pandas writes a list."""
    return [name for part in cell.strip("[]{}").split(mark) if (name := part.strip(" '\""))]


def _list_separator(
    table: LabelTable, cells: set[str], kind: str | None, in_several_rows: bool
) -> str | None:
    """The one between the labels in a cell, if a cell may hold several."""
    if plain := next((mark for mark in "|;" if any(mark in cell for cell in cells)), None):
        return plain
    if cells and all(re.fullmatch(r"\[.*]", cell) for cell in cells):
        return ","
    mark = next((mark for mark in ", " if any(mark in cell for cell in cells)), None)
    if kind == "multi":
        return mark if mark and not in_several_rows else "|"
    lists = {cell: _listed(cell, mark or "|") for cell in sorted(cells)}
    words = {word for own in lists.values() for word in own}
    made_of_others = [cell for cell, own in lists.items() if len(own) > 1 and set(own) <= cells]
    if made_of_others or len(cells) > len(words):
        example = (made_of_others or [max(lists, key=lambda cell: len(lists[cell]))])[0]
        raise UserError(
            f"in {table.path}, {example!r} could be one class or several labels; "
            "give --label-kind single, or --label-kind multi"
        )
    return None


def _from_marks(table: LabelTable, columns: list[int], kind: str | None) -> Labels:
    names = [table.header[at] or f"column {at + 1}" for at in columns]
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise UserError(f"{table.path} has two columns named {name}; remove one")
    distinct = {at: set(_cells(table, at)) for at in columns}
    has_negatives = any(number_in(cell) in (0, -1) for own in distinct.values() for cell in own)
    for at, name in zip(columns, names, strict=True):
        if wrong := {cell for cell in distinct[at] if not is_mark(cell) and (cell or has_negatives)}:
            line, cell = next((line, cells[at]) for line, cells in table.rows if cells[at] in wrong)
            raise UserError(
                f"{table.path}, line {line}: {name} is {repr(cell) if cell else 'empty'}; "
                "use 1, and 0 or -1, or name the labels with --label-column"
            )
        if {0, -1} <= set(map(number_in, distinct[at])):
            raise UserError(
                f"{table.path} has both 0 and -1 for {name}, so one may mean unknown; use just one of them"
            )
    present = {cell for own in distinct.values() for cell in own if number_in(cell) == 1}
    attributes = [
        [name for at, name in zip(columns, names, strict=True) if cells[at] in present]
        for _, cells in table.rows
    ]
    other = next((row for row, own in zip(table.rows, attributes, strict=True) if len(own) != 1), None)
    if other and kind == "single":
        raise UserError(
            f"{table.path}, line {other[0]}: it does not mark exactly one class; "
            "mend it, or drop --label-kind"
        )
    return Labels(
        None if other or kind == "multi" else [own[0] for own in attributes], list(attributes), names
    )


def spellings(names: Sequence[str], notes: list[str]) -> dict[str, str]:
    """Each name's class. Those that differ only as typing or a spreadsheet makes them differ are one."""

    def plain(name: str) -> str:
        if (number := text.whole_number(name)) is not None and not name.isdecimal():
            return str(number)
        name = " ".join(unicodedata.normalize("NFC", name).split())
        return name[1:] if name[0] == "'" and name[1:].startswith(text.FORMULA_STARTS) else name

    def key(name: str) -> object:
        # A single letter may be a character to recognise, in either case.
        return (
            int(name) if name.isdecimal() and len(name) < 19 else name if len(name) == 1 else name.casefold()
        )

    usual: dict[object, str] = {}
    counts = Counter(names)
    for name in sorted(counts, key=lambda name: (-counts[name], name)):
        usual.setdefault(key(plain(name)), plain(name))
    result = {name: usual[key(plain(name))] for name in counts}
    if merged := [f"{name!r} as {own!r}" for name, own in result.items() if plain(name) != own]:
        notes.append(f"these labels are read as their usual spelling: {', '.join(merged[:10])}")
    return result
