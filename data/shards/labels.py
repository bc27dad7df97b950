"""From the labels in other tools' shards, and a file of class names, to numbered classes."""

import re
import unicodedata
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pmoe import text
from pmoe.errors import UserError

MAX_CLASSES = 100_000
MAX_BYTES = 16 * 2**20
NUMBERED_LINE = re.compile(r"([0-9]{1,9})[:.)=]?\s+(\S.*)")
HEADING = re.compile(r"(?i)(#.*|((class|label|category|categorie)(es|s)?|name|names|id|idx|index|[\s_:-])+)")
NAME_COLUMNS = ("name", "class_?name|label_?name|category_?name", "class|category|label")
TITLE_LINES = 4
"""With up to this many names too many, the first could as well be titles or a header."""


class Listed(NamedTuple):
    """A file of class names."""

    file: Path
    names: dict[int, str]
    """By their numbers if the file gives those, and otherwise from 0."""
    numbered: bool
    doubtful: int = 0
    """How many of the first look like a title or a header, though they could be classes."""
    otherwise: "Listed | None" = None
    """The reading in which a line such as `1 star` is a name, and not a number with a name."""


def read_names(file: Path) -> Listed:
    """A name a line, or a number and a name in either order, perhaps under a title or a header."""
    try:
        if file.stat().st_size > MAX_BYTES:
            raise UserError(f"--classes {file} is over the limit of 16 MiB; is it the right file?")
        content = text.decode(file.read_bytes(), f"--classes {file}")
    except OSError as error:
        raise UserError(f"cannot read --classes {file} ({error.strerror}); check the path") from None
    if content.lstrip().startswith(("{", "[")):
        raise UserError(f"--classes {file} looks like JSON; give text with a name a line")
    content = re.sub(r"(?m)^```.*", "", content)
    table = _under_header(text.rows(content, mark := text.separator(content), file))
    numbered = _numbered([(line, cells) for line, cells in table if cells], file)
    if numbered and any(len(cells) > 1 for _, cells in table):
        return Listed(file, numbered, True)
    if any(len(cells) > 1 for _, cells in table) and sum(bool(cells) for _, cells in table) == 1:
        table = [(line, [cell]) for line, cells in table for cell in cells]
    elif any(len(list(filter(None, cells))) > 1 for _, cells in table):
        if mark != ",":
            raise UserError(f"--classes {file} has several columns; keep the names, and their numbers if any")
        # Names hold commas, as ImageNet's do.
        table = text.rows(content, None, file)
    lines = [cells[-1] if cells else "" for _, cells in table]
    names = list(filter(None, lines))
    if len(names) < 2:
        raise UserError(f"--classes {file} names {len(names)} classes; give a name a line")
    # A title is followed by a header, or by the only gap in the list.
    blocks = "\n".join(lines).strip("\n").split("\n\n")
    doubtful = 1 if len(blocks) == 2 and "\n" not in blocks[0] else 0
    headers = [at + 1 for at, name in enumerate(names[: TITLE_LINES + 1]) if HEADING.fullmatch(name)]
    plain = Listed(file, dict(enumerate(names)), False, max([doubtful, *headers]))
    # `0 fingers`, `1 finger` and `2 fingers` differ only by their numbers.
    distinct = len(set(numbered.values())) > 0.9 * len(numbered)
    return Listed(file, numbered, True, otherwise=plain) if distinct else plain


def _under_header(table: list[text.Row]) -> list[text.Row]:
    """The rows below a header of several columns, cut to their number, if they have one, and their name."""
    filled = [(line, cells) for line, cells in table if cells]
    for at, (_, header) in enumerate(filled[: TITLE_LINES + 1]):
        body = filled[at + 1 :]
        if len(header) < 2 or not body or any(_number(cell) is not None for cell in header):
            continue
        cell = [[cells[n] if n < len(cells) else "" for _, cells in body] for n in range(len(header))]
        numbers = [n for n, own in enumerate(cell) if all(_number(each) is not None for each in own)]
        names = [
            n
            for pattern in NAME_COLUMNS
            for n, name in enumerate(header)
            if re.fullmatch(pattern, name.lower().replace(" ", "_")) and n not in numbers
        ]
        if names:
            # A column of numbers may as well count each class's images.
            ids = [n for n in numbers if HEADING.fullmatch(header[n])] or [n for n in numbers if n == 0]
            if not all(cell[names[0]]):
                break
            return [
                (line, [cell[n][row] for n in (*ids[:1], names[0])]) for row, (line, _) in enumerate(body)
            ]
    return table


def _numbered(table: list[text.Row], file: Path) -> dict[int, str]:
    """Empty unless the rows have numbers, from the first that has one to the last."""
    pairs = [_pair(cells) for _, cells in table]
    first = next((at for at, pair in enumerate(pairs[: TITLE_LINES + 2]) if pair), len(pairs))
    if len(pairs) - first < 2 or not all(pairs[first:]):
        return {}
    names = dict(filter(None, pairs))
    in_sequence = min(names) <= 1 and max(names) - min(names) + 1 == len(pairs) - first
    if len(table[first][1]) == 1 and not in_sequence:
        # Names such as `30 mph`.
        return {}
    if len(names) < len(pairs) - first:
        raise UserError(f"--classes {file} gives one number to two names; give each its own")
    return dict(sorted(names.items()))


