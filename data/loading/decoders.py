"""Image files to batches, in processes that leave the GIL to the training thread. N images."""

import mmap
import os
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import repeat
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F

from pmoe.data import images, jpeg
from pmoe.data.crops import CropDraw
from pmoe.data.decoding import unaugmented
from pmoe.data.info import DataInfo
from pmoe.data.shards.reader import Extent
from pmoe.errors import UserError
from pmoe.processes import process_pool

JOB_BYTES = 5 * 2**20
LARGEST_JOB = 128
NICENESS = 5
"""Where the workers have a core each, the training thread still gets one at once."""

Draws = Sequence[CropDraw | None]
Decode = Callable[[np.ndarray, Draws], np.ndarray]
"""From N places, and each one's random crop if it has one, to uint8 `[N, C, H, W]`, channels last."""

_worker_slots: list[np.ndarray] = []


def _cut_out(info: DataInfo, draw: CropDraw, data: bytes, name: str) -> np.ndarray:
    photo = None
    if size := jpeg.plain_size(data):
        box = draw.box(*size)
        photo = jpeg.decode_top(data, info.channels, box.top + box.height)
    if photo is None:
        image = images.eight_bits(images.decode(data, name), info.pixel_range)
        box, photo = draw.box(image.height, image.width), np.array(images.with_channels(image, info.channels))
    return np.atleast_3d(photo)[box.top : box.top + box.height, box.left : box.left + box.width]


def _pixels(info: DataInfo, draw: CropDraw | None, data: bytes, name: str) -> np.ndarray:
    """uint8 `[H, W, C]`."""
    if draw is None:
        return unaugmented(data, name, info).transpose(1, 2, 0)
    # In this layout torch scales bytes several times as fast as Pillow does.
    crop = torch.from_numpy(_cut_out(info, draw, data, name)[None]).permute(0, 3, 1, 2)
    crop = F.interpolate(crop, (info.height, info.width), mode=info.interpolation, antialias=True)
    return (crop.flip(3) if draw.flip else crop).numpy()[0].transpose(1, 2, 0)


def _empty(info: DataInfo, count: int) -> np.ndarray:
    channels, height, width = info.decoded_shape
    return np.empty((count, height, width, channels), np.uint8)


def decode_here(info: DataInfo, places: np.ndarray, draws: Draws) -> np.ndarray:
    """A `Decode` in the calling thread."""
    pixels_NHWC = _empty(info, len(places))
    for row, (place, draw) in enumerate(zip(places, draws, strict=True)):
        pixels_NHWC[row] = place["shard"].decoded(place["sample"], partial(_pixels, info, draw))
    return pixels_NHWC.transpose(0, 3, 1, 2)


def _start_worker(slots: list[np.ndarray]) -> None:
    _worker_slots[:] = slots
    torch.set_num_threads(1)
    os.nice(NICENESS)


def _decode_into_slot(
    slot: int, info: DataInfo, paths: list[str], extents: np.ndarray, draws: Draws
) -> list[int]:
    """Gives the rows that it could not read: damaged ones, or those of a shard that has left the cache."""
    files, failed = {}, set(range(len(paths)))
    with ExitStack() as stack:
        for row, (path, extent, draw) in enumerate(zip(paths, extents.tolist(), draws, strict=True)):
            with suppress(OSError, UserError):
                if path not in files:
                    files[path] = stack.enter_context(Path(path).open("rb", buffering=0))
                if data := Extent(*extent).image_file(files[path].fileno()):
                    _worker_slots[slot][row] = _pixels(info, draw, data, path)
                    failed.remove(row)
    return sorted(failed)


def job_rows(info: DataInfo) -> int:
    """The images that a worker is given at once."""
    return max(1, min(LARGEST_JOB, JOB_BYTES // int(np.prod(info.decoded_shape))))


class _Workers:
    """Each job borrows a slot of shared memory, from which its pixels are copied once it is done."""

    def __init__(self, info: DataInfo, slots: list[np.ndarray], pool: Executor, waiters: Executor) -> None:
        self.info, self.slots, self.pool, self.waiters = info, slots, pool, waiters
        self.free: queue.SimpleQueue[int] = queue.SimpleQueue()
        for slot in range(len(slots)):
            self.free.put(slot)

    def __call__(self, places: np.ndarray, draws: Draws) -> np.ndarray:
        pixels_NHWC, size = _empty(self.info, len(places)), job_rows(self.info)
        jobs = [slice(first, first + size) for first in range(0, len(places), size)]
        list(self.waiters.map(self._job, jobs, repeat(places), repeat(draws), repeat(pixels_NHWC)))
        return pixels_NHWC.transpose(0, 3, 1, 2)

    def _job(self, rows: slice, places: np.ndarray, draws: Draws, pixels_NHWC: np.ndarray) -> None:
        places, draws, pixels_NHWC, slot = places[rows], draws[rows], pixels_NHWC[rows], self.free.get()
        try:
            paths = [shard.path for shard in places["shard"]]
            failed = self.pool.submit(
                _decode_into_slot, slot, self.info, paths, places["extent"], draws
            ).result()
            pixels_NHWC[:] = self.slots[slot][: len(places)]
        finally:
            self.free.put(slot)
        if failed:
            # This process has their shards open, and can say what is wrong.
            again = decode_here(self.info, places[failed], [draws[row] for row in failed])
            pixels_NHWC[failed] = again.transpose(0, 2, 3, 1)


@contextmanager
def decoding(info: DataInfo, workers: int) -> Iterator[Decode]:
    """Any number of threads may call what it gives."""
    if not workers:
        yield partial(decode_here, info)
        return
    # Two slots a worker, so that its next job is waiting. Anonymous memory needs no room in /dev/shm.
    like = _empty(info, job_rows(info))
    slots = [np.ndarray(like.shape, np.uint8, mmap.mmap(-1, like.nbytes)) for _ in range(2 * workers)]
    with (
        ThreadPoolExecutor(len(slots), "pmoe-decode") as waiters,
        process_pool(workers, partial(_start_worker, slots), "data.workers") as pool,
    ):
        yield _Workers(info, slots, pool, waiters)
