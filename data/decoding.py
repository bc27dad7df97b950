"""Image files as evaluation reads them, decoded ahead by other processes. Imports no torch."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, Future
from pathlib import Path
from typing import NamedTuple

import numpy as np

from pmoe.data import images
from pmoe.data.crops import centre_crop
from pmoe.data.info import DataInfo
from pmoe.errors import UserError

AHEAD_BYTES = 256 * 2**20


def unaugmented(data: bytes, name: str, info: DataInfo) -> np.ndarray:
    """uint8 `[C, H, W]` in the `decoded_shape`."""
    if not info.whole:
        return images.pixels(data, name, info.decoded_shape, info.pixel_range)
    return centre_crop(images.eight_bits(images.decode(data, name, info.scaled_size), info.pixel_range), info)


def stored_pixels(path: str | Path, info: DataInfo) -> np.ndarray:
    """uint8 `[C, H, W]`."""
    try:
        images.refuse_large(Path(path).stat().st_size, str(path))
        data = Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}); give the path of an image file") from None
    return unaugmented(data, str(path), info)


class DecodedFiles(NamedTuple):
    paths: list[str]
    """Those that could be read."""
    images: np.ndarray
    faults: list[str]


def _decode(paths: Sequence[str], info: DataInfo) -> DecodedFiles:
    done = DecodedFiles([], np.empty((len(paths), *info.decoded_shape), np.uint8), [])
    for path in paths:
        try:
            done.images[len(done.paths)] = stored_pixels(path, info)
            done.paths.append(path)
        except UserError as error:
            done.faults.append(str(error))
    return done._replace(images=done.images[: len(done.paths)])


class Decoder(Iterator[DecodedFiles]):
    """Batches in the order of the paths. The work starts at once."""

    def __init__(self, pool: Executor, paths: Sequence[str], info: DataInfo, batch_size: int) -> None:
        self.pool, self.info = pool, info
        self.waiting = deque(paths[start : start + batch_size] for start in range(0, len(paths), batch_size))
        self.started: deque[Future[DecodedFiles]] = deque()
        for _ in range(2 + AHEAD_BYTES // (batch_size * int(np.prod(info.decoded_shape)))):
            self._start_one()

    def _start_one(self) -> None:
        if self.waiting:
            self.started.append(self.pool.submit(_decode, self.waiting.popleft(), self.info))

    def __next__(self) -> DecodedFiles:
        if not self.started:
            raise StopIteration
        self._start_one()
        return self.started.popleft().result()
