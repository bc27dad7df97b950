"""What a source hands to the shard writer."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from pmoe.data.sources.files import File


class Sample(NamedTuple):
    key: str
    """Holds no dot, at which WebDataset would cut it."""
    image: File | np.ndarray
    """A file, or uint8 pixels `[channels, height, width]`."""
    label: int
    attributes: int = 0


class Source(NamedTuple):
    splits: dict[str, list[Sample]]
    classes: list[str]
    shape: tuple[int, int, int]
    """Channels, height and width to store, unless the user asks for others."""
    attributes: Sequence[str] = ()
    notes: Sequence[str] = ()
    """Whatever was left out or assumed, for the user."""


def numbered(split: str, images: Iterable[File | np.ndarray], labels: Iterable[int]) -> list[Sample]:
    pairs = enumerate(zip(images, labels, strict=True))
    return [Sample(f"{split}_{number:07d}", image, int(label)) for number, (image, label) in pairs]
