"""`pmoe data prepare`: a data set as it is released, to shuffled shards and their manifest."""

import math
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from tqdm import tqdm

from pmoe import folders
from pmoe.address import Address
from pmoe.data import holdout, images
from pmoe.data.images import PixelRange
from pmoe.data.shards import manifest
from pmoe.data.shards.download import download
from pmoe.data.shards.manifest import ImageFormat, Manifest
from pmoe.data.shards.survey import Findings, Say, check_options, survey
from pmoe.data.shards.writer import encode, hashes_of, moments, write_manifest, write_shard
from pmoe.data.shuffle import shuffled
from pmoe.data.sources import celeba, cifar, folder, labelled, mnist
from pmoe.data.sources.files import File
from pmoe.data.sources.labelled import TableOptions
from pmoe.data.sources.source import Encoded, Sample, Source
from pmoe.errors import UserError
from pmoe.processes import in_parallel

READERS: dict[str, Callable[[Path, Path], Source]] = {
    "mnist": mnist.read,
    "cifar10": partial(cifar.read, 10),
    "cifar100": partial(cifar.read, 100),
    "celeba": celeba.read,
}
DOWNLOADS = {"mnist": mnist.downloads(), "cifar10": cifar.downloads(10), "cifar100": cifar.downloads(100)}
DOWNLOAD_RETRIES = 5
LARGEST_RAW_SIDE = 128
SHARD_BYTES = 64 * 2**20
FILES_A_JOB = 256
SHARDS = folders.Output("shards", whole=True)


class Converted(NamedTuple):
    images: list[Encoded | None]
    """None for a damaged one."""
    findings: Findings


def prepare(
    kind: str,
    out: Path,
    source: Path | None = None,
    *,
    size: int | None = None,
    grey: bool = False,
    pixel_range: PixelRange | None = None,
    skip_damaged: bool = False,
    encoding: str | None = None,
    validation: float = 0,
    test: float | None = None,
    class_level: int | None = None,
    exclude: Sequence[str] = (),
    labels: TableOptions = TableOptions(),  # noqa: B008  It cannot change.
    shard_samples: int | None = None,
    workers: int = 1,
    say: Say = print,
) -> Manifest:
    """`validation` and `test` are counts or, below 1, shares of the training images."""
    check_options(size, pixel_range)
    if kind != "folder" and (class_level is not None or exclude):
        raise UserError(f"--class-level and --exclude are for a folder of classes, not {kind}; drop them")
    if labels.paths and (kind != "folder" or class_level is not None):
        raise UserError(
            "--labels is for `prepare folder`, and takes the place of class folders; drop the rest"
        )
    if not labels.paths and any(labels):
        raise UserError(
            "--file-column, --label-column and --label-kind describe a table; give it as --labels"
        )
    with folders.staged(out, SHARDS, last=manifest.NAME) as stage:
        scratch = Path(tempfile.mkdtemp(dir=stage))
        if labels.paths and source:
            found = labelled.read(source, scratch, labels, exclude)
        elif kind == "folder" and source:
            found = folder.read(source, scratch, class_level, exclude)
        else:
            found = _read(kind, source, scratch)
        for note in found.notes:
            say(f"Note: {note}.")
        if test is None and "test" not in found.splits:
            test = holdout.TEST_SHARE
            say(f"Note: there is no test split, so about {test:.0%} of the images become one (--test).")
        amounts = {split: amount for split, amount in (("test", test), ("validation", validation)) if amount}
        for split in amounts.keys() & found.splits.keys():
            raise UserError(f"the source has a {split} split of its own; drop --{split}")

        height, width = (size, size) if size else found.shape[1:]
        raw = encoding == "raw" if encoding else max(height, width) <= LARGEST_RAW_SIDE
        layout = ImageFormat(
            channels=1 if grey or found.shape[0] == 1 else 3, height=height, width=width, raw=raw
        )
        splits, of_files = dict(found.splits), isinstance(found.splits["train"][0].image, File)
        if of_files:
            convert = partial(_convert_all, splits, layout, scratch, workers)
            done, pixel_range = survey(convert, pixel_range, skip_damaged, say)
            layout = layout.model_copy(update={"pixel_range": pixel_range})
            splits = _with_images(splits, done)
        for split, amount in amounts.items():
            # No image is ever added to a release, so there a share can be met exactly.
            exact = amount if of_files or amount >= 1 else max(1, round(amount * len(splits["train"])))
            _set_aside(splits, split, exact)
        return write(found._replace(splits=splits), layout, stage, shard_samples, workers, say)


