"""Writes shards and their indexes, and puts a folder of them in place whole or not at all."""

import hashlib
import io
import json
import multiprocessing
import shutil
import signal
import tempfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
from PIL import Image
from tqdm import tqdm
from webdataset import TarWriter

from pmoe.data import images, manifest
from pmoe.data.manifest import RECORD, Layout, Manifest, Shard, StoredFile
from pmoe.data.reader import TAR_BLOCK
from pmoe.data.sources.files import File
from pmoe.data.sources.source import Sample
from pmoe.errors import UserError

STAGING = ".partial-"
JPEG_QUALITY = 95
Result = TypeVar("Result")


class Indexed(NamedTuple):
    shard: Shard
    histogram: np.ndarray
    """`[channels, 256]` counts of pixel values, from which the mean and std follow exactly."""


@contextmanager
def staging(out: Path, may_hold_files: bool = False) -> Iterator[Path]:
    """A hidden folder whose files move into `out` on success, the manifest last.

    It is inside `out`, which may be a mount point that nothing can be renamed to.
    """
    made = not out.exists()
    try:
        out.mkdir(parents=True, exist_ok=True)
        for killed in out.glob(f"{STAGING}*"):
            shutil.rmtree(killed)
        if (out / manifest.NAME).exists() or (not may_hold_files and any(out.glob("[!.]*"))):
            raise UserError(f"--out {out} already holds files; remove them, or choose another folder")
        with tempfile.TemporaryDirectory(prefix=STAGING, dir=out) as folder:
            yield Path(folder)
            for path in sorted(Path(folder).iterdir(), key=lambda path: path.name == manifest.NAME):
                if path.is_file():
                    path.replace(out / path.name)
    except OSError as error:
        raise UserError(
            f"cannot write to --out {out} ({error}); free some space, or choose another folder"
        ) from None
    finally:
        if made and out.is_dir() and not any(out.iterdir()):
            out.rmdir()


def in_parallel(jobs: Sequence[Callable[[], Result]], workers: int, verb: str) -> list[Result]:
    """One job a shard, in processes, because tar headers are Python's work and hold the GIL."""
    with tqdm(desc=verb, total=len(jobs), unit="shard", disable=None, leave=False) as bar:
        if workers == 1 or len(jobs) == 1:
            return [(job(), bar.update())[0] for job in jobs]
        # Forked, as a fresh interpreter takes longer to import torch than most data sets take to write.
        context = multiprocessing.get_context("fork")
        pool = ProcessPoolExecutor(
            min(workers, len(jobs)), context, signal.signal, (signal.SIGINT, signal.SIG_IGN)
        )
        try:
            return [(future.result(), bar.update())[0] for future in [pool.submit(job) for job in jobs]]
        finally:
            pool.shutdown(cancel_futures=True)


def count_values(pixels: np.ndarray) -> np.ndarray:
    return np.stack([np.bincount(plane.ravel(), minlength=256) for plane in pixels])


def write_shard(path: Path, samples: list[Sample], layout: Layout, attributes: Sequence[str]) -> Indexed:
    records, histogram = np.zeros(len(samples), RECORD), np.zeros((layout.channels, 256), np.int64)
    ending = "jpg" if not layout.raw else "pgm" if layout.channels == 1 else "ppm"
    end = 0
    # A fixed time makes the same source give the same bytes, and so the same fingerprint.
    with path.open("wb") as file, TarWriter(file, "pmoe", "pmoe", encoder=False, mtime=0) as tar:
        for number, sample in enumerate(samples):
            pixels = _pixels(sample.image, layout.shape)
            histogram += count_values(pixels)
            members = {"cls": b"%d" % sample.label, ending: _encode(pixels, layout.raw)}
            if isinstance(sample.image, File):
                marks = {name: sample.attributes >> bit & 1 for bit, name in enumerate(attributes)}
                members["json"] = json.dumps({"file": str(sample.image.name), **marks}).encode()
            tar.write({"__key__": sample.key, **members})
            for name, data in sorted(members.items()):
                if name == ending:
                    offset = end + TAR_BLOCK
                end += TAR_BLOCK + len(data) + -len(data) % TAR_BLOCK
            records[number] = (end, offset, len(members[ending]), sample.attributes, sample.label, 0)
    return Indexed(seal(path, path.name, records, path.with_suffix(".index")), histogram)


def seal(tar: Path, name: str, records: np.ndarray, index: Path) -> Shard:
    """Adds the checksums to a shard's records, and writes them as its index."""
    digest, crc = hashlib.sha256(), 0
    with tar.open("rb") as file:
        for number, end in enumerate(records["end"].tolist()):
            digest.update(data := file.read(end - file.tell()))
            records["crc"][number] = crc = zlib.crc32(data, crc)
        digest.update(file.read())
    index.write_bytes(table := records.tobytes())
    return Shard(
        count=len(records),
        tar=StoredFile(name=name, bytes=tar.stat().st_size, sha256=digest.hexdigest()),
        index=StoredFile(name=index.name, bytes=len(table), sha256=hashlib.sha256(table).hexdigest()),
    )


def write_manifest(
    folder: Path,
    splits: dict[str, list[Indexed]],
    layout: Layout,
    classes: list[str],
    attributes: Sequence[str],
) -> Manifest:
    counts = np.sum([done.histogram for done in splits["train"]], axis=0)
    shares, values = counts / counts.sum(1, keepdims=True), np.arange(256) / 255
    mean = shares @ values
    std = np.sqrt((shares * (values - mean[:, None]) ** 2).sum(1)).round(6)
    written = Manifest(
        layout=layout,
        classes=classes,
        attributes=list(attributes),
        mean=mean.round(6).tolist(),
        # A constant channel has nothing to scale.
        std=np.where(std > 0, std, 1).tolist(),
        splits={split: [done.shard for done in shards] for split, shards in splits.items()},
    )
    (folder / manifest.NAME).write_text(written.model_dump_json(indent=1), encoding="utf-8")
    return written


def _pixels(image: File | np.ndarray, shape: tuple[int, int, int]) -> np.ndarray:
    if isinstance(image, File):
        return images.pixels(image.read(), str(image), shape)
    return image if image.shape == shape else images.fit(_picture(image), shape)


def _picture(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))


def _encode(pixels: np.ndarray, raw: bool) -> bytes:
    channels, height, width = pixels.shape
    if raw:
        return (
            b"P%d\n%d %d\n255\n" % (5 if channels == 1 else 6, width, height)
            + pixels.transpose(1, 2, 0).tobytes()
        )
    _picture(pixels).save(encoded := io.BytesIO(), "JPEG", quality=JPEG_QUALITY)
    return encoded.getvalue()
