"""A folder for each class, either directly or under folders that name the splits."""

import fnmatch
import glob
import re
import shlex
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from pmoe.data.images import ENDINGS
from pmoe.data.sources.files import Files, Siblings, list_files
from pmoe.data.sources.source import Source, numbered, split_named
from pmoe.data.sources.tables import is_image
from pmoe.errors import UserError

ALL_LEVELS = 0
FILLERS = re.compile("set|data|images?|imgs?|seg|split")
LABEL_FILES = (".txt", ".csv", ".tsv", ".json", ".xml", ".xlsx", ".mat")


class Placed(NamedTuple):
    files: Siblings
    folders: tuple[str, ...]
    """Those that are still to be explained."""


def image_files(path: Path, scratch: Path, exclude: Sequence[str] = ()) -> tuple[Files, Files]:
    """Those that are named as images, and the others."""
    every = without(list_files(path, scratch), exclude)
    if not (files := every.where(lambda _, name: is_image(name))):
        if any(file.name.suffix == ".parquet" for file in every):
            raise UserError(f"{path} holds Parquet files; give it to `pmoe data prepare parquet`")
        raise UserError(f"{path} holds no file ending in {', '.join(sorted(ENDINGS))}; check the folder")
    return files, every.where(lambda _, name: not is_image(name))


def with_test_split[Samples](splits: dict[str, Samples], notes: list[str]) -> dict[str, Samples]:
    if "validation" in splits and "test" not in splits:
        splits["test"] = splits.pop("validation")
        notes.append("there are no test images, so the validation images are the test split")
    return splits


def as_placed(files: Files) -> list[Placed]:
    return [Placed(group, tuple(map(_name, group.folder.parts))) for group in files.groups]


def read(files: Files, others: Files, placed: list[Placed], level: int | None = None) -> Source:
    """`level` is that of the class folders, from 1, inside the source or each split's folder."""
    notes = []
    if others:
        notes.append(f"left out {len(others):,} files that are not named as images, such as {others[0]}")

    groups, strays = _by_split(_unwrapped(placed))
    groups["train"] = _unwrapped(groups["train"])
    tops = {each.folders[0] for each in groups["train"] if each.folders}
    groups = {split: _unwrapped(group, tops) for split, group in groups.items()}
    if level is None:
        level = _only_level(groups["train"], files, notes)

    names = {split: [_class_of(each, level) for each in group] for split, group in groups.items()}
    labels = {name: label for label, name in enumerate(sorted(set(names["train"]) - {""}))}
    for split, group in groups.items():
        strays += [each for each, name in zip(group, names[split], strict=True) if name not in labels]
    if strays:
        raise UserError(no_label(files_of(strays, files), files, others, bool(labels)))
    if len(labels) < 2:
        raise UserError(
            f"{files.source} has training images of {list(labels)} only; give a folder of two or more class "
            "folders"
        )
    splits = {}
    for split, group in groups.items():
        own = np.array([labels[name] for name in names[split]], np.int32)
        splits[split] = numbered(
            split, files_of(group, files), own.repeat([each.files.size for each in group])
        )
    return Source(with_test_split(splits, notes), list(labels), (3, 64, 64), notes=notes)


def files_of(placed: list[Placed], files: Files) -> Files:
    return files.only(each.files for each in placed)


def without(files: Files, exclude: Sequence[str]) -> Files:
    """A pattern is the path of a file or folder, or the end of one. After `./` it is the whole path."""
    for pattern in exclude:
        start = pattern.removeprefix(".") if pattern.startswith("./") else f"*/{pattern.lstrip('/')}"
        kept = files.where(partial(_differs, f"{start.rstrip('/')}/*"))
        if len(kept) == len(files):
            raise UserError(f"--exclude {pattern} matches nothing in the source; check its spelling")
        files = kept
    return files


def _differs(pattern: str, folder: PurePosixPath, name: str) -> bool:
    return not fnmatch.fnmatchcase(f"/{folder / name}/", pattern)


def _unwrapped(placed: list[Placed], classes: AbstractSet[str] = frozenset()) -> list[Placed]:
    """Without outer folders that hold everything, as an archive's does, or `seg_train/seg_train`."""
    while len(tops := {each.folders[:1] for each in placed}) == 1:
        if any(len(each.folders) < 2 for each in placed):
            break
        # A split may have just one of the training `classes`, with folders inside it.
        if tops.pop()[0] in classes and not all(each.folders[1] in classes for each in placed):
            break
        placed = [Placed(each.files, each.folders[1:]) for each in placed]
    return placed