def _pair(cells: list[str]) -> tuple[int, str] | None:
    cells = list(filter(None, cells))
    if len(cells) == 1:
        return (int(match[1]), match[2]) if (match := NUMBERED_LINE.fullmatch(cells[0])) else None
    # pandas numbers the rows that it saves, before any number of their own.
    if len(cells) == 3 and None not in map(_number, cells[:2]):
        cells = cells[1:]
    if (number := _number(cells[0])) is not None:
        return number, ", ".join(cells[1:])
    return None if (number := _number(cells[-1])) is None else (number, ", ".join(cells[:-1]))


def _number(label: str) -> int | None:
    return None if (number := text.whole_number(label)) is None or number < 0 else number


def resolve(
    seen: Mapping[str, str], listed: Listed | None, kind: str | None
) -> tuple[list[str], dict[str, int]]:
    """The classes, and each label's place among them. `seen` has a sample to name for every label.

    Whether labels are `names` or `numbers` is decided once, for all of them, unless `kind` says.
    """
    numbers = {label: number for label in seen if (number := _number(label)) is not None}
    if listed and listed.otherwise:
        with suppress(UserError):
            return _by_file(seen, numbers, listed, kind)
        listed = listed.otherwise
    if listed:
        return _by_file(seen, numbers, listed, kind)
    if kind == "names" or not (kind or any(re.fullmatch(r"[-+.\d]*", label) for label in seen)):
        classes = sorted(seen)
        if len(classes) > MAX_CLASSES:
            raise UserError(f"the shards have over {MAX_CLASSES:,} labels; choose another --label-field")
        return classes, {name: at for at, name in enumerate(classes)}
    for label in (label for label in seen if numbers.get(label, MAX_CLASSES) >= MAX_CLASSES):
        raise UserError(
            f"{seen[label]} has the label {label[:40]!r}, which is no number from 0 to {MAX_CLASSES - 1}; "
            "mend it, or give --labels-are names"
        )
    return list(map(str, range(max(numbers.values()) + 1))), numbers


def _by_file(
    seen: Mapping[str, str], numbers: dict[str, int], listed: Listed, kind: str | None
) -> tuple[list[str], dict[str, int]]:
    file, names, folded = listed.file, listed.names, set(map(_folded, seen))
    if listed.doubtful and not any(_folded(names[at]) in folded for at in range(listed.doubtful)):
        rest = list(names.values())[listed.doubtful :]
        if max(numbers.values(), default=-1) == len(rest) - 1 or folded <= set(map(_folded, rest)):
            names = dict(enumerate(rest))
    classes, place = list(names.values()), {number: at for at, number in enumerate(names)}
    as_numbers = {label: place[number] for label, number in numbers.items() if number in place}
    as_names = _look_up(seen, classes)
    if all(_number(name) is None for name in classes):
        # No label can be read in two ways.
        readings = [as_numbers | as_names]
    else:
        readings = [as_names] if kind == "names" else [as_numbers] if kind else [as_names, as_numbers]
    whole = [reading for reading in readings if len(reading) == len(seen)]
    if not whole:
        label = next(label for label in seen if label not in max(readings, key=len))
        raise UserError(
            f"{seen[label]} has the label {label[:40]!r}, which is neither a number from {min(names)} to "
            f"{max(names)} nor one name in --classes {file}; "
            "add it, or start each line with its label, as in `1,NAME`"
        )
    if label := next((label for label in seen if whole[0][label] != whole[-1][label]), ""):
        raise UserError(
            f"the label {label} could be the class named {label!r}, or number {label} in --classes {file}, "
            f"which is {classes[as_numbers[label]]!r}; give --labels-are names, or --labels-are numbers"
        )
    used = set(whole[0].values())
    spare = len(classes) - 1 - max(used) if whole[0] == as_numbers else min(used)
    if (
        not (listed.numbered or kind)
        and spare
        and (spare <= TITLE_LINES or (listed.doubtful and names is listed.names))
    ):
        raise UserError(
            f"--classes {file} has {spare} more lines than the labels need, so {classes[0]!r} could be "
            "a title or the first class; remove the title, or keep every line with --labels-are "
            + ("numbers" if whole[0] == as_numbers else "names")
        )
    return classes, whole[0]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).casefold()


def _look_up(labels: Mapping[str, str], classes: list[str]) -> dict[str, int]:
    """The labels that name just one class: as they are spelt, or else in another letter case."""
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for at, name in enumerate(classes):
        exact.setdefault(name, []).append(at)
        loose.setdefault(_folded(name), []).append(at)
    found = {label: exact.get(label) or loose.get(_folded(label), []) for label in labels}
    return {label: places[0] for label, places in found.items() if len(places) == 1}
