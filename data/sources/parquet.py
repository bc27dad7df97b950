"""Hugging Face's layout: Parquet files named for their splits, with a column of images and one of labels."""

import bisect
import itertools
import json
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from pmoe.data import images
from pmoe.data.sources.files import list_files, stamp_of
from pmoe.data.sources.folder import with_test_split, without
from pmoe.data.sources.labelled import in_order
from pmoe.data.sources.lazy import Lazy, picked
from pmoe.data.sources.source import Source, numbered, split_named
from pmoe.errors import UserError

MAX_CLASSES = 100_000
HIDDEN = -1
SHARD_NUMBER = re.compile(r"-\d+-of-\d+.*|\d+")
PROBES = 64
BUFFER_BYTES, BATCH_ROWS = 2**20, 64


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, pa.ArrowException) as error:
        cause = str(error).splitlines()[0]
        raise UserError(f"{path} is not a whole Parquet file ({cause}); download it again") from None


class _Cursor:
    """Reads on through a row group, which may be far larger than memory allows."""

    def __init__(self, path: Path, column: str, group: int) -> None:
        self.file, self.column, self.group = pq.ParquetFile(path, buffer_size=BUFFER_BYTES), column, group
        self._rewind()

    def _rewind(self) -> None:
        self.batches = self.file.iter_batches(BATCH_ROWS, [self.group], [self.column], use_threads=False)
        self.first, self.cells = 0, pa.array([])

    def cell(self, row: int) -> Any:
        if row < self.first:
            self._rewind()
        try:
            while row >= self.first + len(self.cells):
                self.first, self.cells = self.first + len(self.cells), next(self.batches).column(0)
        except BaseException:
            self._rewind()
            raise
        return self.cells[row - self.first].as_py()


@lru_cache(1)
def _cursor(path: Path, column: str, group: int, stamp: object, pid: int) -> _Cursor:
    return _Cursor(path, column, group)


class Row(NamedTuple):
    """An image file in a cell."""

    path: Path
    column: str
    group: int
    in_group: int
    in_file: int

    def __str__(self) -> str:
        return f"{self.path}, row {self.in_file}"

    @property
    def name(self) -> PurePosixPath:
        return PurePosixPath(f"{self.path.name}:{self.in_file}")

    def read(self) -> bytes:
        with _reading(self.path):
            cursor = _cursor(self.path, self.column, self.group, stamp_of(self.path), os.getpid())
            cell = cursor.cell(self.in_group)
        # A path in a stranger's file is never followed.
        if not (data := cell["bytes"] if isinstance(cell, dict) else cell):
            raise UserError(f"{self} holds no image's bytes; save the data set with its images embedded")
        images.refuse_large(len(data), str(self))
        return data

    def stamp(self) -> object:
        return self.column, self.in_file, stamp_of(self.path)


def _paths_by_split(source: Path, scratch: Path, exclude: Sequence[str]) -> dict[str, list[Path]]:
    if source.is_file() and source.suffix.lower() == ".parquet":
        return {"train": [source]}
    files = without(list_files(source, scratch), exclude).where(
        lambda _, name: name.lower().endswith(".parquet")
    )
    if not files or not files.unpacked:
        raise UserError(f"{source} is no folder of .parquet files; give the data set's folder, unpacked")
    paths, versions = defaultdict(list), defaultdict(set)
    for file in files:
        named = {part: split_named(part) for part in (*file.name.parts[:-1], file.name.stem)}
        split = next(filter(None, reversed(named.values())), None)
        paths[split].append(files.unpacked / file.name)
        versions[split].add((file.name.parent, SHARD_NUMBER.sub("", file.name.stem) if split else ""))
    if None in paths and len(paths) > 1:
        raise UserError(
            f"{paths[None][0]} is named for none of train, validation and test; rename it, or --exclude it"
        )
    for split, own in versions.items():
        if len(own) > 1:
            first, second = (source / place / f"{stem}*" for place, stem in sorted(own)[:2])
            raise UserError(
                f"{first} and {second} could each be the {split or 'train'} split; give the folder of one "
                "as --source, or --exclude the other"
            )
    if not paths.keys() & {"train", None}:
        raise UserError(f"{source} has no file named for the train split; download those too")
    return {split or "train": own for split, own in paths.items()}


def _one_column(candidates: list[str], chosen: str | None, option: str, schema: pa.Schema, path: Path) -> str:
    found = [name for name in schema.names if name.lower() == chosen.lower()] if chosen else candidates
    if len(found) != 1:
        raise UserError(f"{path} has the columns {', '.join(schema.names)}; name one of them with {option}")
    return found[0]


def _holds_files(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return kind.get_field_index("bytes") >= 0
    return pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind)


def _class_names(schema: pa.Schema) -> dict[str, list[str]]:
    """For each column that `datasets` describes as a `ClassLabel`."""
    with suppress(ValueError, KeyError, TypeError, AttributeError):
        features = json.loads(schema.metadata[b"huggingface"])["info"]["features"].items()
        return {
            column: list(map(str, own["names"]))
            for column, own in features
            if isinstance(own, dict) and own.get("_type") == "ClassLabel"
        }
    return {}


