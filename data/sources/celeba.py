"""CelebA (Liu, Luo, Wang and Tang 2015), as the authors, torchvision and Kaggle lay it out."""

from pathlib import Path

from pmoe.data.sources.celeba_lists import key_of, read_attributes, read_partition
from pmoe.data.sources.files import File, find, list_files, nested_files, require
from pmoe.data.sources.source import Sample, Source
from pmoe.data.sources.tables import SPLITS, is_image
from pmoe.errors import UserError

ALIGNED = "img_align_celeba"
LIST_ENDINGS = (".txt", ".csv", ".tsv")


def read(path: Path, scratch: Path) -> Source:
    files = list(list_files(path, scratch))
    attribute_file, *copies = _lists(files, path, "list_attr_celeba")
    names, marks, notes = read_attributes(attribute_file)
    _refuse_differing(
        attribute_file, [copy for copy in copies if read_attributes(copy)[:2] != (names, marks)]
    )
    partition_file, *copies = _lists(files, path, "list_eval_partition")
    partition = read_partition(partition_file)
    _refuse_differing(partition_file, [copy for copy in copies if read_partition(copy) != partition])
    images = _images(files, path, scratch)

    # Other tools, and a recipe that names no task, see one attribute as the class.
    label = names.index("Smiling") if "Smiling" in names else 0
    if "Smiling" not in names:
        notes.append(f"{attribute_file} has no Smiling column, so the default label is {names[0]}")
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


def _lists(files: list[File], path: Path, stem: str) -> list[File]:
    """The list in each form that is there: a spreadsheet's copy may lie beside the text that it came from."""
    names = [stem + ending for ending in LIST_ENDINGS]
    return [file for name in names if (file := find(files, name))] or [require(files, path, *names)]


def _refuse_differing(file: File, copies: list[File]) -> None:
    if copies:
        raise UserError(f"{file} and {copies[0]} differ; remove the one that is not to be used")


def _images(files: list[File], path: Path, scratch: Path) -> dict[str, File]:
    # Beside the aligned images, the full release has uncropped ones of the same names.
    pictures = [file for file in files if is_image(file.name.name)]
    aligned = [file for file in pictures if ALIGNED in file.name.parts]
    if not aligned and (archive := find(files, f"{ALIGNED}.zip")):
        aligned = [file for file in nested_files(archive, scratch) if is_image(file.name.name)]
    images: dict[str, File] = {}
    for file in aligned or pictures:
        if (first := images.setdefault(key_of(file.name.name), file)) != file:
            raise UserError(f"{first} and {file} are the same image twice; remove one")
    if not images:
        raise UserError(f"{path} has no {ALIGNED} folder or zip; put it beside the lists")
    return images
