"""What a label table's cells say: one class or many attributes an image."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from pmoe import text
from pmoe.data.sources.label_columns import MAX_GRADES, holds_marks
from pmoe.data.sources.label_table import LabelTable
from pmoe.data.sources.tables import TICKS, is_mark, number_in
from pmoe.errors import UserError

UNKNOWN = {"", "nan", "NaN", "NA", "N/A", "n/a", "#N/A", "<NA>", "NULL", "null", "?"} | {
    f"#{error}" for error in ("DIV/0!", "NAME?", "NULL!", "NUM!", "REF!", "VALUE!")
}
BRACKETED = re.compile(r"\[.*]|\(.*\)|\{.*}", re.DOTALL)


class Labels(NamedTuple):
    """For each of a table's rows."""

    classes: list[str | None] | None
    """None for a row whose label is unknown."""
    attributes: list[list[str] | None] | None
    """Those that it has."""
    attribute_names: Sequence[str] = ()
    """Where columns give them."""


def read_labels(table: LabelTable, columns: list[int], kind: str | None, in_several_rows: bool) -> Labels:
    """`kind` is `single` or `multi`, if the user has said."""
    if len(columns) > 1 and (kind != "multi" or all(holds_marks(table, at) for at in columns)):
        return _from_marks(table, columns, kind)
    cells = ["|".join(filter(None, (own[at] for at in columns))) for _, own in table.rows]
    distinct, name = set(cells) - UNKNOWN, table.name_of(columns[0])
    if kind == "multi":
        if len(columns) == 1 and holds_marks(table, columns[0]) and all(map(is_mark, distinct)):
            return _from_marks(table, columns, kind)
    elif distinct <= TICKS:
        return Labels([name if cell in TICKS else None if cell else f"not {name}" for cell in cells], None)
    if kind == "single" or not (mark := _list_separator(table, name, distinct, kind, in_several_rows)):
        _refuse_measurements(table, distinct)
        return Labels([None if cell in UNKNOWN else cell for cell in cells], None)
    lists = {cell: _listed(cell, mark) for cell in distinct}
    lengths, values = set(map(len, lists.values())), {value for own in lists.values() for value in own}
    if len(lengths) == 1 and max(lengths) > 1 and all(map(is_mark, values)):
        # Vectors of 0 and 1, whose places are the attributes.
        vectors = [
            (line, lists.get(cell, [""] * max(lengths)))
            for (line, _), cell in zip(table.rows, cells, strict=True)
        ]
        places = list(range(max(lengths)))
        return _from_marks(table._replace(header=list(map(str, places)), rows=vectors), places, kind)
    return Labels(None, [lists.get(cell, None if cell else []) for cell in cells])


def _refuse_measurements(table: LabelTable, cells: set[str]) -> None:
    fractions = [cell for cell in cells if re.fullmatch(r"-?[0-9]*[.,][0-9]*[1-9][0-9]*", cell)]
    if len(fractions) > MAX_GRADES:
        raise UserError(
            f"{table.path} has measurements such as {min(fractions)}, and not classes; "
            "name the labels with --label-column"
        )


def _listed(cell: str, mark: str) -> list[str]:
    """Also as pandas and NumPy write a list, a tuple or a set."""
    if not BRACKETED.fullmatch(cell):
        parts = cell.split(mark)
    elif quoted := re.findall(r"""'([^']*)'|"([^"]*)\"""", cell):
        parts = list(map("".join, quoted))
    else:
        parts = cell[1:-1].split("," if "," in cell else None)
    return [name for part in parts if (name := part.strip())]


def _list_separator(
    table: LabelTable, name: str, cells: set[str], kind: str | None, in_several_rows: bool
) -> str | None:
    """The one between the labels in a cell, if a cell may hold several."""
    if cells and all(map(BRACKETED.fullmatch, cells)):
        return ","
    mark = next((mark for mark in "|;, " if any(mark in cell for cell in cells)), None)
    if kind == "multi":
        return mark if mark and (mark in "|;" or not in_several_rows) else "|"
    if mark is None:
        return None
    lists = {cell: _listed(cell, mark) for cell in sorted(cells) if mark in cell}
    uses = Counter(word for cell in cells for word in set(lists.get(cell, [cell])))
    # Names of classes have commas and spaces, and hardly ever the other two.
    numbers = all(map(_is_whole_number, uses))
    if (mark in "|;" and len(lists) > 1) or (mark == " " and numbers) or name.lower() == "tags":
        return mark
    if all(map(_is_whole_number, cells)):
        return None
    # The words of tags recur in other combinations, where most names have a word of their own.
    recombined = [cell for cell, own in lists.items() if all(uses[word] > 1 for word in own)]
    made_of_others = [cell for cell, own in lists.items() if set(own) <= cells]
    is_plural = name.lower().endswith(("labels", "attributes", "categories")) and max(uses.values()) > 1
    if mark in "|;" or numbers or is_plural or made_of_others or 2 * len(recombined) >= len(lists):
        raise UserError(
            f"in {table.path}, {(made_of_others or recombined or [*lists])[0]!r} could be one class or "
            "several labels; give --label-kind single, or --label-kind multi"
        )
    return None


def _is_whole_number(cell: str) -> bool:
    return text.whole_number(cell) is not None


def _from_marks(table: LabelTable, columns: list[int], kind: str | None) -> Labels:
    names = [table.header[at] or f"column {at + 1}" for at in columns]
    for name in (name for name, count in Counter(names).items() if count > 1):
        raise UserError(f"{table.path} has two columns named {name}; remove one")
    has_negatives = any(number_in(cell) in (0, -1) for at in columns for cell in set(table.column(at)))
    # Where absence is written out, a row with nothing in it has no labels yet.
    unknown = {
        line for line, cells in table.rows if has_negatives and all(cells[at] in UNKNOWN for at in columns)
    }
    rows, present = [row for row in table.rows if row[0] not in unknown], set[str]()
    for at, name in zip(columns, names, strict=True):
        distinct = {cells[at] for _, cells in rows}
        if wrong := {cell for cell in distinct if not is_mark(cell) and (cell or has_negatives)}:
            line, cell = next((line, cells[at]) for line, cells in rows if cells[at] in wrong)
            raise UserError(
                f"{table.path}, line {line}: {name} is {repr(cell) if cell else 'empty'}; "
                "use 1, and 0 or -1, or name the labels with --label-column"
            )
        if {0, -1} <= set(map(number_in, distinct)):
            raise UserError(
                f"{table.path} has both 0 and -1 for {name}, so one may mean unknown; use just one of them"
            )
        present |= {cell for cell in distinct if number_in(cell) == 1}
    found = {
        line: [name for at, name in zip(columns, names, strict=True) if cells[at] in present]
        for line, cells in rows
    }
    other = next((line for line, own in found.items() if len(own) != 1), None)
    if other and kind == "single":
        raise UserError(
            f"{table.path}, line {other}: it does not mark exactly one class; mend it, or drop --label-kind"
        )
    attributes = [found.get(line) for line, _ in table.rows]
    classes = None if other or kind == "multi" else [own[0] if own else None for own in attributes]
    return Labels(classes, attributes, names)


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
