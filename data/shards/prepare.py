"""`pmoe data prepare`: a data set as it is released, to shuffled shards and their manifest."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from pydantic import BaseModel

from pmoe import folders
from pmoe.data import holdout
from pmoe.data.images import LARGEST_RAW_SIDE, PixelRange
from pmoe.data.shards import inputs, manifest
from pmoe.data.shards.converting import Spool, Storing, convert, intact, spooled
from pmoe.data.shards.manifest import PHOTO_SIDE, ImageFormat, Manifest, Shard
from pmoe.data.shards.resuming import once
from pmoe.data.shards.survey import Say, check_options, survey
from pmoe.data.shards.writer import Indexed, hashes_of, write_manifest, write_shard
from pmoe.data.shuffle import shuffled
from pmoe.data.sources.labelled import TableOptions
from pmoe.data.sources.lazy import Lazy, picked
from pmoe.data.sources.source import Encoded, Sample, Source
from pmoe.errors import UserError
from pmoe.processes import in_parallel

IMAGENET_SHORT_SIDE = 256
SHARD_BYTES = 64 * 2**20
SHARDS = folders.Output("shards", in_one_go=True)

Splits = dict[str, Sequence[Sample]]


def prepare(
    kind: str,
    out: Path,
    source: Path | None = None,
    *,
    size: int | None = None,
    short_side: int | None = None,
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
    check_options(size, pixel_range, short_side)
    inputs.refuse_idle_options(kind, class_level, exclude, labels)
    if short_side and (encoding == "raw" or kind in inputs.OF_PIXELS):
        raise UserError(
            f"--short-side is for photos that are stored as JPEG; give --size {short_side} instead"
        )
    if short_side and size and size > short_side:
        raise UserError(f"--size {size} would enlarge photos of --short-side {short_side}; raise that")
    if kind == "imagenet" and encoding != "raw":
        size = size or min(PHOTO_SIDE, short_side or PHOTO_SIDE)
        if size > LARGEST_RAW_SIDE:
            short_side = short_side or size * IMAGENET_SHORT_SIDE // PHOTO_SIDE
    with folders.staged(out, SHARDS, last=manifest.NAME, resumable=True) as stage:
        work = stage / folders.KEPT
        if any(work.iterdir()):
            say(f"Note: going on from what an interrupted command left in {out}.")
        found = inputs.read(kind, source, Path(tempfile.mkdtemp(dir=stage)), class_level, exclude, labels)
        for note in found.notes:
            say(f"Note: {note}.")
        if test is None and "test" not in found.splits:
            test = holdout.TEST_SHARE
            say(f"Note: there is no test split, so about {test:.0%} of the images become one (--test).")
        amounts = {split: amount for split, amount in (("test", test), ("validation", validation)) if amount}
        for split in amounts.keys() & found.splits.keys():
            raise UserError(f"the source has a {split} split of its own; drop --{split}")

        storing = _storing(found, size, short_side, grey, encoding)
        if _has_pixels(found):
            # No image is ever added to a release, so there a share can be met exactly.
            splits = dict(found.splits)
            for split, amount in amounts.items():
                count = amount if amount >= 1 else max(1, round(amount * len(splits["train"])))
                _set_aside(splits, split, _held_out(splits["train"], split, count))
        else:
            splits, storing = _converted(
                found.splits, amounts, storing, pixel_range, skip_damaged, work, workers, say
            )
        return write(found._replace(splits=splits), storing.layout, stage, shard_samples, workers, say, work)


def _has_pixels(source: Source) -> bool:
    return isinstance(source.splits["train"][0].image, np.ndarray)


def _storing(
    source: Source, size: int | None, short_side: int | None, grey: bool, encoding: str | None
) -> Storing:
    height, width = (side, side) if (side := size or short_side) else source.shape[1:]
    large = max(height, width) > LARGEST_RAW_SIDE
    raw = encoding == "raw" if encoding else not (large or short_side)
    whole = not raw and bool(large or short_side) and not _has_pixels(source)
    channels = 1 if grey or source.shape[0] == 1 else 3
    layout = ImageFormat(channels=channels, height=height, width=width, raw=raw, whole=whole)
    return Storing(layout, short_side or height)


def _converted(
    files: Mapping[str, Sequence[Sample]],
    amounts: Mapping[str, float],
    storing: Storing,
    pixel_range: PixelRange | None,
    skip_damaged: bool,
    work: Path,
    workers: int,
    say: Say,
) -> tuple[Splits, Storing]:
    """Before any shard is written, as the images' contents decide their splits."""
    spools: dict[str, list[Spool]] = {}

    def convert_all(pixel_range: PixelRange | None) -> list[Spool]:
        nonlocal storing
        storing = storing._replace(layout=storing.layout.model_copy(update={"pixel_range": pixel_range}))
        # A second pass, with another range, must not spoil the first for a command that goes on.
        for split, samples in files.items():
            prefix = work / (f"{split}-ranged" if pixel_range else split)
            spools[split] = convert(samples, storing.for_split(split), prefix, workers)
        return [spool for own in spools.values() for spool in own]

    survey(convert_all, pixel_range, skip_damaged, say)
    readable = {split: intact(own) for split, own in spools.items()}
    for split in (split for split, ids in readable.items() if not len(ids)):
        raise UserError(f"none of the {split} images can be read; check --source")
    splits: Splits = {
        split: picked(spooled(files[split], spools[split]), ids) for split, ids in readable.items()
    }
    originals: Splits = {"train": picked(files["train"], readable["train"])}
    for split, amount in amounts.items():
        taken = _held_out(splits["train"], split, amount)
        _set_aside(splits, split, taken)
        if storing.layout.whole:
            _set_aside(originals, split, taken)
            again = convert(originals[split], storing.for_split(split), work / f"{split}-set-aside", workers)
            splits[split] = picked(spooled(originals[split], again), intact(again))
    return splits, storing


