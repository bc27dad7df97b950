"""The manifest of a folder of shards, and the index that lies beside each shard."""

import hashlib
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, ValidationError

from pmoe.data.info import MAX_ATTRIBUTES
from pmoe.errors import UserError
from pmoe.section import Section, explain

NAME = "manifest.json"
MAX_SIDE = 2048
PHOTO_SIDE = 224
"""The usual size of a model's input, for whole photos."""


# One record a sample. Its tar members end at `end`, and `crc` is the CRC-32 of the shard up to there,
# so one call checks any run of samples. Bit i of `attributes` is the manifest's i-th attribute.
RECORD = np.dtype(
    [
        ("end", "<i8"),
        ("offset", "<i8"),
        ("size", "<i8"),
        ("attributes", "<i8"),
        ("label", "<i4"),
        ("crc", "<u4"),
    ]
)
INDEXED_ATTRIBUTES = 63
"""More than a record holds go in a table for each split."""
HASH = np.dtype("<u8")

# Cached files are named by their checksum, so it must not be able to spell a path.
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


def hashes_name(split: str) -> str:
    return f"{split}-hashes.index"


class StoredFile(Section):
    name: str
    bytes: int = Field(gt=0)
    sha256: Sha256


class Shard(Section):
    count: int = Field(gt=0)
    tar: StoredFile
    index: StoredFile


class ImageFormat(Section):
    """How images are stored. Raw ones are PPM or PGM files of exactly this size, and need no decoding."""

    channels: Literal[1, 3]
    height: int = Field(gt=0, le=MAX_SIDE)
    width: int = Field(gt=0, le=MAX_SIDE)
    raw: bool
    whole: bool = False
    """Each photo has its own shape, and is cropped as it is read. The size is then the model's default."""
    pixel_range: tuple[float, float] | None = None
    """The values of images deeper than 8 bits that become black and white, if not the usual ones."""

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width


class Manifest(Section):
    version: Literal[1, 2] = 2
    layout: ImageFormat
    classes: list[str]
    """None at all if the images have only attributes."""
    attributes: list[str] = Field(max_length=MAX_ATTRIBUTES)
    mean: list[float]
    std: list[Annotated[float, Field(gt=0)]]
    splits: dict[str, Annotated[list[Shard], Field(min_length=1)]]
    hashes: dict[str, StoredFile] = {}  # noqa: RUF012
    """For each split, a `HASH` of each image's content. Version 1 has none."""
    attribute_tables: dict[str, StoredFile] = {}  # noqa: RUF012
    """For each split, the bytes of each image's attributes, if the indexes cannot hold them."""

    @classmethod
    def parse(cls, text: bytes, where: str) -> "Manifest":
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            raise UserError(
                f"{where} is not a pmoe manifest of version 1 or 2 ({explain(error).splitlines()[0]}); "
                "upgrade pmoe, or write it again with `pmoe data prepare` or `pmoe data index`"
            ) from None

    def fingerprint(self) -> str:
        """Of the content alone, so that shards can move, and be written again in a later version."""
        sums = {
            split: [(s.tar.sha256, s.index.sha256) for s in shards] for split, shards in self.splits.items()
        }
        # The range shows in the mean and std, and the tables follow from the tars.
        unset = {"pixel_range"} if self.layout.whole else {"pixel_range", "whole"}
        later = {"splits": True, "hashes": True, "attribute_tables": True, "layout": unset}
        text = self.model_copy(update={"version": 1}).model_dump_json(exclude=later)  # type: ignore[arg-type]
        text += repr(sorted(sums.items()))
        return hashlib.sha256(text.encode()).hexdigest()
