"""CelebA (Liu, Luo, Wang and Tang 2015), as the authors, torchvision and Kaggle lay it out."""

import re
from collections.abc import Iterator
from pathlib import Path

from pmoe.data.images import ENDINGS
from pmoe.data.manifest import MAX_ATTRIBUTES
from pmoe.data.sources.files import File, find, list_files, nested_files, require
from pmoe.data.sources.source import Sample, Source
from pmoe.errors import UserError

SPLITS = {"0": "train", "1": "validation", "2": "test"}
BITS = {"1": "1", "+1": "1", "0": "0", "-1": "0"}
FIRST_ATTRIBUTE = "5_o_Clock_Shadow"
ALIGNED = "img_align_celeba"
# No name or value holds a space, so one pattern reads the text lists and CSV with any separator.
CELL = re.compile(r"[^\s,;|\"']+")


def read(path: Path, scratch: Path) -> Source:
    files = list_files(path, scratch)
    attribute_file = require(files, path, "list_attr_celeba.txt", "list_attr_celeba.csv")
    partition_file = require(files, path, "list_eval_partition.txt", "list_eval_partition.csv")
    names, marks, notes = read_attributes(attribute_file)
    partition = read_partition(partition_file)
    images = _images(files, path, scratch)

    # Other tools, and a recipe that names no task, see one attribute as the class.
    label = names.index("Smiling") if "Smiling" in names else 0
    splits: dict[str, list[Sample]] = {split: [] for split in SPLITS.values()}
    usable = [key for key in images if key in marks and key in partition]
    if not usable:
        raise UserError(
            f"no image in {path} is in both {attribute_file} and {partition_file}; check --source"
        )
    for key in usable:
        splits[partition[key]].append(Sample(key, images[key], marks[key] >> label & 1, marks[key]))
    for listing, listed in ((attribute_file, marks), (partition_file, partition)):
        # A list cut to its first rows is a partial copy. A gap in it is a fault.
        if (gap := min(images.keys() - listed.keys(), default=None)) and gap < max(listed):
            raise UserError(f"{images[gap]} has no row in {listing}; add its row, or remove the image")
    if len(usable) < max(len(images), len(marks), len(partition)):
        notes.append(
            f"this is a partial copy, with {len(images):,} images, {len(marks):,} rows of attributes and "
            f"{len(partition):,} of the partition; the {len(usable):,} in all three are used"
        )
    if not splits["train"]:
        raise UserError(f"{partition_file} puts none of the images in training (0); check --source")
    splits = {split: samples for split, samples in splits.items() if samples}
    return Source(splits, [f"not {names[label]}", names[label]], (3, 64, 64), names, notes)


def read_attributes(file: File) -> tuple[list[str], dict[str, int], list[str]]:
    """The attributes' names, each image's as bits, and notes for the user."""
    names: list[str] = []
    marks: dict[str, int] = {}
    stated = None
    for line, cells in _rows(file):
        if not marks and not _is_image(cells[0]):
            if len(cells) == 1 and cells[0].isdecimal():
                stated = int(cells[0])
            elif len(set(cells)) > len(set(names)):
                # Of several lines above the rows, the header names the most.
                names = cells
            continue
        if not marks and len(names) == len(cells) and names[0] != FIRST_ATTRIBUTE:
            # CSV names the column of file names too. In the text list, this would be a short row.
            names = names[1:]
        if not 0 < len(names) <= MAX_ATTRIBUTES:
            raise UserError(f"{file} needs a line of 1 to {MAX_ATTRIBUTES} attribute names above line {line}")
        if len(cells) != 1 + len(names):
            raise UserError(
                f"{file}, line {line}: {cells[0]} has {len(cells) - 1} values for {len(names)} attributes; "
                "complete the row, or download the file again"
            )
        try:
            bits = int("".join([BITS[cell] for cell in cells[:0:-1]]), 2)
        except KeyError as error:
            raise UserError(
                f"{file}, line {line}: {cells[0]} has the value {error}; use 1, and -1 or 0"
            ) from None
        if marks.setdefault(_key(cells[0]), bits) != bits:
            raise UserError(f"{file}, line {line}: {cells[0]} already has other values; remove one row")
    if not marks:
        raise UserError(f"{file} has no row that starts with an image's name; put that column first")
    stale = stated is not None and stated != len(marks)
    return names, marks, [f"{file} says {stated:,} rows and has {len(marks):,}"] if stale else []


def read_partition(file: File) -> dict[str, str]:
    partition: dict[str, str] = {}
    for line, cells in _rows(file):
        if not partition and not _is_image(cells[0]):
            continue
        if len(cells) != 2 or cells[1] not in SPLITS:
            raise UserError(
                f"{file}, line {line}: {' '.join(cells)[:60]!r} should be an image's name, then 0, 1 or 2"
            )
        if partition.setdefault(_key(cells[0]), SPLITS[cells[1]]) != SPLITS[cells[1]]:
            raise UserError(f"{file}, line {line}: {cells[0]} is already in another split; remove one row")
    if not partition:
        raise UserError(f"{file} has no row that starts with an image's name; put that column first")
    return partition


def _rows(file: File) -> Iterator[tuple[int, list[str]]]:
    try:
        text = file.read().decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UserError(f"{file} is not UTF-8 text; save it as that") from None
    for number, line in enumerate(text.splitlines(), 1):
        cells = CELL.findall(line)
        # pandas numbers the rows that it saves, and may write whole numbers as floats.
        if len(cells) > 1 and cells[0].isdecimal() and _is_image(cells[1]):
            del cells[0]
        if cells:
            yield number, [cell.removesuffix(".0") for cell in cells] if ".0" in line else cells


def _is_image(name: str) -> bool:
    return "." in name and name.rpartition(".")[2].lower() in ENDINGS


def _key(name: str) -> str:
    """Without the ending, since the lists say .jpg for the PNG release too."""
    return name.rpartition(".")[0].replace(".", "_")


def _images(files: list[File], path: Path, scratch: Path) -> dict[str, File]:
    # Beside the aligned images, the full release has uncropped ones of the same names.
    pictures = [file for file in files if _is_image(file.name.name)]
    aligned = [file for file in pictures if ALIGNED in file.name.parts]
    if not aligned and (archive := find(files, f"{ALIGNED}.zip")):
        aligned = [file for file in nested_files(archive, scratch) if _is_image(file.name.name)]
    images: dict[str, File] = {}
    for file in aligned or pictures:
        if (first := images.setdefault(_key(file.name.name), file)) != file:
            raise UserError(f"{first} and {file} are the same image twice; remove one")
    if not images:
        raise UserError(f"{path} has no {ALIGNED} folder or zip; put it beside the lists")
    return images
