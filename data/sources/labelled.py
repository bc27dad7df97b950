"""A folder of images whose labels are in tables."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from pmoe import text
from pmoe.data.info import MAX_ATTRIBUTES
from pmoe.data.sources import folder
from pmoe.data.sources.file_index import FileIndex, split_of
from pmoe.data.sources.files import File
from pmoe.data.sources.label_columns import label_columns, split_column
from pmoe.data.sources.label_table import LabelTable, read_table
from pmoe.data.sources.label_values import read_labels, spellings
from pmoe.data.sources.source import Sample, Source, split_named
from pmoe.errors import UserError

SHOWN = 10


class TableOptions(NamedTuple):
    paths: Sequence[Path] = ()
    file_column: str | None = None
    label_columns: Sequence[str] = ()
    kind: str | None = None
    """`single` or `multi`."""


class Entry(NamedTuple):
    """What one row says of one file."""

    file: File
    where: str
    split: str | None
    name: str | None
    """Of its class."""
    attributes: list[str] | None


def _some(things: Sequence[object]) -> str:
    more = f" and {len(things) - SHOWN:,} more" if len(things) > SHOWN else ""
    return ", ".join(map(str, things[:SHOWN])) + more


def _with_files(table: LabelTable, index: FileIndex, notes: list[str]) -> tuple[LabelTable, list[File]]:
    """The rows that have a file, and those files."""
    column, own_split = table.file_columns[0], split_named(table.path.stem)
    named = [row for row in table.rows if index.knows(row[1][column])]
    splits = dict(zip((line for line, _ in named), split_column(table._replace(rows=named))[1], strict=True))
    matches = {line: index.find(cells[column], splits[line] or own_split) for line, cells in named}
    # A row whose own file is missing must not take one of a like name from the row that spells it out.
    closest: dict[File, tuple[int, ...]] = {}
    for match in filter(None, matches.values()):
        for file in match.files:
            closest[file] = max(closest.get(file, ()), match.closeness)
    rows, files, missing = [], [], []
    for line, cells in table.rows:
        found = matches.get(line)
        if not found or not (own := [file for file in found.files if closest[file] == found.closeness]):
            missing.append(f"{cells[column] or 'no name'} (line {line})")
        elif len(own) > 1:
            raise UserError(
                f"{table.path}, line {line}: {cells[column]} could be {own[0].name} or {own[1].name}; "
                "write its path in the table, or leave the others out with --exclude"
            )
        else:
            rows.append((line, cells))
            files.append(own[0])
    if not rows:
        raise UserError(f"no row of {table.path} has its file, such as {missing[0]}; check --source")
    if missing:
        notes.append(
            f"{len(missing):,} rows of {table.path} have no file, and are left out: {_some(missing)}"
        )
    return table._replace(rows=rows), files


def _entries(
    path: Path, index: FileIndex, options: TableOptions, notes: list[str]
) -> tuple[list[Entry], Sequence[str]]:
    """Also the attributes' names, where columns give them."""
    table, files = _with_files(read_table(path, index, options.file_column), index, notes)
    at, splits = split_column(table)
    columns = label_columns(table, at, options.label_columns)
    labels = read_labels(table, columns, options.kind, len(set(files)) < len(files))
    used = {*table.file_columns, at, *columns}
    reading = f"{path} names the images in column {table.name_of(table.file_columns[0])}"
    kind = "class" if labels.classes else "attributes"
    reading += f", and their {kind} in {_some([*map(table.name_of, columns)])}"
    if unused := [
        table.name_of(at) for at in range(len(table.header)) if at not in used and table.header[at]
    ]:
        reading += f"; it is not read for {_some(unused)} (--label-column)"
    notes.append(reading)
    own_split, nothing = split_named(path.stem) if len(options.paths) > 1 else None, [None] * len(files)
    fields = zip(
        files, table.rows, splits, labels.classes or nothing, labels.attributes or nothing, strict=True
    )
    entries = [
        Entry(file, f"{path}, line {line}", split or own_split, name, attributes)
        for file, (line, _), split, name, attributes in fields
    ]
    return entries, labels.attribute_names


