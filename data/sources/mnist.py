"""MNIST (LeCun, Cortes and Burges), the embedded part of it, and other sets in its idx format."""

import gzip
import math
from pathlib import Path

import numpy as np
from torchvision.datasets import MNIST

from pmoe.data.digits import embedded_digits
from pmoe.data.sources.files import ARCHIVE_FAULTS, File, list_files, require
from pmoe.data.sources.source import Source, numbered
from pmoe.errors import UserError


def downloads() -> list[tuple[str, str]]:
    """The official URLs, with their MD5s."""
    mirror = next(mirror for mirror in MNIST.mirrors if mirror.startswith("https"))
    return [(mirror + name, md5) for name, md5 in MNIST.resources]


def embedded() -> Source:
    info, held, _ = embedded_digits()
    splits = {name: numbered(name, split.rows.images, split.rows.labels) for name, split in held.items()}
    return Source(splits, info.classes, (info.channels, info.height, info.width))


def read(path: Path, scratch: Path) -> Source:
    files = list_files(path, scratch)

    def named(stem: str, axes: int) -> File:
        return require(
            files, path, *(f"{stem}{mark}idx{axes}-ubyte{end}" for mark in "-." for end in ("", ".gz"))
        )

    splits = {}
    for split, prefix in (("train", "train"), ("test", "t10k")):
        image_file, label_file = named(f"{prefix}-images", 3), named(f"{prefix}-labels", 1)
        images, labels = _idx(image_file, 3), _idx(label_file, 1)
        if len(images) != len(labels):
            raise UserError(
                f"{label_file} has {len(labels):,} labels for the {len(images):,} images of {image_file}; "
                "download both again"
            )
        splits[split] = numbered(split, images[:, None], labels)
    classes = 1 + max(sample.label for samples in splits.values() for sample in samples)
    return Source(splits, list(map(str, range(classes))), (1, images.shape[1], images.shape[2]))


def _idx(file: File, axes: int) -> np.ndarray:
    data, header = file.read(), 4 + 4 * axes
    try:
        # By content: browsers unpack these downloads and keep the .gz.
        data = gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data
    except ARCHIVE_FAULTS as error:
        raise UserError(f"{file} is damaged ({error}); download it again") from None
    shape = [int.from_bytes(data[at : at + 4]) for at in range(4, header, 4)]
    if data[:4] != bytes([0, 0, 8, axes]) or not all(shape) or len(data) != header + math.prod(shape):
        raise UserError(f"{file} is cut short, or is not an idx{axes} file of bytes; download it again")
    return np.frombuffer(data, np.uint8, offset=header).reshape(shape)
