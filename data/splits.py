"""A split is a numbered set of samples, any of which can be read. These kinds need no shards."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np


class Samples(NamedTuple):
    """Samples, with the fields of a `Batch`. Those that a split lacks are None."""

    images: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None = None
    key_patch: np.ndarray | None = None

    def take(self, ids: np.ndarray) -> "Samples":
        return Samples._make(None if field is None else field[ids] for field in self)


def unpack_attributes(bits: np.ndarray, count: int) -> np.ndarray:
    """`[samples, count]` of 0 and 1, from what `Split.attributes` gives."""
    return np.unpackbits(bits, 1, count, "little")


class Split(ABC):
    sizes: Sequence[int]
    """Samples in each shard. Ids count on from one shard to the next."""
    in_memory = False
    """Whether reading is so quick that handing it to a thread would slow it."""

    encoded = False
    """Whether its images are files that must be decoded, which `locate` lets other processes do."""

    def __len__(self) -> int:
        return sum(self.sizes)

    @abstractmethod
    def read(self, ids: np.ndarray) -> Samples:
        """New arrays of the given samples, in the given order."""

    def locate(self, ids: np.ndarray) -> Samples:
        """For an `encoded` split: as `read`, but with each image's `sharded.PLACE` for its pixels."""
        raise NotImplementedError

    def remote_shards(self, ids: np.ndarray) -> list[Any]:
        """The `lookahead.RemoteShard` of each that reading these would download."""
        return []

    @abstractmethod
    def labels(self) -> np.ndarray:
        """Of every sample, without reading an image."""

    def attributes(self) -> np.ndarray:
        """Likewise, as `[samples, bytes]` of bits, the lowest first."""
        return np.zeros((len(self), 0), np.uint8)

    def hashes(self) -> np.ndarray | None:
        """Likewise of their contents, where those are stored."""
        return None


class InMemory(Split):
    in_memory = True

    def __init__(self, rows: Samples) -> None:
        self.rows, self.sizes = rows, [len(rows.labels)]

    def read(self, ids: np.ndarray) -> Samples:
        return self.rows.take(ids)

    def labels(self) -> np.ndarray:
        return self.rows.labels
