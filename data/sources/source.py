"""What a source hands to the shard writer."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple, Protocol

import numpy as np

from pmoe.data.sources.lazy import Lazy

SPLIT_WORDS = {
    "train": "train|training|trn",
    "validation": "val|valid|validate|validation|dev|eval",
    "test": "test|testing",
}


class ImageFile(Protocol):
    @property
    def name(self) -> PurePosixPath: ...

    def read(self) -> bytes: ...

    def stamp(self) -> object:
        """Changes when its content may have."""


class Encoded(NamedTuple):
    """An image file as it will be stored. It waits in a scratch file, after its moments."""

    spool: Path
    start: int
    size: int
    hash: int
    name: str

    def read(self, channels: int) -> tuple[bytes, np.ndarray]:
        with self.spool.open("rb", buffering=0) as file:
            file.seek(self.start)
            data = file.read(self.size)
        moments = np.frombuffer(data, np.int64, 3 * channels).reshape(3, channels)
        return data[moments.nbytes :], moments


class Sample(NamedTuple):
    key: str
    """Holds no dot, at which WebDataset would cut it."""
    image: ImageFile | Encoded | np.ndarray
    """A file, or uint8 pixels `[channels, height, width]`."""
    label: int
    attributes: int = 0


class Source(NamedTuple):
    splits: Mapping[str, Sequence[Sample]]
    classes: list[str]
    shape: tuple[int, int, int]
    """Channels, height and width to store, unless the user asks for others."""
    attributes: Sequence[str] = ()
    notes: Sequence[str] = ()
    """Whatever was left out or assumed, for the user."""


def numbered(split: str, images: Sequence[ImageFile] | np.ndarray, labels: np.ndarray) -> Lazy[Sample]:
    return Lazy(
        len(labels), lambda number: Sample(f"{split}_{number:07d}", images[number], int(labels[number]))
    )


@lru_cache(4096)
def split_named(name: str) -> str | None:
    """The split that a name such as `val`, `seg_train`, `TestSet` or `train2017` stands for."""
    words = " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name)).lower()
    found = [
        split for split, own in SPLIT_WORDS.items() if re.search(rf"\b({own})(set|data|images)?\b", words)
    ]
    return found[0] if len(found) == 1 else None