def _merged(entries: list[Entry], kind: str | None) -> dict[File, Entry]:
    """One for each file. Only with several labels an image may its rows differ."""
    by_file: dict[File, Entry] = {}
    for entry in entries:
        first = by_file.setdefault(entry.file, entry)
        if first.split != entry.split:
            raise UserError(
                f"{entry.where}: {entry.file.name} is in another split in {first.where}; remove one row"
            )
        if kind == "multi":
            by_file[entry.file] = first._replace(
                attributes=[*(first.attributes or []), *(entry.attributes or [])]
            )
        elif (first.name, set(first.attributes or ())) != (entry.name, set(entry.attributes or ())):
            raise UserError(
                f"{entry.where}: {entry.file.name} has another label in {first.where}; remove one row, "
                "or give --label-kind multi if an image may have several"
            )
    return by_file


def in_order(names: set[str]) -> list[str]:
    numbers = {name: text.whole_number(name) for name in names}
    return sorted(names) if None in numbers.values() else sorted(names, key=lambda name: numbers[name] or 0)


def read(images: Iterable[File], options: TableOptions) -> Source:
    files = list(images)
    index, notes = FileIndex(files), list[str]()
    tables = [_entries(each, index, options, notes) for each in options.paths]
    entries, columns = [entry for own, _ in tables for entry in own], list(tables[0][1])
    if unlike := [
        each for each, (_, own) in zip(options.paths, tables, strict=True) if set(own) != set(columns)
    ]:
        raise UserError(
            f"{unlike[0]} has other columns of labels than {options.paths[0]}; give tables with the same"
        )
    listed = {entry.file for entry in entries}
    if unlisted := [file.name for file in files if file not in listed]:
        notes.append(f"{len(unlisted):,} images have no row, and are left out: {_some(unlisted)}")
    if unknown := [f"{e.file.name} ({e.where})" for e in entries if e.name is None and e.attributes is None]:
        notes.append(f"{len(unknown):,} rows have no label, and are left out: {_some(unknown)}")
    entries = [entry for entry in entries if entry.name is not None or entry.attributes is not None]

    # One table may happen to have a single label in each row, and another several.
    single = all(entry.name is not None for entry in entries)
    if not single:
        entries = [
            e._replace(name=None, attributes=e.attributes or ([e.name] if e.name else [])) for e in entries
        ]
    if not columns:
        usual = spellings(
            [name for e in entries for name in ([e.name] if e.name else e.attributes or [])], notes
        )
        entries = [
            e._replace(
                name=e.name and usual[e.name],
                attributes=e.attributes and [usual[name] for name in e.attributes],
            )
            for e in entries
        ]
    by_file = _merged(entries, options.kind)
    attributes = columns or in_order({name for entry in entries for name in entry.attributes or ()})
    classes = (columns or in_order({entry.name for entry in entries if entry.name})) if single else []
    if len(classes) < 2 and (single or not attributes):
        raise UserError(
            f"{options.paths[0]} gives the classes {classes} only; name the labels with --label-column"
        )
    if len(attributes) > MAX_ATTRIBUTES:
        raise UserError(
            f"{options.paths[0]} has {len(attributes):,} attributes; use at most {MAX_ATTRIBUTES:,}"
        )
    splits = _samples([by_file[file] for file in files if file in by_file], classes, attributes)
    return Source(folder.with_test_split(splits, notes), classes, (3, 64, 64), attributes, notes)


def _samples(entries: list[Entry], classes: list[str], attributes: list[str]) -> dict[str, list[Sample]]:
    """By split: the tables' or else, if there are some for training and others, the folders'."""
    named = [entry.split for entry in entries]
    if any(named) and None in named:
        raise UserError(
            f"{entries[named.index(None)].where}: other tables have a split, and this one none; "
            "put train, val or test in its file's name"
        )
    if not any(named):
        named = [split_of(entry.file) for entry in entries]
        if None in named or "train" not in named:
            named = [None] * len(entries)
    labels, bits = ({name: at for at, name in enumerate(names)} for names in (classes, attributes))
    splits: dict[str, list[Sample]] = defaultdict(list)
    for entry, split in zip(entries, (name or "train" for name in named), strict=True):
        marks = sum(1 << bits[name] for name in set(entry.attributes or ()))
        key = f"{split}_{len(splits[split]):07d}"
        splits[split].append(Sample(key, entry.file, labels.get(entry.name or "", 0), marks))
    if "train" not in splits:
        raise UserError(f"the labels are all for the {' and '.join(splits)} split; add some for training")
    return dict(splits)