def _labels(path: Path, column: str, names: list[str] | None, seen: dict[Any, int]) -> np.ndarray:
    """Each row's place in `seen`, which gains any new label; or `HIDDEN`."""
    file = pq.ParquetFile(path)
    if column not in file.schema_arrow.names or _class_names(file.schema_arrow).get(column, names) != names:
        raise UserError(f"{path} has no column {column} with the classes of the first file; move it away")
    labels = np.empty(file.metadata.num_rows, np.int32)
    batches = file.iter_batches(columns=[column], use_threads=False)
    for row, value in enumerate(value for batch in batches for value in batch.column(0).to_pylist()):
        value = int(value) if isinstance(value, float) and value.is_integer() else value
        if value in (None, "", HIDDEN) or (isinstance(value, float) and math.isnan(value)):
            labels[row] = HIDDEN
        elif not isinstance(value, int | str) or (names and value not in range(len(names))):
            raise UserError(
                f"{path}, row {row}: {str(value)[:40]} in {column} is not one class; "
                "name another --label-column"
            )
        else:
            labels[row] = seen.setdefault(value, len(seen))
        if len(seen) > MAX_CLASSES:
            raise UserError(f"{column} has over {MAX_CLASSES:,} classes; name another --label-column")
    return labels


def _rows(paths: list[Path], column: str) -> Lazy[Row]:
    firsts, sizes = list[Row](), list[int]()
    for path in paths:
        metadata, in_file = pq.read_metadata(path), 0
        if column not in metadata.schema.to_arrow_schema().names:
            raise UserError(f"{path} has no column {column}, as the first file has; move it away")
        for group in range(metadata.num_row_groups):
            firsts.append(Row(path, column, group, 0, in_file))
            sizes.append(metadata.row_group(group).num_rows)
            in_file += sizes[-1]
    starts = [0, *itertools.accumulate(sizes)]

    def row(number: int) -> Row:
        at = bisect.bisect(starts, number) - 1
        return firsts[at]._replace(
            in_group=number - starts[at], in_file=firsts[at].in_file + number - starts[at]
        )

    return Lazy(starts[-1], row)


def _shape(rows: Sequence[Row]) -> tuple[int, int, int]:
    """The images' own, if the first ones are small and all alike, as CIFAR's are."""
    sizes = set()
    for row in rows[:PROBES]:
        with suppress(UserError):
            sizes.add(images.eight_bits(images.decode(row.read(), str(row)), None).size)
    width, height = sizes.pop() if len(sizes) == 1 else (64, 64)
    return (3, height, width) if max(height, width) <= images.LARGEST_RAW_SIDE else (3, 64, 64)


def read(
    source: Path,
    scratch: Path,
    exclude: Sequence[str],
    image_column: str | None,
    label_columns: Sequence[str],
) -> Source:
    if len(label_columns) > 1:
        raise UserError("a Parquet data set has one class an image; give one --label-column")
    paths = _paths_by_split(source, scratch, exclude)
    with _reading(first := paths["train"][0]):
        schema = pq.read_schema(first)
    described = _class_names(schema)
    holding = [field.name for field in schema if _holds_files(field.type)]
    image = _one_column(holding, image_column, "--file-column", schema, first)
    if image not in holding:
        raise UserError(f"the column {image} of {first} holds no images' bytes; name another --file-column")
    usual = [name for name in schema.names if name.lower() in ("label", "labels", "class", "cls")]
    label = _one_column(
        usual or list(described), next(iter(label_columns), None), "--label-column", schema, first
    )
    notes = [f"the images are in the column {image}, and their classes in {label}"]
    seen: dict[Any, int] = {}
    places: dict[str, list[np.ndarray]] = {}
    for split, own in paths.items():
        places[split] = []
        for path in own:
            with _reading(path):
                places[split].append(_labels(path, label, described.get(label), seen))
        totals = {int(total) for path in own for total in re.findall(r"-of-(\d+)", path.name)} or {len(own)}
        if len(totals) > 1 or len(own) > min(totals):
            raise UserError(f"{own[0].parent} has {split} files of two versions; --exclude the older ones")
        if len(own) < min(totals):
            notes.append(f"this is a partial copy, with {len(own)} of the {min(totals)} {split} files")

    if len({isinstance(value, str) for value in seen}) > 1:
        raise UserError(f"{label} holds names in some files and numbers in others; save them all alike")
    classes = described.get(label) or in_order(set(map(str, seen)))
    if len(classes) < 2:
        raise UserError(f"the column {label} gives the classes {classes} only; name another --label-column")
    numbers = {name: number for number, name in enumerate(classes)}
    label_of = np.array([value if label in described else numbers[str(value)] for value in seen], np.int32)
    splits, rows = {}, {}
    for split, own in paths.items():
        place = np.concatenate(places[split])
        labelled = np.flatnonzero(place != HIDDEN)
        if len(labelled) < len(place):
            notes.append(f"left out {len(place) - len(labelled):,} {split} images whose label is -1 or empty")
        if len(labelled):
            rows[split] = picked(_rows(own, image), labelled)
            splits[split] = numbered(split, rows[split], label_of[place[labelled]])
    if "train" not in splits:
        raise UserError(f"no training row has a label in {label}; name another --label-column")
    return Source(with_test_split(splits, notes), classes, _shape(rows["train"]), notes=notes)
