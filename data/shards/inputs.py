"""What `prepare` reads: the source of each kind, downloaded if need be."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from tqdm import tqdm

from pmoe.address import Address
from pmoe.data.shards.download import download
from pmoe.data.sources import celeba, cifar, flat_validation, folder, imagenet, mnist
from pmoe.data.sources.labelled import TableOptions
from pmoe.data.sources.source import Source
from pmoe.errors import UserError

RELEASES: dict[str, Callable[[Path, Path], Source]] = {
    "mnist": mnist.read,
    "cifar10": partial(cifar.read, 10),
    "cifar100": partial(cifar.read, 100),
    "celeba": celeba.read,
}
DOWNLOADS = {"mnist": mnist.downloads(), "cifar10": cifar.downloads(10), "cifar100": cifar.downloads(100)}
DOWNLOAD_RETRIES = 5
OF_PIXELS = ("digits", "mnist", "cifar10", "cifar100")
"""The kinds that hold no image files."""


def refuse_idle_options(
    kind: str, class_level: int | None, exclude: Sequence[str], labels: TableOptions
) -> None:
    if (kind != "folder" and class_level is not None) or (
        kind not in ("folder", "imagenet", "parquet") and exclude
    ):
        raise UserError(f"--class-level and --exclude are for a folder of classes, not {kind}; drop them")
    if labels.paths and (kind not in ("folder", "imagenet") or class_level is not None):
        raise UserError(
            "--labels is for `prepare folder`, and takes the place of class folders; drop the rest"
        )
    if not labels.paths and (labels.kind if kind == "parquet" else any(labels)):
        raise UserError(
            "--file-column, --label-column and --label-kind describe a table; give it as --labels"
        )


def read(
    kind: str,
    source: Path | None,
    scratch: Path,
    class_level: int | None,
    exclude: Sequence[str],
    labels: TableOptions,
) -> Source:
    if kind == "digits":
        if source:
            raise UserError("the digits are embedded; drop --source, or prepare mnist")
        return mnist.embedded()
    source = source or _downloaded(kind, scratch)
    if kind in RELEASES:
        return RELEASES[kind](source, scratch)
    if kind == "parquet":
        # pyarrow starts threads, and takes memory, as it is imported.
        from pmoe.data.sources import parquet

        return parquet.read(source, scratch, exclude, labels.file_column, labels.label_columns)
    files, others = folder.image_files(source, scratch, exclude)
    found = flat_validation.SplitFolders(files)
    if kind == "imagenet" or (class_level is None and imagenet.is_meant(found, others, labels)):
        return imagenet.read(found, others, labels.paths, scratch)
    if labels.paths:
        return flat_validation.read_with_tables(found, labels)
    return folder.read(files, others, folder.as_placed(files), class_level)


def _downloaded(kind: str, scratch: Path) -> Path:
    if kind not in DOWNLOADS:
        raise UserError(f"{kind} cannot be downloaded; give its folder or archive as --source")
    for url, md5 in DOWNLOADS[kind]:
        name = url.rpartition("/")[2]
        with (
            (scratch / name).open("wb") as sink,
            tqdm(desc=name, unit="B", unit_scale=True, disable=None) as bar,
        ):
            remedy = "download it by other means, and give it as --source"
            download(Address(url), sink, DOWNLOAD_RETRIES, ("md5", md5), progress=bar.update, remedy=remedy)
    return scratch
