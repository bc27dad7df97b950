"""What `prepare` and `index` learn from decoding every image once, and what they tell of it."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image
from pydantic import BaseModel

from pmoe.data import images, jpeg
from pmoe.data.images import PixelRange
from pmoe.data.shards.manifest import MAX_SIDE
from pmoe.errors import UserError

FAULTS_SHOWN = 1000
CLASSES_SHOWN = 40
LEAST_SPAN = 1 / 8
"""Of the range: images that span less than this keep under 32 levels of grey."""

Say = Callable[[str], object]


class Extremes(NamedTuple):
    """Of an image that is deeper than 8 bits."""

    low: float
    high: float
    floats: bool


class Findings(BaseModel):
    """Of one job's images."""

    faults: list[str] = []
    extremes: list[Extremes] = []

    def examine(
        self, data: bytes, name: str, size: tuple[int, int] | None, pixel_range: PixelRange | None
    ) -> tuple[Image.Image, int]:
        """The image, and its content hash."""
        # Whole, so that neither its format nor the size that is stored changes its hash.
        image = images.decode(data, name)
        content = images.content_hash(image)
        if isinstance(image, np.ndarray):
            values = image[..., :3] if image.ndim == 3 else image
            if len(values := values[np.isfinite(values)]):
                self.extremes.append(
                    Extremes(values.min().item(), values.max().item(), image.dtype.kind == "f")
                )
        elif size and data.startswith(jpeg.SIGNATURE) and min(image.size) >= 4 * max(size):
            # As training and `predict` decode it.
            image = images.decode(data, name, size)
        return images.eight_bits(image, pixel_range), content


class Surveyed(Protocol):
    @property
    def findings(self) -> Findings: ...


def check_options(size: int | None, pixel_range: PixelRange | None, short_side: int | None = None) -> None:
    for option, side in (("--size", size), ("--short-side", short_side)):
        if side and side > MAX_SIDE:
            raise UserError(f"{option} {side} is past the limit of {MAX_SIDE}; lower it")
    if pixel_range and not -np.inf < pixel_range[0] < pixel_range[1] < np.inf:
        raise UserError(
            "--range needs the value for black, then a larger one for white, as in --range 0 4095"
        )


def survey[Result: Surveyed](
    run: Callable[[PixelRange | None], list[Result]], given: PixelRange | None, skip_damaged: bool, say: Say
) -> tuple[list[Result], PixelRange | None]:
    """Runs the jobs that decode the images, and again if deep ones turn out to need another range."""
    results = run(given)
    if faults := [fault for result in results for fault in result.findings.faults]:
        listing = "\n".join(faults[:FAULTS_SHOWN])
        if not skip_damaged:
            raise UserError(
                f"{listing}\n{len(faults):,} images cannot be read; --skip-damaged leaves them out"
            )
        say(f"{listing}\nNote: left out these {len(faults):,} images.")
    extremes = [each for result in results for each in result.findings.extremes]
    if given or not extremes:
        return results, given
    low, high = pixel_range = _range_of(extremes)
    usual_low = np.quantile([each.low for each in extremes], 0.25, method="nearest")
    usual_high = np.quantile([each.high for each in extremes], 0.75, method="nearest")
    if 0 < usual_high - usual_low < LEAST_SPAN * (high - low):
        raise UserError(
            f"on a scale from {low:g} to {high:g}, most deep images would keep under 32 levels of grey; "
            f"give --range {usual_low:g} {usual_high:g} to show those, "
            f"or --range {low:g} {high:g} to clip nothing"
        )
    if all(pixel_range == images.default_range(each.floats) for each in extremes):
        return results, None
    say(f"Note: in the images deeper than 8 bits, {low:g} becomes black and {high:g} white (--range).")
    return run(pixel_range), pixel_range


def _range_of(extremes: Sequence[Extremes]) -> PixelRange:
    """A sensor's bits where it can be, since one more image then seldom changes it."""
    low, high = min(each.low for each in extremes), max(each.high for each in extremes)
    if low < 0:
        return low, max(high, low + 1)
    if high <= 1 and any(each.floats for each in extremes):
        return 0, 1
    return 0, 2 ** max(int(high).bit_length(), 1)


def describe(
    title: str,
    classes: Sequence[str],
    counts: Mapping[str, np.ndarray],
    hashes: Mapping[str, np.ndarray],
    say: Say,
) -> None:
    """The classes with their counts, and whatever would make a figure from these splits mislead."""
    counts = {split: counts[split] for split in ("train", "validation", "test") if split in counts}
    if len(empty := np.flatnonzero(counts["train"] == 0)):
        name = classes[int(empty[0])]
        say(f"Note: {len(empty):,} {title.lower()} have no training image, such as {name!r}.")
    for split in sorted(counts.keys() - {"train"}):
        if shared := int(np.isin(hashes[split], hashes["train"]).sum()):
            say(f"Note: {shared:,} {split} images are identical to training images, which flatters a model.")
    if {"validation", "test"} <= counts.keys() and (
        shared := int(np.isin(hashes["test"], hashes["validation"]).sum())
    ):
        say(f"Note: {shared:,} test images are identical to validation images.")
    lines = [
        f"  {name if name.isprintable() else repr(name)}: "
        + ", ".join(f"{own[label]:,} {split}" for split, own in counts.items())
        for label, name in enumerate(classes[:CLASSES_SHOWN])
    ]
    if len(classes) > CLASSES_SHOWN:
        lines.append(f"  and {len(classes) - CLASSES_SHOWN:,} more, which manifest.json names")
    say("\n".join([f"{title}:", *lines]))
