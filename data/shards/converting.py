"""Image files to the form in which they are stored. They wait in spools until their shards are written."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from PIL import Image
from pydantic import BaseModel

from pmoe.data import images, jpeg
from pmoe.data.shards.manifest import MAX_SIDE, ImageFormat
from pmoe.data.shards.resuming import once
from pmoe.data.shards.survey import Findings
from pmoe.data.shards.writer import encode, moments
from pmoe.data.sources.lazy import Lazy
from pmoe.data.sources.source import Encoded, ImageFile, Sample
from pmoe.errors import UserError
from pmoe.processes import in_parallel

FILES_A_JOB = 256
FEWEST_JOBS = 64
LONGEST_SIDE = 8 * MAX_SIDE
EVALUATION_MARGIN = 2
"""Shrinking and encoding a photo anew changes a few predictions in a hundred. So those for evaluation are
left as they are, up to this many times the short side."""
TRAINING_QUALITY = 90
"""Of whole photos. They take 30% fewer bytes than at 95, and are quicker to decode."""
SPOOLED = np.dtype([("start", np.int64), ("size", np.int32), ("hash", np.uint64)])


class Storing(NamedTuple):
    layout: ImageFormat
    short_side: int
    """Of whole photos, at most."""
    for_evaluation: bool = False

    def for_split(self, split: str) -> "Storing":
        if split == "train" or not self.layout.whole:
            return self
        return Storing(self.layout, EVALUATION_MARGIN * self.short_side, for_evaluation=True)

    def stored(self, data: bytes, findings: Findings, name: str) -> tuple[np.ndarray, bytes, int]:
        """An image file's pixels `[C, H, W]`, the file to store, and its content hash."""
        layout = self.layout
        size = (self.short_side, self.short_side) if layout.whole else layout.shape[1:]
        image, content = findings.examine(data, name, size, layout.pixel_range)
        if not layout.whole:
            return (pixels := images.fit(image, layout.shape)), encode(pixels, layout.raw), content
        scale = min(1, self.short_side / min(image.size), LONGEST_SIDE / max(image.size))
        width, height = (max(1, round(side * scale)) for side in image.size)
        image = images.with_channels(image, layout.channels).resize((width, height), Image.Resampling.BICUBIC)
        pixels = images.channels_first(image)
        if not self.for_evaluation:
            return pixels, encode(pixels, False, TRAINING_QUALITY), content
        return pixels, data if jpeg.plain_size(data) == (height, width) else encode(pixels, False), content


class _Receipt(BaseModel):
    images: list[tuple[int, int, int]]
    findings: Findings


class Spool(NamedTuple):
    path: Path
    images: np.ndarray
    """`SPOOLED`, with a size of 0 for a damaged one."""
    findings: Findings


def _spool(path: Path, files: list[ImageFile], storing: Storing) -> Spool:
    def write() -> _Receipt:
        done = _Receipt(images=[], findings=Findings())
        with path.open("wb") as sink:
            for file in files:
                try:
                    pixels, data, content = storing.stored(file.read(), done.findings, str(file))
                except UserError as error:
                    done.findings.faults.append(str(error))
                    done.images.append((0, 0, 0))
                    continue
                done.images.append((sink.tell(), sink.write(moments(pixels).tobytes() + data), content))
        return done

    # A file that could not be read is tried again, as the cause may have been its disk or its permissions.
    inputs = storing, [file.stamp() for file in files]
    receipt = once([path], inputs, _Receipt, write, lasts=lambda done: not done.findings.faults)
    return Spool(path, np.array(receipt.images, SPOOLED), receipt.findings)


def convert(samples: Sequence[Sample], storing: Storing, prefix: Path, workers: int) -> list[Spool]:
    """The spools' paths start with `prefix`. All but the last hold equally many."""
    step = min(FILES_A_JOB, math.ceil(len(samples) / FEWEST_JOBS))

    def job(number: int) -> partial[Spool]:
        files = [cast(ImageFile, sample.image) for sample in samples[number * step : (number + 1) * step]]
        return partial(_spool, Path(f"{prefix}-{number}.images"), files, storing)

    return list(in_parallel(Lazy(math.ceil(len(samples) / step), job), workers, "Decoding"))


def intact(spools: list[Spool]) -> np.ndarray:
    """Which of the samples could be read."""
    return np.flatnonzero(np.concatenate([spool.images["size"] for spool in spools]))


def spooled(samples: Sequence[Sample], spools: list[Spool]) -> Lazy[Sample]:
    """The samples that `convert` was given, with their images in the spools."""

    def sample(number: int) -> Sample:
        at, row = divmod(number, len(spools[0].images))
        own = samples[number]
        name = str(cast(ImageFile, own.image).name)
        start, size, content = spools[at].images[row].item()
        return own._replace(image=Encoded(spools[at].path, start, size, content, name))

    return Lazy(len(samples), sample)
