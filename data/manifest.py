"""The manifest of a folder of shards, and the index that lies beside each shard."""

import hashlib
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, ValidationError

from pmoe.errors import UserError
from pmoe.section import Section

NAME = "manifest.json"
MAX_SIDE = 2048
MAX_ATTRIBUTES = 63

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

# Cached files are named by their checksum, so it must not be able to spell a path.
Sha256 = Annotated[str, Field(pattern="^[0-9a-f]{64}$")]


class StoredFile(Section):
    name: str
    bytes: int = Field(gt=0)
    sha256: Sha256


class Shard(Section):
    count: int = Field(gt=0)
    tar: StoredFile
    index: StoredFile


class Layout(Section):
    """How images are stored. Raw ones are PPM or PGM files of exactly this size, and need no decoding."""

    channels: Literal[1, 3]
    height: int = Field(gt=0, le=MAX_SIDE)
    width: int = Field(gt=0, le=MAX_SIDE)
    raw: bool

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.channels, self.height, self.width


class Manifest(Section):
    version: Literal[1] = 1
    layout: Layout
    classes: list[str]
    attributes: list[str] = Field(max_length=MAX_ATTRIBUTES)
    mean: list[float]
    std: list[Annotated[float, Field(gt=0)]]
    splits: dict[str, Annotated[list[Shard], Field(min_length=1)]]

    @classmethod
    def parse(cls, text: bytes, where: str) -> "Manifest":
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            fault = error.errors()[0]
            key = ".".join(map(str, fault["loc"]))
            raise UserError(
                f"{where} is not a version 1 pmoe manifest ({key or 'its text'}: {fault['msg']}); "
                "write it again with `pmoe data prepare` or `pmoe data index`"
            ) from None

    def fingerprint(self) -> str:
        """Of the content alone, so that shards can move."""
        sums = {
            split: [(s.tar.sha256, s.index.sha256) for s in shards] for split, shards in self.splits.items()
        }
        text = self.model_dump_json(exclude={"splits"}) + repr(sorted(sums.items()))
        return hashlib.sha256(text.encode()).hexdigest()
