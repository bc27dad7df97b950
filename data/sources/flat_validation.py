"""A folder for each class in training, beside a flat folder for validation whose labels are in a file."""

import re
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path, PurePosixPath

from pmoe.data.sources import folder, labelled
from pmoe.data.sources.files import File, Files, Siblings
from pmoe.data.sources.folder import Placed
from pmoe.data.sources.labelled import TableOptions
from pmoe.data.sources.source import Source, split_named
from pmoe.errors import UserError

SYNSET = re.compile(r"n\d{8}", re.IGNORECASE)


class SplitFolders:
    """A source's images by the outermost folder that names a split, whatever else lies beside that."""

    def __init__(self, files: Files) -> None:
        self.files = files
        self.by_split: dict[str | None, list[Placed]] = defaultdict(list)
        for each in folder.as_placed(files):
            named = (
                (split, depth + 1) for depth, name in enumerate(each.folders) if (split := split_named(name))
            )
            split, depth = next(named, (None, 0))
            self.by_split[split].append(each._replace(folders=each.folders[depth:]))
        self.classes = {each.folders[0] for each in self.by_split["train"] if each.folders}
        self.has_synsets = bool(self.classes) and all(map(SYNSET.fullmatch, self.classes))
        self.flat = folder.files_of(
            [each for each in self.by_split["validation"] if not self._has_class(each)], files
        )
        """The validation images that are in no class's folder."""

    def _has_class(self, placed: Placed) -> bool:
        return any(name in self.classes or SYNSET.fullmatch(name) for name in placed.folders[:1])

    def source(self, classes: Mapping[File, str], notes: list[str]) -> Source:
        """As if the `flat` images had been moved into the folders of these classes."""
        nothing = self.files.only([])
        if strays := folder.files_of(self.by_split[None], self.files):
            raise UserError(folder.no_label(strays, self.files, nothing, any_class=True))
        names: dict[tuple[PurePosixPath, str], list[str]] = defaultdict(list)
        for file, name in classes.items():
            names[file.name.parent, name].append(file.name.name)
        validation = list(filter(self._has_class, self.by_split["validation"]))
        validation += [
            Placed(Siblings.of(place, own), (name,)) for (place, name), own in sorted(names.items())
        ]

        placed = [each._replace(folders=("train", *each.folders)) for each in self.by_split["train"]]
        for split, own in (("validation", validation), ("test", self.by_split["test"])):
            known = [each for each in own if self.classes.intersection(each.folders[:1])]
            if unknown := sum(each.files.size for each in own) - sum(each.files.size for each in known):
                notes = [
                    *notes,
                    f"left out {unknown:,} {split} images that are in no class of the training images",
                ]
            placed += [each._replace(folders=(split, *each.folders)) for each in known]
        source = folder.read(self.files, nothing, placed, level=1)
        return source._replace(notes=[*notes, *source.notes])


def _labels_by_file(source: Source) -> dict[File, int]:
    return {
        sample.image: sample.label
        for samples in source.splits.values()
        for sample in samples
        if isinstance(sample.image, File)
    }


def _is_named_for_validation(table: Path) -> bool:
    return (split_named(table.stem) or split_named(table.parent.name)) == "validation"


def read_with_tables(found: SplitFolders, options: TableOptions) -> Source:
    """Tables label all images, unless they are only of the `flat` ones. The folders then label the rest."""
    if not found.flat or len(found.classes) < 2:
        return labelled.read(found.files, options)
    if not all(map(_is_named_for_validation, options.paths)):
        source = labelled.read(found.files, options)
        if not _labels_by_file(source).keys() <= set(found.flat):
            return source
    source = labelled.read(found.flat, options)
    if not source.classes:
        raise UserError(f"{options.paths[0]} gives several labels an image; name one with --label-column")
    if unknown := sorted(set(source.classes) - found.classes):
        raise UserError(
            f"{options.paths[0]} has the class {unknown[0]!r}, and train no such folder; rename one"
        )
    classes = {file: source.classes[label] for file, label in _labels_by_file(source).items()}
    return found.source(classes, list(source.notes))
