"""ImageNet-1k as it is unpacked, with the label files that its validation images come with."""

import io
import re
from collections.abc import Sequence
from collections.abc import Set as AbstractSet
from pathlib import Path, PurePosixPath

from pmoe import text
from pmoe.data.sources.files import ARCHIVE_ENDINGS, File, Files, list_files, nested_files
from pmoe.data.sources.flat_validation import SYNSET, SplitFolders
from pmoe.data.sources.labelled import TableOptions
from pmoe.data.sources.source import Source, split_named
from pmoe.errors import UserError

KAGGLE, GROUND_TRUTH, META = "LOC_val_solution.csv", "ILSVRC2012_validation_ground_truth.txt", "meta.mat"
DEVKIT = "ILSVRC2012_devkit_t12.tar.gz"
REMEDY = f"give Kaggle's {KAGGLE}, or {DEVKIT}, as --labels"


def _known_files(files: Files) -> dict[str, File]:
    names = {name.lower(): name for name in (KAGGLE, GROUND_TRUTH, DEVKIT, META)}
    return {
        names[file.name.name.lower()]: file for file in files.where(lambda _, name: name.lower() in names)
    }


def is_meant(found: SplitFolders, others: Files, options: TableOptions) -> bool:
    """Whether a folder is ImageNet with labels for its flat validation images, and no table of other ones."""
    is_table = options.file_column or options.label_columns or options.kind
    return bool(found.has_synsets and found.flat and not is_table and (options.paths or _known_files(others)))


def read(found: SplitFolders, others: Files, label_files: Sequence[Path], scratch: Path) -> Source:
    if not found.has_synsets:
        raise UserError(
            f"{found.files.source} has no train folder with a folder for each synset, such as "
            "train/n01440764; give the folder that holds train and val, unpacked, or use `prepare folder`"
        )
    if not found.flat:
        return found.source({}, [])
    table, meta = _given(label_files, scratch) if label_files else _found(others, scratch)
    if not table:
        raise UserError(f"{found.flat[0]} and the images beside it have no labels; {REMEDY}")
    return found.source(_synsets(found.flat, sorted(found.classes), table, meta), [])


def _found(files: Files, scratch: Path) -> tuple[File | None, File | None]:
    """The label file, and any `META`."""
    known = _known_files(files)
    if not (table := known.get(KAGGLE) or known.get(GROUND_TRUTH)) and DEVKIT in known:
        return _found(nested_files(known[DEVKIT], scratch), scratch)
    return table, known.get(META)


def _given(paths: Sequence[Path], scratch: Path) -> tuple[File | None, File | None]:
    """Likewise. A list of the training images only repeats what their folders say."""
    path, *more = [path for path in paths if split_named(path.stem) != "train"] or paths
    if more:
        raise UserError(f"ImageNet takes one label file, for its validation images; drop {more[0]}")
    if path.is_dir() or path.name.endswith(ARCHIVE_ENDINGS):
        return _found(list_files(path, scratch), scratch)
    table, meta = (File(PurePosixPath(name), path.parent, path.parent) for name in (path.name, META))
    return table, meta if path.with_name(META).exists() else None


def _synsets(validation: Files, classes: list[str], table: File, meta: File | None) -> dict[File, str]:
    lines = [line.strip() for line in text.decode(table.read(), table).split("\n") if line.strip()]
    stems = {file: file.name.stem.lower() for file in validation}
    if all(SYNSET.fullmatch(line) or line.isdecimal() for line in lines):
        synsets = _devkit_synsets(lines, table, meta) if any(map(str.isdecimal, lines)) else lines
        labels = {f"ilsvrc2012_val_{number:08d}": name.lower() for number, name in enumerate(synsets, 1)}
    else:
        labels = _named_rows(lines, set(stems.values()), classes, table)
    if missing := [file for file, stem in stems.items() if stem not in labels]:
        raise UserError(f"{table} has no synset for {missing[0]} ({len(missing):,} are like it); {REMEDY}")
    return {file: labels[stem] for file, stem in stems.items()}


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
