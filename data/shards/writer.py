"""Writes shards, their indexes and their manifest."""

import hashlib
import io
import json
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image
from webdataset import TarWriter

from pmoe.data import images
from pmoe.data.shards import manifest
from pmoe.data.shards.manifest import (
    HASH,
    INDEXED_ATTRIBUTES,
    RECORD,
    ImageFormat,
    Manifest,
    Shard,
    StoredFile,
)
from pmoe.data.shards.reader import TAR_BLOCK
from pmoe.data.shards.survey import Say, describe
from pmoe.data.sources.source import Encoded, Sample
from pmoe.data.splits import unpack_attributes

JPEG_QUALITY = 95


class Indexed(NamedTuple):
    shard: Shard
    moments: np.ndarray
    """The sum of its images' `moments`."""
    hashes: np.ndarray
    labels: np.ndarray
    attributes: Sequence[int] = ()
    """Each image's bits, unless none has any."""

    @classmethod
    def of(cls, shard: Shard, moments: np.ndarray, samples: Sequence[Sample]) -> "Indexed":
        labels, bits = (
            np.array([sample.label for sample in samples], np.int32),
            [s.attributes for s in samples],
        )
        return cls(shard, moments, hashes_of(samples), labels, bits if any(bits) else ())


def moments(pixels: np.ndarray) -> np.ndarray:
    """`[3, channels]`: the count, sum and sum of squares of the values, for an exact mean and std."""
    values = pixels.reshape(len(pixels), -1).astype(np.int64, order="C")
    return np.array([[values.shape[1]] * len(values), values.sum(1), np.einsum("cp,cp->c", values, values)])


def write_shard(
    path: Path, samples: Sequence[Sample], layout: ImageFormat, attributes: Sequence[str]
) -> Indexed:
    records, total = np.zeros(len(samples), RECORD), np.zeros((3, layout.channels), np.int64)
    ending = "jpg" if not layout.raw else "pgm" if layout.channels == 1 else "ppm"
    end = 0
    # A fixed time makes the same source give the same bytes, and so the same fingerprint.
    with path.open("wb") as file, TarWriter(file, "pmoe", "pmoe", encoder=False, mtime=0) as tar:
        for number, sample in enumerate(samples):
            members = {"cls": b"%d" % sample.label}
            if isinstance(image := sample.image, Encoded):
                members[ending], its_moments = image.read(layout.channels)
                marks = {name: sample.attributes >> bit & 1 for bit, name in enumerate(attributes)}
                if len(attributes) > INDEXED_ATTRIBUTES:
                    marks = {name: 1 for name, mark in marks.items() if mark}
                members["json"] = json.dumps({"file": image.name, **marks}).encode()
            else:
                assert isinstance(image, np.ndarray)
                pixels = image if image.shape == layout.shape else images.fit(_picture(image), layout.shape)
                members[ending], its_moments = encode(pixels, layout.raw), moments(pixels)
            total += its_moments
            tar.write({"__key__": sample.key, **members})
            for name, data in sorted(members.items()):
                if name == ending:
                    offset = end + TAR_BLOCK
                end += TAR_BLOCK + len(data) + -len(data) % TAR_BLOCK
            bits = sample.attributes % 2**INDEXED_ATTRIBUTES
            records[number] = (end, offset, len(members[ending]), bits, sample.label, 0)
    stored = add_checksums(path, path.name, records)
    shard = Shard(count=len(records), tar=stored, index=write_table(path.with_suffix(".index"), records))
    return Indexed.of(shard, total, samples)


def hashes_of(samples: Sequence[Sample]) -> np.ndarray:
    def of(image: object) -> int:
        if isinstance(image, Encoded):
            return image.hash
        return images.content_hash(np.moveaxis(image, 0, 2) if len(image) > 1 else image[0])  # type: ignore

    return np.fromiter((of(sample.image) for sample in samples), HASH, len(samples))


def add_checksums(tar: Path, name: str, records: np.ndarray) -> StoredFile:
    """Fills in the records' CRCs, and describes the tar."""
    digest, crc = hashlib.sha256(), 0
    with tar.open("rb") as file:
        for number, end in enumerate(records["end"].tolist()):
            digest.update(data := file.read(end - file.tell()))
            records["crc"][number] = crc = zlib.crc32(data, crc)
        digest.update(file.read())
    return StoredFile(name=name, bytes=tar.stat().st_size, sha256=digest.hexdigest())


def write_table(path: Path, table: np.ndarray) -> StoredFile:
    path.write_bytes(data := table.tobytes())
    return StoredFile(name=path.name, bytes=len(data), sha256=hashlib.sha256(data).hexdigest())


def write_manifest(
    folder: Path,
    splits: dict[str, list[Indexed]],
    layout: ImageFormat,
    classes: list[str],
    attributes: Sequence[str],
    say: Say = print,
) -> Manifest:
    """Also tells the user what the splits hold."""
    hashes = {split: np.concatenate([done.hashes for done in shards]) for split, shards in splits.items()}
    labels = {split: np.concatenate([done.labels for done in shards]) for split, shards in splits.items()}
    bits = {split: _attribute_bytes(shards, len(attributes)) for split, shards in splits.items()}
    if classes:
        counts = {split: np.bincount(own, minlength=len(classes)) for split, own in labels.items()}
    else:
        counts = {split: unpack_attributes(own, len(attributes)).sum(0) for split, own in bits.items()}
    describe("Classes" if classes else "Attributes", classes or attributes, counts, hashes, say)
    # As Python's integers, whose products cannot overflow.
    count, total, squares = sum(done.moments.astype(object) for done in splits["train"])  # type: ignore[misc]
    std = np.sqrt(((count * squares - total**2) / (255 * count) ** 2).astype(float)).round(6)
    written = Manifest(
        layout=layout,
        classes=classes,
        attributes=list(attributes),
        mean=(total / (255 * count)).astype(float).round(6).tolist(),
        # A constant channel has nothing to scale.
        std=np.where(std > 0, std, 1).tolist(),
        splits={split: [done.shard for done in shards] for split, shards in splits.items()},
        hashes={
            split: write_table(folder / manifest.hashes_name(split), own) for split, own in hashes.items()
        },
        attribute_tables={
            split: write_table(folder / f"{split}-attributes.index", own)
            for split, own in bits.items()
            if len(attributes) > INDEXED_ATTRIBUTES
        },
    )
    (folder / manifest.NAME).write_text(written.model_dump_json(indent=1), encoding="utf-8")
    return written


def _attribute_bytes(shards: list[Indexed], count: int) -> np.ndarray:
    width = count // 8 + 1
    data = b"".join(
        b"".join(bits.to_bytes(width, "little") for bits in done.attributes)
        or bytes(width * done.shard.count)
        for done in shards
    )
    return np.frombuffer(data, np.uint8).reshape(-1, width)


def _picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def encode(pixels: np.ndarray, raw: bool, quality: int = JPEG_QUALITY) -> bytes:
    channels, height, width = pixels.shape
    if raw:
        return (
            b"P%d\n%d %d\n255\n" % (5 if channels == 1 else 6, width, height)
            + pixels.transpose(1, 2, 0).tobytes()
        )
    _picture(pixels).save(encoded := io.BytesIO(), "JPEG", quality=quality)
    return encoded.getvalue()
