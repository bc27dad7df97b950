"""A folder for each class, either directly or under train/, val/ and test/."""

import unicodedata
from collections import defaultdict
from pathlib import Path

from pmoe.data.images import ENDINGS
from pmoe.data.sources.files import File, list_files
from pmoe.data.sources.source import Source, numbered
from pmoe.errors import UserError

SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


def read(path: Path, scratch: Path) -> Source:
    files: list[File] = []
    others: list[File] = []
    for file in list_files(path, scratch):
        (files if file.name.suffix[1:].lower() in ENDINGS else others).append(file)
    if not files:
        raise UserError(f"{path} holds no file ending in {', '.join(sorted(ENDINGS))}; check --source")
    notes = (
        [f"left out {len(others):,} files that are not named as images, such as {others[0]}"]
        if others
        else []
    )

    # An archive usually wraps everything in one folder.
    depth = 0
    while len(tops := {file.name.parts[depth] for file in files}) == 1 and not _is_split(tops):
        if any(len(file.name.parts) <= depth + 2 for file in files):
            break
        depth += 1
    by_split = _is_split(tops)

    found: dict[str, list[tuple[File, str]]] = defaultdict(list)
    for file in files:
        folders = file.name.parts[depth:-1]
        if len(folders) <= by_split:
            raise UserError(
                f"{file} has no label, as it is in no class's folder; move it into one, or remove it"
            )
        if by_split and folders[0].lower() not in SPLITS:
            raise UserError(
                f"{file} is beside the splits' folders; move it under train, val or test, or remove it"
            )
        found[SPLITS[folders[0].lower()] if by_split else "train"].append(
            (file, _class_name(folders[by_split]))
        )

    classes = sorted({name for _, name in found["train"]})
    if len(classes) < 2:
        raise UserError(
            f"{path} has training images of {classes} only; give a folder of two or more class folders"
        )
    labels = {name: label for label, name in enumerate(classes)}
    splits = {}
    for split, pairs in found.items():
        if stray := next((pair for pair in pairs if pair[1] not in labels), None):
            raise UserError(
                f"{stray[0]} is of the class {stray[1]!r}, which has no training images; "
                "rename or remove its folder"
            )
        splits[split] = numbered(split, (file for file, _ in pairs), (labels[name] for _, name in pairs))
    if "validation" in splits and "test" not in splits:
        splits["test"] = splits.pop("validation")
        notes.append("there is no test folder, so the validation folder is the test split")
    return Source(splits, classes, (3, 64, 64), notes=notes)


def _is_split(names: set[str]) -> bool:
    """A class may be called train too, so beside other classes it is not a split."""
    kinds = [SPLITS.get(name.lower()) for name in names]
    return "train" in kinds and (len(kinds) == 1 or "test" in kinds or "validation" in kinds)


def _class_name(folder: str) -> str:
    # macOS stores accents apart from their letters, so one name can come in two spellings.
    return unicodedata.normalize("NFC", folder).encode(errors="backslashreplace").decode()
