"""CIFAR-10 and CIFAR-100 (Krizhevsky 2009), in the binary or the Python release."""

import hashlib
import pickle
from pathlib import Path
from typing import Any

import numpy as np
from torchvision.datasets import CIFAR10, CIFAR100

from pmoe.data.sources.files import ARCHIVE_ENDINGS, File, find, list_files, nested_files, require
from pmoe.data.sources.source import Source, numbered
from pmoe.errors import UserError
from pmoe.text import decode

SHAPE = (3, 32, 32)
PIXELS = 3 * 32 * 32
RELEASES = {10: CIFAR10, 100: CIFAR100}


def downloads(classes: int) -> list[tuple[str, str]]:
    """The official URL, with its MD5."""
    return [(RELEASES[classes].url, RELEASES[classes].tgz_md5)]


def read(classes: int, path: Path, scratch: Path) -> Source:
    release = RELEASES[classes]
    batches = {"train": release.train_list, "test": release.test_list}
    files, first = list_files(path, scratch), release.train_list[0][0]
    stems = [f"cifar-{classes}-{kind}" for kind in ("binary", "python")]
    archive = find(files, *(stem + ending for stem in stems for ending in ARCHIVE_ENDINGS))
    if archive and not find(files, f"{first}.bin", first):
        files = nested_files(archive, scratch)

    if require(files, path, f"{first}.bin", first).name.suffix:
        listing = require(files, path, "batches.meta.txt" if classes == 10 else "fine_label_names.txt")
        names = decode(listing.read(), listing).split()
        if len(names) != classes:
            raise UserError(f"{listing} names {len(names)} classes, not {classes}; download it again")

        def batch(name: str, md5: str) -> tuple[np.ndarray, np.ndarray]:
            return _binary(require(files, path, f"{name}.bin"), classes)
    else:
        meta = release.meta
        names = _unpickle(require(files, path, meta["filename"]), meta["md5"])[meta["key"]]

        def batch(name: str, md5: str) -> tuple[np.ndarray, np.ndarray]:
            entry = _unpickle(require(files, path, name), md5)
            return entry["data"], np.array(entry["labels" if classes == 10 else "fine_labels"])

    splits, notes = {}, []
    for split, expected in (("train", 50_000), ("test", 10_000)):
        images, labels = map(np.concatenate, zip(*(batch(*entry) for entry in batches[split]), strict=True))
        splits[split] = numbered(split, images.reshape(-1, *SHAPE), labels)
        if len(labels) != expected:
            notes.append(f"{path} has {len(labels):,} {split} images, where the release has {expected:,}")
    return Source(splits, names, SHAPE, notes=notes)


def _binary(file: File, classes: int) -> tuple[np.ndarray, np.ndarray]:
    # CIFAR-100 puts a coarse label before the fine one.
    data, record = file.read(), PIXELS + (1 if classes == 10 else 2)
    if not data or len(data) % record:
        raise UserError(
            f"{file} has {len(data):,} bytes, which is not whole records of {record:,}; download it again"
        )
    records = np.frombuffer(data, np.uint8).reshape(-1, record)
    if (labels := records[:, -PIXELS - 1]).max() >= classes:
        raise UserError(
            f"{file} has the label {labels.max()}, past CIFAR-{classes}'s last; download it again"
        )
    return records[:, -PIXELS:], labels


def _unpickle(file: File, md5: str) -> Any:
    data = file.read()
    if hashlib.md5(data, usedforsecurity=False).hexdigest() != md5:
        raise UserError(
            f"{file} does not have the official checksum, and unpickling it could run code; "
            "download it again, or use the binary release"
        )
    return pickle.loads(data, encoding="latin1")
