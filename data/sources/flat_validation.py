"""ImageNet's layout: a folder for each class in training, and a flat one with a label file for validation."""

import io
import re
from collections import defaultdict
from collections.abc import Set as AbstractSet
from pathlib import Path, PurePosixPath

from pmoe import text
from pmoe.data.sources import folder, labelled
from pmoe.data.sources.files import File, Files, Siblings, list_files, nested_files
from pmoe.data.sources.folder import Placed
from pmoe.data.sources.labelled import TableOptions
from pmoe.data.sources.source import Source, split_named
from pmoe.errors import UserError

SYNSET = re.compile(r"\bn\d{8}\b", re.IGNORECASE)
KAGGLE, GROUND_TRUTH, META = "LOC_val_solution.csv", "ILSVRC2012_validation_ground_truth.txt", "meta.mat"
DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"
REMEDY = f"give Kaggle's {KAGGLE}, or {DEVKIT}, as --labels"


def _split_of(placed: Placed) -> tuple[str | None, tuple[str, ...]]:
    """The split that its outermost folder of that kind names, and the folders inside that one."""
    for depth, name in enumerate(placed.folders):
        if split := split_named(name):
            return split, placed.folders[depth + 1 :]
    return None, placed.folders


def read(files: Files, others: Files, options: TableOptions, scratch: Path, expected: bool) -> Source | None:
    """None if the source has another layout, or no labels for its validation images.

    Unless it is `expected` to be ImageNet, a table counts only if its name says that it is for validation.
    """
    by_split: dict[str | None, list[Placed]] = defaultdict(list)
    for each in folder.as_placed(files):
        split, inside = _split_of(each)
        by_split[split].append(each._replace(folders=inside))
    classes = {each.folders[0] for each in by_split["train"] if each.folders}
    is_imagenet = bool(classes) and all(map(SYNSET.fullmatch, classes))

    def in_class_folder(each: Placed) -> bool:
        return any(name in classes or SYNSET.fullmatch(name) for name in each.folders[:1])

    if expected and not is_imagenet:
        raise UserError(
            f"{files.source} has no train folder with a folder for each synset, such as train/n01440764; "
            "unpack ImageNet's archives, or use `pmoe data prepare folder`"
        )
    if len(classes) < 2 or by_split[None] or len(options.paths) > 1:
        return None
    flat = [each for each in by_split["validation"] if not in_class_folder(each)]
    validation, notes = files.only(each.files for each in flat), list[str]()
    if options.paths and not (flat and (expected or _is_for_validation(options.paths[0]))):
        return None
    if not flat:
        names: dict[File, str] | None = {} if expected else None
    elif is_imagenet:
        names = _synsets(validation, sorted(classes), options, others, scratch)
        if names is None and expected:
            raise UserError(f"{validation[0]} and the images beside it have no labels; {REMEDY}")
    else:
        names = _table_classes(validation, options, notes) if options.paths else None
    if names is None:
        return None

    by_class: dict[tuple[PurePosixPath, str], list[str]] = defaultdict(list)
    for file, name in names.items():
        by_class[file.name.parent, name].append(file.name.name)
    sorted_in = [Placed(Siblings.of(place, own), (name,)) for (place, name), own in sorted(by_class.items())]
    by_split["validation"] = [each for each in by_split["validation"] if in_class_folder(each)] + sorted_in
    placed = []
    for split in ("train", "validation", "test"):
        known = [
            each for each in by_split[split] if split == "train" or classes.intersection(each.folders[:1])
        ]
        if unknown := sum(each.files.size for each in by_split[split]) - sum(e.files.size for e in known):
            if split == "validation" and not is_imagenet:
                name = min({each.folders[0] for each in by_split[split]} - classes)
                raise UserError(
                    f"{options.paths[0]} has the class {name!r}, and train no such folder; rename one"
                )
            notes.append(f"left out {unknown:,} {split} images that are in no class of the training images")
        placed += [each._replace(folders=(split, *each.folders)) for each in known]
    source = folder.read(files, files.only([]), placed, level=1)
    return source._replace(notes=[*notes, *source.notes])


def _is_for_validation(path: Path) -> bool:
    return split_named(path.stem) == "validation" or "devkit" in path.name.lower()


