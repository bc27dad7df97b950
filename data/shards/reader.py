"""Reads chosen samples out of shards by their indexes, with no tar parsing and every byte checked."""

import hashlib
import os
import weakref
import zlib
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from pmoe.data import images
from pmoe.data.shards.manifest import RECORD, ImageFormat, Shard, StoredFile
from pmoe.data.shards.storage import Storage
from pmoe.errors import UserError

TAR_BLOCK = 512


class Extent(NamedTuple):
    """All that another process needs to read one sample's image from an open shard."""

    start: int
    end: int
    crc_before: int
    crc: int
    offset: int
    size: int

    def image_file(self, descriptor: int) -> bytes | None:
        """None if the sample is damaged."""
        data = os.pread(descriptor, self.end - self.start, self.start)
        first = self.offset - self.start
        return data[first : first + self.size] if zlib.crc32(data, self.crc_before) == self.crc else None


def read_table(storage: Storage, table: StoredFile, count: int, dtype: np.dtype) -> np.ndarray:
    with storage.open(table) as file:
        data = file.read()
    if hashlib.sha256(data).hexdigest() != table.sha256 or len(data) != count * dtype.itemsize:
        storage.forget(table)
        raise UserError(
            f"{storage.address(table.name)} does not match the manifest; copy or prepare it again"
        )
    return np.frombuffer(data, dtype)


def read_index(storage: Storage, shard: Shard) -> np.ndarray:
    return read_table(storage, shard.index, shard.count, RECORD)


class OpenShard:
    def __init__(self, storage: Storage, shard: Shard, layout: ImageFormat) -> None:
        self.storage, self.shard, self.layout = storage, shard, layout
        self.address, self.path = storage.address(shard.tar.name), str(storage.local_path(shard.tar))
        self.records = read_index(storage, shard)
        self.bounds = np.concatenate([[0], self.records["end"]], dtype=np.int64)
        self.crcs = np.concatenate([[0], self.records["crc"]], dtype=np.int64)
        self.file = storage.open(shard.tar)
        # Threads share it, so it is closed when the last lets go.
        weakref.finalize(self, self.file.close)
        if (size := os.fstat(self.file.fileno()).st_size) != shard.tar.bytes:
            last = int(np.searchsorted(self.records["offset"], size, side="right")) - 1
            place = f"{self._name(last)} ends the shard, which" if last >= 0 else self.address
            raise UserError(
                f"{place} has {size:,} bytes where the manifest says {shard.tar.bytes:,}, so it is cut short "
                "or replaced; copy or prepare it again"
            )

    def read(self, ids: np.ndarray) -> np.ndarray:
        """The images of ascending ids. Each run of neighbours is one read."""
        if not self.layout.raw:
            decode = partial(images.pixels, shape=self.layout.shape, pixel_range=self.layout.pixel_range)
            return np.stack([self.decoded(sample, decode) for sample in ids.tolist()])
        breaks = np.flatnonzero(np.diff(ids) != 1)
        firsts, lasts = ids[np.append(0, breaks + 1)], ids[np.append(breaks, -1)]
        data = b"".join(map(self._run, firsts.tolist(), (lasts + 1).tolist()))
        records = self.records[ids]
        ends = (
            np.cumsum(records["end"] - self.bounds[ids])
            - records["end"]
            + records["offset"]
            + records["size"]
        )
        channels, height, width = self.layout.shape
        size = channels * height * width
        flat = sliding_window_view(np.frombuffer(data, np.uint8), size)[ends - size]
        return flat.reshape(-1, height, width, channels).transpose(0, 3, 1, 2)

    def extents(self, ids: np.ndarray) -> np.ndarray:
        """A row of an `Extent`'s fields for each."""
        records = self.records[ids]
        fields = self.bounds[ids], records["end"], self.crcs[ids], *(records[n] for n in Extent._fields[3:])
        return np.stack(fields, 1)

    def decoded(self, sample: int, decode: Callable[[bytes, str], np.ndarray]) -> np.ndarray:
        """`decode` takes an image file and its name. Any fault names the sample."""
        first = self.records["offset"][sample] - self.bounds[sample]
        data = self._run(sample, sample + 1)[first : first + self.records["size"][sample]]
        try:
            return decode(data, "the image")
        except UserError as error:
            raise UserError(f"{self._name(sample)}: {error}") from None

    def _bytes(self, start: int, end: int) -> bytes:
        try:
            return os.pread(self.file.fileno(), end - start, start)
        except OSError as error:
            raise UserError(f"cannot read {self.address} ({error.strerror}); check its disk") from None

    def _run(self, first: int, stop: int) -> bytes:
        data = self._bytes(self.bounds[first], self.bounds[stop])
        if zlib.crc32(data, self.crcs[first]) == self.crcs[stop]:
            return data
        if stop - first > 1:
            # One by one, to name the sample.
            return b"".join(self._run(sample, sample + 1) for sample in range(first, stop))
        self.storage.forget(self.shard.tar)
        remedy = (
            "run again, to download it anew" if self.address.scheme else "copy or prepare the shard again"
        )
        raise UserError(f"{self._name(first)} is damaged (wrong checksum); {remedy}")

    def _name(self, sample: int) -> str:
        offset = self.records["offset"][sample]
        member = self._bytes(offset - TAR_BLOCK, offset)[:100].partition(b"\0")[0].decode(errors="replace")
        return f"{self.address}, sample {sample} ({member!r})"