def _held_out(train: Sequence[Sample], split: str, amount: float) -> np.ndarray:
    labels = np.fromiter((sample.label for sample in train), np.int32, len(train))
    taken = holdout.by_content(hashes_of(train), labels, amount, split)
    if taken.all():
        raise UserError(f"--{split} {amount:g} leaves none of the {len(train):,} training images; lower it")
    return taken


def _set_aside(splits: Splits, split: str, taken: np.ndarray) -> None:
    splits["train"], splits[split] = [
        picked(splits["train"], np.flatnonzero(side)) for side in (~taken, taken)
    ]


class _Receipt(BaseModel):
    shard: Shard
    moments: list[list[int]]


def _write_once(path: Path, samples: list[Sample], layout: ImageFormat, attributes: Sequence[str]) -> Indexed:
    if not isinstance(samples[0].image, Encoded):
        return write_shard(path, samples, layout, attributes)

    def write() -> _Receipt:
        done = write_shard(path, samples, layout, attributes)
        return _Receipt(shard=done.shard, moments=done.moments.tolist())

    receipt = once([path, path.with_suffix(".index")], (samples, layout, attributes), _Receipt, write)
    return Indexed.of(receipt.shard, np.array(receipt.moments), samples)


def write(
    source: Source,
    layout: ImageFormat,
    out: Path,
    shard_samples: int | None,
    workers: int,
    say: Say = print,
    work: Path | None = None,
) -> Manifest:
    """The shards stay in `work` until all are written."""
    parts: list[tuple[str, Path, np.ndarray]] = []
    for split, samples in source.splits.items():
        step, mixed = shard_samples or _shard_samples(samples, layout), shuffled(len(samples), 0)
        for number, first in enumerate(range(0, len(mixed), step)):
            parts.append((split, (work or out) / f"{split}-{number:06d}.tar", mixed[first : first + step]))

    def job(number: int) -> partial[Indexed]:
        split, path, ids = parts[number]
        return partial(_write_once, path, list(picked(source.splits[split], ids)), layout, source.attributes)

    shards: dict[str, list[Indexed]] = {split: [] for split in source.splits}
    for (split, _, _), done in zip(
        parts, in_parallel(Lazy(len(parts), job), workers, "Writing"), strict=True
    ):
        shards[split].append(done)
    written = write_manifest(out, shards, layout, source.classes, source.attributes, say)
    for _, path, _ in parts:
        for file in (path, path.with_suffix(".index")):
            file.replace(out / file.name)
    return written


def _shard_samples(samples: Sequence[Sample], layout: ImageFormat) -> int:
    """Enough shards to share out over cores and ranks, and none so large that its download stalls a run."""
    image_bytes = math.prod(layout.shape) // (1 if layout.raw else 5)
    if layout.whole:
        probes = [sample.image for sample in samples[:: len(samples) // 256 + 1]]
        image_bytes = sum(image.size for image in probes if isinstance(image, Encoded)) // len(probes)
    return min(max(len(samples) // 16 + 1, 128), max(1, SHARD_BYTES // (2048 + image_bytes)))