def write(
    source: Source, layout: ImageFormat, out: Path, shard_samples: int | None, workers: int, say: Say = print
) -> Manifest:
    jobs = []
    for split, samples in source.splits.items():
        mixed = [samples[number] for number in shuffled(len(samples), 0)]
        step = shard_samples or _shard_samples(len(samples), layout)
        for number, first in enumerate(range(0, len(mixed), step)):
            path = out / f"{split}-{number:06d}.tar"
            jobs.append(
                (split, partial(write_shard, path, mixed[first : first + step], layout, source.attributes))
            )
    done = list(zip(jobs, in_parallel([job for _, job in jobs], workers, "Writing"), strict=True))
    shards = {split: [shard for (its, _), shard in done if its == split] for split in source.splits}
    return write_manifest(out, shards, layout, source.classes, source.attributes, say)


def _convert_all(
    splits: dict[str, list[Sample]],
    layout: ImageFormat,
    scratch: Path,
    workers: int,
    pixel_range: PixelRange | None,
) -> list[Converted]:
    """Before any shard is written, as the images' contents decide their splits."""
    files = [sample.image for own in splits.values() for sample in own if isinstance(sample.image, File)]
    step = min(FILES_A_JOB, math.ceil(len(files) / (4 * workers)))
    jobs = [
        partial(_convert, files[first : first + step], layout, pixel_range, scratch / f"{first}.images")
        for first in range(0, len(files), step)
    ]
    return in_parallel(jobs, workers, "Decoding")


def _convert(
    files: list[File], layout: ImageFormat, pixel_range: PixelRange | None, spool: Path
) -> Converted:
    done = Converted([], Findings())
    with spool.open("wb") as sink:
        for file in files:
            try:
                image, content = done.findings.examine(file.read(), str(file), layout.shape[1:], pixel_range)
            except UserError as error:
                done.findings.faults.append(str(error))
                done.images.append(None)
                continue
            pixels, start = images.fit(image, layout.shape), sink.tell()
            size = sink.write(moments(pixels).tobytes() + encode(pixels, layout.raw))
            done.images.append(Encoded(spool, start, size, content, str(file.name)))
    return done


def _with_images(splits: dict[str, list[Sample]], done: list[Converted]) -> dict[str, list[Sample]]:
    converted = (image for part in done for image in part.images)
    kept = {
        split: [sample._replace(image=image) for sample in samples if (image := next(converted))]
        for split, samples in splits.items()
    }
    for split in (split for split, samples in kept.items() if not samples):
        raise UserError(f"none of the {split} images can be read; check --source")
    return kept


def _shard_samples(count: int, layout: ImageFormat) -> int:
    """Enough shards to share out over cores and ranks, and none so large that its download stalls a run."""
    sample_bytes = 2048 + math.prod(layout.shape) // (1 if layout.raw else 5)
    return min(max(count // 16 + 1, 128), max(1, SHARD_BYTES // sample_bytes))


def _set_aside(splits: dict[str, list[Sample]], split: str, amount: float) -> None:
    train = splits["train"]
    taken = holdout.by_content(hashes_of(train), np.array([sample.label for sample in train]), amount, split)
    if taken.all():
        raise UserError(f"--{split} {amount:g} leaves none of the {len(train):,} training images; lower it")
    splits["train"], splits[split] = ([train[i] for i in np.flatnonzero(side)] for side in (~taken, taken))


def _read(kind: str, source: Path | None, scratch: Path) -> Source:
    if kind == "digits":
        if source:
            raise UserError("the digits are embedded; drop --source, or prepare mnist")
        return mnist.embedded()
    if source:
        return READERS[kind](source, scratch)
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
    return READERS[kind](scratch, scratch)
