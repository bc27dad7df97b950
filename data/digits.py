"""5,000 MNIST digits that ship with the package: the first 400 training and 100 test images of each.

MNIST is by Yann LeCun, Corinna Cortes and Christopher Burges, under CC BY-SA 3.0, as is digits.npz.
"""

import hashlib
from functools import cache
from pathlib import Path

import numpy as np

from pmoe.data.info import DataInfo
from pmoe.data.splits import InMemory, Samples

FILE = Path(__file__).with_name("digits.npz")
CLASSES = list("0123456789")


@cache
def embedded_digits() -> tuple[DataInfo, dict[str, InMemory], str]:
    """Their description, splits and fingerprint."""
    with np.load(FILE) as file:
        rows = {
            split: Samples(file[f"{split}_images"][:, None], file[f"{split}_labels"].astype(np.int64))
            for split in ("train", "test")
        }
    pixels = rows["train"].images
    mean, std = (round(float(value) / 255, 4) for value in (pixels.mean(), pixels.std()))
    info = DataInfo(channels=1, height=28, width=28, classes=CLASSES, mean=[mean], std=[std])
    splits = {split: InMemory(rows[split]) for split in rows}
    return info, splits, hashlib.sha256(FILE.read_bytes()).hexdigest()
