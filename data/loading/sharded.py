"""A split that is read out of shards."""

from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial

import numpy as np

from pmoe.data.loading.order import LANES
from pmoe.data.shards.manifest import HASH, ImageFormat, Shard, StoredFile
from pmoe.data.shards.reader import OpenShard, read_index, read_table
from pmoe.data.shards.storage import Storage
from pmoe.data.splits import Samples, Split

DOWNLOADS = 8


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
        self.attribute_file = attributes
        self.sizes = [shard.count for shard in shards]
        self.firsts = np.cumsum([0, *self.sizes])
        self.remote = bool(storage.address(shards[0].tar.name).scheme)
        # Enough for every lane to be crossing from one shard into the next.
        self.open = lru_cache(2 * LANES)(lambda number: OpenShard(storage, shards[number], layout))

    def read(self, ids: np.ndarray) -> Samples:
        rows = Samples(np.empty((len(ids), *self.layout.shape), np.uint8), np.empty(len(ids), np.int64))
        ascending = np.argsort(ids)
        edges = np.searchsorted(ids[ascending], self.firsts)

        def fill(number: int) -> None:
            places, shard = ascending[edges[number] : edges[number + 1]], self.open(number)
            inside = ids[places] - self.firsts[number]
            rows.images[places], rows.labels[places] = shard.read(inside), shard.records["label"][inside]

        needed = np.flatnonzero(np.diff(edges)).tolist()
        if self.remote:
            with ThreadPoolExecutor(DOWNLOADS) as pool:
                list(pool.map(fill, needed))
        else:
            for number in needed:
                fill(number)
        return rows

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