def _table_classes(validation: Files, options: TableOptions, notes: list[str]) -> dict[File, str]:
    source = labelled.read(validation, options)
    if not source.classes:
        raise UserError(f"{options.paths[0]} gives several labels an image; name one with --label-column")
    notes += source.notes
    samples = [sample for own in source.splits.values() for sample in own]
    return {s.image: source.classes[s.label] for s in samples if isinstance(s.image, File)}


def _label_files(options: TableOptions, others: Files, scratch: Path) -> dict[str, File]:
    """By name, the one to read first."""
    if not options.paths:
        wanted = {name.lower(): name for name in (KAGGLE, GROUND_TRUTH, DEVKIT, META)}
        found = {wanted[f.name.name.lower()]: f for f in others.where(lambda _, name: name.lower() in wanted)}
        if DEVKIT in found and not found.keys() & {KAGGLE, GROUND_TRUTH}:
            return _label_files(options, nested_files(found[DEVKIT], scratch), scratch)
        return {name: found[name] for name in (KAGGLE, GROUND_TRUTH, META) if name in found}
    (path,) = options.paths
    if path.is_dir() or path.name.endswith((".tar.gz", ".tgz", ".tar", ".zip")):
        return _label_files(TableOptions(), list_files(path, scratch), scratch)
    names = [path.name, META] if path.with_name(META).exists() else [path.name]
    return {name: File(PurePosixPath(name), path.parent, path.parent) for name in names}


def _synsets(
    validation: Files, classes: list[str], options: TableOptions, others: Files, scratch: Path
) -> dict[File, str] | None:
    found = _label_files(options, others, scratch)
    meta = found.pop(META, None)
    if not found:
        return None
    table = next(iter(found.values()))
    lines = [line.strip() for line in text.decode(table.read(), table).split("\n") if line.strip()]
    images = {file.name.stem.lower(): file for file in validation}
    if all(SYNSET.fullmatch(line) or line.isdecimal() for line in lines):
        synsets = _devkit_synsets(lines, table, meta) if lines and lines[0].isdecimal() else lines
        labels = {f"ilsvrc2012_val_{number:08d}": name.lower() for number, name in enumerate(synsets, 1)}
    else:
        labels = _named_rows(lines, images.keys(), classes, table)
    if missing := [file for stem, file in images.items() if stem not in labels]:
        raise UserError(f"{table} has no synset for {missing[0]}, or for {len(missing) - 1:,} more; {REMEDY}")
    return {file: labels[stem] for stem, file in images.items()}


def _named_rows(lines: list[str], stems: AbstractSet[str], classes: list[str], table: File) -> dict[str, str]:
    """A row names an image, and its synset or, as Caffe's val.txt does, the synset's place in their order."""
    labels: dict[str, str] = {}
    places: dict[str, int] = {}
    for line in lines:
        words = re.findall(r"""[^\s,;|"']+""", line.lower())
        named = (PurePosixPath(word.replace("\\", "/")).stem for word in words)
        if not (stem := next((stem for stem in named if stem in stems), None)):
            continue
        synsets = set(filter(SYNSET.fullmatch, words))
        if len(synsets) > 1 or (synsets and labels.setdefault(stem, min(synsets)) not in synsets):
            raise UserError(f"{table} gives {stem} more than one synset; {REMEDY}")
        if not synsets and len(words) == 2 and words[1].isdecimal():
            places[stem] = int(words[1])
    # The devkit's numbers, which run from 1, follow another order.
    if places and (min(places.values()), max(places.values())) != (0, len(classes) - 1):
        raise UserError(
            f"{table} numbers the classes from {min(places.values())} to {max(places.values())}, which are "
            f"not the places of the {len(classes):,} training folders; {REMEDY}"
        )
    return labels | {stem: classes[place] for stem, place in places.items()}


def _devkit_synsets(lines: list[str], table: File, meta: File | None) -> list[str]:
    from scipy.io import loadmat

    if not meta:
        raise UserError(f"{table} holds the devkit's numbers, and its {META} is not beside it; {REMEDY}")
    try:
        rows = loadmat(io.BytesIO(meta.read()), squeeze_me=True)["synsets"]
        synsets = {
            int(number): str(name) for number, name in zip(rows["ILSVRC2012_ID"], rows["WNID"], strict=True)
        }
        return [synsets[int(line)] for line in lines]
    except Exception as error:  # SciPy raises whatever a damaged file leads it to.
        raise UserError(f"{meta} does not give the synsets of {table} ({error}); {REMEDY}") from None