def _by_split(placed: list[Placed]) -> tuple[dict[str, list[Placed]], list[Placed]]:
    """The splits' folders are outside the classes' or inside them. Also gives the images that are in none."""
    for depth in (0, 1):
        if not (splits := _split_folders(placed, depth)):
            continue
        groups, strays = defaultdict(list), []
        for files, folders in placed:
            if len(folders) > depth and (split := splits.get(folders[depth])):
                groups[split].append(Placed(files, folders[:depth] + folders[depth + 1 :]))
            else:
                strays.append(Placed(files, folders))
        return dict(groups), strays
    return {"train": placed}, []


def _split_folders(placed: list[Placed], depth: int) -> dict[str, str]:
    """Each split's folder at this depth, if the folders there are splits."""
    names = {each.folders[depth] for each in placed if len(each.folders) > depth}
    splits = {name: split for name in sorted(names) if (split := split_named(name))}
    if "train" not in splits.values() or len(set(splits.values())) < 2:
        return {}
    # Classes may be called `bullet_train` and `test_tube`. They stand beside others, and hold images.
    nested = any(len(each.folders) > depth + 1 and each.folders[depth] in splits for each in placed)
    plain = all(len(re.findall("[a-z]+", FILLERS.sub(" ", name.lower()))) == 1 for name in splits)
    if len(splits) < len(names) and not (plain or (nested and 2 * len(splits) >= len(names))):
        return {}
    for split, count in Counter(splits.values()).items():
        if count > 1:
            same = [name for name in splits if splits[name] == split]
            raise UserError(
                f"{' and '.join(same)} could each be the {split} split; merge them, "
                f"or leave one out with --exclude {shlex.join(map(glob.escape, same[1:]))}"
            )
    return splits


def _only_level(train: list[Placed], files: Files, notes: list[str]) -> int:
    """The first, unless the folders below it could as well be the classes."""
    nested = [each for each in train if len(each.folders) > 1]
    inside, whole = _images_by_top_folder(nested), _images_by_top_folder(train)
    # Tiny-ImageNet has one `images` folder in each class's.
    if len({each.folders[1:] for each in nested}) < 2:
        return 1
    if any(2 * count > whole[top] for top, count in inside.items()):
        choices = {"1": 1, "2": 2, "all": ALL_LEVELS} if len(nested) == len(train) else {"1": 1, "all": 0}
        readings = []
        for word, level in choices.items():
            found = sorted({_class_of(each, level) for each in train} - {""})
            readings.append(f"--class-level {word} for {len(found):,} classes ({', '.join(found[:4])})")
        raise UserError(
            f"the classes in {files.source} could be at several depths; give {', or '.join(readings)}"
        )
    deeper = files_of(nested, files)
    notes.append(
        f"{len(deeper):,} images in sub-folders, such as {deeper[0]}, have their outer folder's class"
    )
    return 1


def _images_by_top_folder(placed: list[Placed]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for each in (each for each in placed if each.folders):
        counts[each.folders[0]] += each.files.size
    return counts


def _class_of(placed: Placed, level: int) -> str:
    return "/".join(placed.folders[level - 1 : level] if level else placed.folders)


def no_label(strays: Files, files: Files, others: Files, any_class: bool) -> str:
    """Names the fewest folders, or files, that hold just the images with no label."""
    labelled = {group.folder for group in files.groups} - {group.folder for group in strays.groups}
    needed = {parent for folder in labelled for parent in (folder, *folder.parents)}
    places = sorted(
        {
            next((parent for parent in reversed(file.name.parents) if parent not in needed), file.name)
            for file in strays
        }
    )
    near = {parent for place in places for parent in (place, *place.parents)}
    lists = [
        str(file)
        for file in others
        if file.name.suffix.lower() in LABEL_FILES and file.name.parent in near
        if file.name.parent in places or re.search("(?i)label|annot|solution|train|val|test", file.name.name)
    ]
    text = (
        f"{strays[0]} has no label, as it is in no folder of a class that has training images "
        f"({len(strays):,} images are like it). "
    )
    if lists:
        text += f"Their labels may be in {' or '.join(lists[:3])}: give that as --labels, or sort them by it"
    else:
        text += "Move them"
    text += " into a folder for each class"
    if any_class and len(places) <= 20:
        patterns = [f"./{glob.escape(str(place))}" for place in places]
        text += f", or leave them out with --exclude {shlex.join(patterns)}"
    return text


def _name(folder: str) -> str:
    # macOS stores accents apart from their letters, so one name can come in two spellings.
    return unicodedata.normalize("NFC", folder).encode(errors="backslashreplace").decode()
