"""A split that is read out of shards."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np

from pmoe.data.loading.lookahead import DOWNLOADS, RemoteShard
from pmoe.data.loading.order import LANES
from pmoe.data.shards.manifest import HASH, ImageFormat, Shard, StoredFile
from pmoe.data.shards.reader import Extent, OpenShard, read_index, read_table
from pmoe.data.shards.storage import Storage
from pmoe.data.splits import Samples, Split

PLACE = np.dtype([("shard", object), ("sample", np.int64), ("extent", np.int64, len(Extent._fields))])
"""Where an image file is."""


def _places(shard: OpenShard, samples: np.ndarray) -> np.ndarray:
    places = np.empty(len(samples), PLACE)
    places["shard"], places["sample"], places["extent"] = shard, samples, shard.extents(samples)
    return places


class Sharded(Split):
    def __init__(
        self,
        storage: Storage,
        shards: list[Shard],
        layout: ImageFormat,
        hashes: StoredFile | None,
        attributes: StoredFile | None,
    ) -> None:
        self.storage, self.shards, self.layout, self.hash_file = storage, shards, layout, hashes
        self.attribute_file, self.encoded = attributes, not layout.raw
        self.sizes = [shard.count for shard in shards]
        self.firsts = np.cumsum([0, *self.sizes])
        self.remote = bool(storage.address(shards[0].tar.name).scheme)
        # Enough for every lane to be crossing from one shard into the next.
        self.open = lru_cache(2 * LANES)(lambda number: OpenShard(storage, shards[number], layout))

    def read(self, ids: np.ndarray) -> Samples:
        return self._gather(ids, np.empty((len(ids), *self.layout.shape), np.uint8), OpenShard.read)

    def locate(self, ids: np.ndarray) -> Samples:
        return self._gather(ids, np.empty(len(ids), PLACE), _places)

    def _gather(
        self, ids: np.ndarray, images: np.ndarray, take: Callable[[OpenShard, np.ndarray], np.ndarray]
    ) -> Samples:
        """Fills `images` with what `take` gives for each shard's share of the ids."""
        labels, ascending = np.empty(len(ids), np.int64), np.argsort(ids)
        edges = np.searchsorted(ids[ascending], self.firsts)

        def fill(number: int) -> None:
            rows, shard = ascending[edges[number] : edges[number + 1]], self.open(number)
            inside = ids[rows] - self.firsts[number]
            images[rows], labels[rows] = take(shard, inside), shard.records["label"][inside]

        needed = np.flatnonzero(np.diff(edges)).tolist()
        if self.remote:
            with ThreadPoolExecutor(DOWNLOADS) as pool:
                list(pool.map(fill, needed))
        else:
            for number in needed:
                fill(number)
        return Samples(images, labels)

    def remote_shards(self, ids: np.ndarray) -> list[RemoteShard]:
        if not self.remote:
            return []
        numbers = np.unique(np.searchsorted(self.firsts, ids, side="right") - 1)
        return [RemoteShard(self.storage, self.shards[number]) for number in numbers]

    def labels(self) -> np.ndarray:
        return self._column("label")

    def attributes(self) -> np.ndarray:
        if file := self.attribute_file:
            return read_table(self.storage, file, file.bytes, np.dtype("u1")).reshape(len(self), -1)
        return self._column("attributes").astype("<i8").view(np.uint8).reshape(len(self), -1)

    def hashes(self) -> np.ndarray | None:
        return read_table(self.storage, self.hash_file, len(self), HASH) if self.hash_file else None

    def _column(self, name: str) -> np.ndarray:
        with ThreadPoolExecutor(DOWNLOADS) as pool:
            indexes = pool.map(partial(read_index, self.storage), self.shards)
            return np.concatenate([index[name].astype(np.int64) for index in indexes])
