"""`pmoe data prepare`: a data set as it is released, to shuffled shards and their manifest."""

import math
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from tqdm import tqdm

from pmoe.data.manifest import MAX_SIDE, Layout, Manifest
from pmoe.data.order import shuffled
from pmoe.data.sources import celeba, cifar, folder, mnist
from pmoe.data.sources.source import Sample, Source
from pmoe.data.splits import TEST_SHARE, held_out
from pmoe.data.storage import download
from pmoe.data.writer import in_parallel, staging, write_manifest, write_shard
from pmoe.errors import UserError

READERS: dict[str, Callable[[Path, Path], Source]] = {
    "mnist": mnist.read,
    "cifar10": partial(cifar.read, 10),
    "cifar100": partial(cifar.read, 100),
    "celeba": celeba.read,
    "folder": folder.read,
}
DOWNLOADS = {"mnist": mnist.downloads(), "cifar10": cifar.downloads(10), "cifar100": cifar.downloads(100)}
DOWNLOAD_RETRIES = 5
LARGEST_RAW_SIDE = 128
SHARD_BYTES = 64 * 2**20


def prepare(
    kind: str,
    out: Path,
    source: Path | None = None,
    *,
    size: int | None = None,
    grey: bool = False,
    encoding: str | None = None,
    validation: float = 0,
    test: float | None = None,
    shard_samples: int | None = None,
    workers: int = 1,
    say: Callable[[str], object] = print,
) -> Manifest:
    """`validation` and `test` are counts or, below 1, shares of the training images."""
    if size and size > MAX_SIDE:
        raise UserError(f"--size {size} is past the limit of {MAX_SIDE}; lower it")
    with staging(out) as stage:
        found = _read(kind, source, Path(tempfile.mkdtemp(dir=stage)))
        for note in found.notes:
            say(f"Note: {note}.")
        splits = dict(found.splits)
        if test is None and "test" not in splits:
            say(f"Note: there is no test split, so {TEST_SHARE:.0%} of the images become one (--test).")
            test = TEST_SHARE
        for split, amount in (("test", test), ("validation", validation)):
            if amount:
                _set_aside(splits, split, amount)
        height, width = (size, size) if size else found.shape[1:]
        raw = encoding == "raw" if encoding else max(height, width) <= LARGEST_RAW_SIDE
        layout = Layout(channels=1 if grey or found.shape[0] == 1 else 3, height=height, width=width, raw=raw)
        return write(found._replace(splits=splits), layout, stage, shard_samples, workers)


def write(source: Source, layout: Layout, out: Path, shard_samples: int | None, workers: int) -> Manifest:
    jobs = []
    for split, samples in source.splits.items():
        mixed = [samples[number] for number in shuffled(len(samples), 0)]
        step = shard_samples or _shard_samples(len(samples), layout)
        for number, first in enumerate(range(0, len(mixed), step)):
            path = out / f"{split}-{number:06d}.tar"
            jobs.append(
                (split, partial(write_shard, path, mixed[first : first + step], layout, source.attributes))
            )
    done = list(zip(jobs, in_parallel([job for _, job in jobs], workers, "Writing"), strict=True))
    shards = {split: [shard for (its, _), shard in done if its == split] for split in source.splits}
    return write_manifest(out, shards, layout, source.classes, source.attributes)


def _shard_samples(count: int, layout: Layout) -> int:
    """Enough shards to share out over cores and ranks, and none so large that its download stalls a run."""
    sample_bytes = 2048 + math.prod(layout.shape) // (1 if layout.raw else 5)
    return min(max(count // 16 + 1, 128), max(1, SHARD_BYTES // sample_bytes))


def _set_aside(splits: dict[str, list[Sample]], split: str, amount: float) -> None:
    train = splits["train"]
    count = int(amount) if amount >= 1 else max(1, round(amount * len(train)))
    if split in splits:
        raise UserError(f"the source has a {split} split of its own; drop --{split}")
    if count >= len(train):
        raise UserError(f"--{split} {amount:g} leaves none of the {len(train):,} training images; lower it")
    kept, taken = held_out(np.array([sample.label for sample in train]), count)
    splits["train"], splits[split] = [train[i] for i in kept], [train[i] for i in taken]


def _read(kind: str, source: Path | None, scratch: Path) -> Source:
    if kind == "digits":
        if source:
            raise UserError("the digits are embedded; drop --source, or prepare mnist")
        return mnist.embedded()
    if source:
        return READERS[kind](source, scratch)
    if kind not in DOWNLOADS:
        raise UserError(f"{kind} cannot be downloaded; give its folder or archive as --source")
    for url, md5 in DOWNLOADS[kind]:
        name = url.rpartition("/")[2]
        with (
            (scratch / name).open("wb") as sink,
            tqdm(desc=name, unit="B", unit_scale=True, disable=None) as bar,
        ):
            remedy = "download it by other means, and give it as --source"
            download(url, sink, DOWNLOAD_RETRIES, ("md5", md5), progress=bar.update, remedy=remedy)
    return READERS[kind](scratch, scratch)
