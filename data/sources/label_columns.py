"""Which of a label table's columns hold the split and the labels."""

import re
import shlex
from collections import Counter
from collections.abc import Sequence

from pmoe import text
from pmoe.data.sources.label_table import LABEL_HEADER, ROW_NUMBER_HEADER, LabelTable
from pmoe.data.sources.source import split_named
from pmoe.data.sources.tables import PARTITION_HEADER, SPLITS, is_mark, number_in
from pmoe.errors import UserError

REMARK_HEADER = re.compile(r"(?i)(.*[ _.-])?(note|comment|remark|url|date|time|width|height|k?fold)s?")
ID_HEADER = re.compile(r"(?i:(.*[ _.-])?id)|.*[a-z]I[dD]")
MAX_GRADES = 20
"""A column with more values than this may hold measurements, or a value for each image."""


def split_column(table: LabelTable) -> tuple[int | None, list[str | None]]:
    """If there is one; and each row's split."""
    for at, name in enumerate(table.header if len(table.header) > 2 else []):
        if at in table.file_columns:
            continue
        cells = table.column(at)
        splits = {cell: split_named(cell) if len(cell) < 16 else None for cell in set(cells)}
        if re.match(r"(?i:is)[ _A-Z]", name) and (marked := split_named(name)) and all(map(is_mark, splits)):
            rest = "test" if marked == "train" else "train"
            return at, [marked if number_in(cell) == 1 else rest for cell in cells]
        if PARTITION_HEADER.fullmatch(name) and splits.keys() == {"0", "1", "2"}:
            return at, [SPLITS[int(cell)] for cell in cells]
        if all(splits.values()) and ("train" in splits.values() or PARTITION_HEADER.fullmatch(name)):
            return at, [splits[cell] for cell in cells]
        # A `set` of anything else may be a class.
        if (
            PARTITION_HEADER.fullmatch(name)
            and any(cells)
            and (any(splits.values()) or "set" not in name.lower())
        ):
            line, cell = next((line, own[at]) for line, own in table.rows if not splits[own[at]])
            raise UserError(
                f"{table.path}, line {line}: its {name} is {cell!r}; use train, validation or test"
            )
    return None, [None] * len(table.rows)


def holds_marks(table: LabelTable, column: int) -> bool:
    """Mostly, so that a slip in one is refused, and does not pass for another kind of column."""
    counts = Counter(filter(None, table.column(column)))
    return 2 * sum(count for cell, count in counts.items() if is_mark(cell)) > counts.total()


def _cannot_be_labels(table: LabelTable, column: int) -> bool:
    """Remarks, and row numbers and the like, which no two images share."""
    name, distinct = table.header[column], set(table.column(column))
    if REMARK_HEADER.fullmatch(name):
        return not holds_marks(table, column) or "fold" in name.lower()
    if len(distinct) < len(table.rows) or LABEL_HEADER.fullmatch(name):
        return False
    is_row_number = ROW_NUMBER_HEADER.fullmatch(name) and all(map(str.isdecimal, distinct))
    return bool(is_row_number or ID_HEADER.fullmatch(name)) or len(distinct) > MAX_GRADES


def _one_of_equals(table: LabelTable, columns: list[int]) -> int | None:
    """If they all sort the images alike, as a class's number and name do: one with names."""
    ways = len(set(zip(*(table.column(at) for at in columns), strict=True)))
    if any(len(set(table.column(at))) != ways for at in columns):
        return None
    return min(
        columns,
        key=lambda at: all(text.whole_number(cell) is not None for cell in table.column(at)),
        default=None,
    )


def label_columns(table: LabelTable, split: int | None, asked: Sequence[str]) -> list[int]:
    """One of labels, or several of marks."""
    if asked:
        return list(dict.fromkeys(table.column_named(name, "--label-column") for name in asked))
    filled = [
        at
        for at in range(len(table.header))
        if at not in (*table.file_columns, split) and any(table.column(at))
    ]
    if not filled:
        raise UserError(f"{table.path} has no column of labels beside the images' names; add one")
    columns = [at for at in filled if not _cannot_be_labels(table, at)] or filled
    marks = [at for at in columns if holds_marks(table, at)]
    named = [at for at in columns if LABEL_HEADER.fullmatch(table.header[at])]
    others = [at for at in columns if at not in marks]
    only_ids = len(marks) > 1 and all(ID_HEADER.fullmatch(table.header[at]) for at in others)
    if (not others or only_ids) and (not named or (len(marks) > 2 and set(named) <= set(marks))):
        return marks
    # Beside many columns of marks, a class may well be a summary of them, or the other way round.
    if len(set(marks) - set(named)) < 2 and (one := _one_of_equals(table, named or columns)) is not None:
        return [one]
    choices = [[table.name_of(at)] for at in columns if at not in marks or len(marks) < 3][:8]
    choices += [list(map(table.name_of, marks))] if len(marks) > 1 else []
    listed = ", or ".join(f"--label-column {shlex.join(names)}" for names in choices)
    raise UserError(f"several columns of {table.path} could hold the labels; give {listed}")
