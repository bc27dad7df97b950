"""The loader beside the usual pipeline: webdataset, PIL, per-sample transforms, a worker process a core.

Both read the same shards from the page cache, and deliver cropped, flipped and normalised batches on the
device. Each timing is a whole pass, so that neither side reads ahead during the other's turn.
"""

import itertools
import os
import tempfile
import time
import tracemalloc
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
import webdataset
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks import photos as whole_photos
from benchmarks.photo_files import photos_in
from benchmarks.timing import Row, interleaved
from pmoe.data.augment import Augment
from pmoe.data.config import DataConfig
from pmoe.data.loading.dataset import open_dataset
from pmoe.data.shards.manifest import NAME, ImageFormat, Manifest
from pmoe.data.shards.prepare import write
from pmoe.data.sources.source import Source, numbered
from pmoe.noise import image_seeds

IMAGES = 8192
BATCH = 128
CORES = min(len(os.sched_getaffinity(0)), 16)


def synthetic(folder: Path, side: int, raw: bool) -> Path:
    """Smooth colours under a little noise, which JPEG compresses about as it does photographs."""
    generator = torch.Generator().manual_seed(0)
    coarse = torch.randint(240, (IMAGES, 3, 8, 8), generator=generator, dtype=torch.uint8)
    images = F.interpolate(coarse, side, mode="bilinear")
    images += torch.randint(16, images.shape, generator=generator, dtype=torch.uint8)
    samples = numbered("train", images.numpy(), np.arange(IMAGES) % 10)
    source = Source({"train": samples, "test": samples[:1]}, list("0123456789"), (3, side, side))
    folder.mkdir()
    write(
        source,
        ImageFormat(channels=3, height=side, width=side, raw=raw),
        folder,
        None,
        CORES,
        say=lambda _: None,
    )
    return folder


def throughput(case: str, folder: Path, device: torch.device) -> Row:
    config = DataConfig(shards=str(folder), crop=4, flip=True)
    data = open_dataset(config, 0)
    info, count = data.info, data.counts["train"]
    augment, rows = Augment(config, info), torch.arange(BATCH, device=device)

    def ours() -> None:
        stream = data.train_batches(BATCH, range(BATCH), 0)
        for step, batch in enumerate(itertools.islice(stream, count // BATCH)):
            augment(batch.images.to(device, non_blocking=True), batch.labels, image_seeds(0, step, rows))
        stream.close()

    each = transforms.Compose(
        [
            transforms.RandomCrop(info.height, 4),
            transforms.RandomHorizontalFlip(),
            transforms.ToTensor(),
            transforms.Normalize(info.mean, info.std),
        ]
    )
    shards = sorted(map(str, folder.glob("train-*.tar")))
    samples = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(1000).decode("pil")
    batches = samples.to_tuple("ppm;jpg", "cls").map_tuple(each, None).batched(BATCH)
    loader = DataLoader(
        batches,
        None,
        num_workers=CORES,
        multiprocessing_context="fork",
        persistent_workers=True,
        pin_memory=device.type == "cuda",
    )

    def peer() -> None:
        for images, _ in loader:
            images.to(device, non_blocking=True)

    times = interleaved({"ours": ours, "peer": peer}, device, rounds=3)
    rates = {f"{name}_images_per_s": round(1000 * count / times[f"{name}_ms"]) for name in ("ours", "peer")}
    return {"case": case, **times, **rates}


def resume(folder: Path, copies: int) -> Row:
    """The time to the first batch half-way through an epoch, with the shards listed `copies` times.

    webdataset can only get there by reading, which is timed once, and without decoding.
    """
    manifest = Manifest.parse((folder / NAME).read_bytes(), NAME)
    larger = folder.with_name(f"{folder.name}-{copies}")
    larger.mkdir()
    for file in folder.glob("*-*"):
        (larger / file.name).symlink_to(file)
    splits = {**manifest.splits, "train": manifest.splits["train"] * copies}
    (larger / NAME).write_text(manifest.model_copy(update={"splits": splits}).model_dump_json())
    half = copies * IMAGES // 2

    def ours(steps: int = 1) -> None:
        stream = open_dataset(DataConfig(shards=str(larger)), 0).train_batches(
            BATCH, range(BATCH), half // BATCH
        )
        deque(itertools.islice(stream, steps), maxlen=0)
        stream.close()

    times = interleaved({"ours": ours}, torch.device("cpu"), seconds=1)
    tracemalloc.start()
    ours(steps=1000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()

    start = time.perf_counter()
    shards = [str(folder / shard.tar.name) for shard in splits["train"]]
    next(itertools.islice(webdataset.WebDataset(shards, shardshuffle=False), half, None))
    peer_ms = 1000 * (time.perf_counter() - start)
    return {"case": f"resume in {2 * half:,} images", **times, "peer_ms": peer_ms, "ours_peak_mb": peak / 1e6}


def run(device: torch.device, photos: Path | None = None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        cases = {"32x32 raw": (32, True), "64x64 raw": (64, True), "64x64 JPEG": (64, False)}
        folders = {
            case: synthetic(Path(scratch, case.replace(" ", "-")), *form) for case, form in cases.items()
        }
        yield from (throughput(case, folder, device) for case, folder in folders.items())
        yield from (resume(folders["32x32 raw"], copies) for copies in (4, 40))
        yield from whole_photos.rows(Path(scratch), photos_in(photos, Path(scratch)), device)
