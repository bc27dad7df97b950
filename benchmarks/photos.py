"""Whole photos to batches of 224 x 224 bytes, by a random resized crop with antialiasing and a flip.

Every side has a worker a core, reads from the page cache, and leaves normalising to the device. In each turn
a side starts afresh, and is timed after `WARM_UP` batches, as an epoch is too long for its start to count.
"""

import io
import itertools
import os
import statistics
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import timm.data
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

from benchmarks.interference import interference
from benchmarks.photo_files import in_two_classes
from benchmarks.timing import Row
from pmoe.data.augment import Augment
from pmoe.data.config import DataConfig
from pmoe.data.loading.dataset import open_dataset
from pmoe.data.shards.index import index
from pmoe.data.shards.prepare import prepare
from pmoe.noise import image_seeds

SIDE, BATCH = 224, 128
CPUS = sorted(os.sched_getaffinity(0))[:16]
IMAGES = 2048 * len(CPUS)
SHARDS = 8 * len(CPUS)
WARM_UP, TIMED, ROUNDS = 2 * len(CPUS), 12 * len(CPUS), 5
Loader = Callable[[], Generator[object, None, None]]
"""Starts a stream of batches."""


def _config(folder: Path, **keys: Any) -> DataConfig:
    return DataConfig(shards=str(folder), resize=SIDE, resized_crop=0.08, flip=True, **keys)


def originals(folder: Path, photos: list[Path]) -> Path:
    """As another tool writes them, and then indexed."""
    folder.mkdir()
    per_shard = IMAGES // SHARDS
    with webdataset.ShardWriter(str(folder / "train-%06d.tar"), per_shard, verbose=0) as shards:
        for number, photo in zip(range(IMAGES), itertools.cycle(photos)):
            shards.write({"__key__": str(number), "jpg": photo.read_bytes(), "cls": number % 2})
    with webdataset.TarWriter(str(folder / "test.tar")) as shard:
        shard.write({"__key__": "0", "jpg": photos[0].read_bytes(), "cls": 0})
    urls = {split: [str(folder / f"{split}*.tar")] for split in ("train", "test")}
    index(urls, folder, workers=len(CPUS), say=lambda _: None)
    return folder


def prepared(folder: Path, photos: list[Path]) -> Path:
    source = folder.with_name("source")
    in_two_classes(source / "train", photos, IMAGES)
    in_two_classes(source / "test", photos, 2)
    options: dict[str, Any] = {"short_side": 256, "shard_samples": IMAGES // SHARDS, "workers": len(CPUS)}
    prepare("folder", folder, source, **options, say=lambda _: None)
    return folder


def ours(folder: Path, device: torch.device, **keys: Any) -> Loader:
    data = open_dataset(_config(folder, **keys), 0)
    augment, rows = Augment(data.config, data.info, device), torch.arange(BATCH, device=device)
    # As the trainer does.
    pixels = torch.compile(augment.pixels) if device.type == "cuda" else augment.pixels

    def stream() -> Generator[object, None, None]:
        with closing(data.train_batches(BATCH, range(BATCH), 0)) as batches:
            for step, batch in enumerate(batches):
                yield pixels(batch.images.to(device, non_blocking=True), image_seeds(0, step, rows))

    return stream


def _tars(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("train-*.tar")))


def usual(folder: Path, device: torch.device, transform: Callable[[Image.Image], Any]) -> Loader:
    def decoded(data: bytes) -> Any:
        image = Image.open(io.BytesIO(data))
        return transform(image if image.mode == "RGB" else image.convert("RGB"))

    samples = webdataset.WebDataset(_tars(folder), shardshuffle=SHARDS).shuffle(1000)
    loader = DataLoader(
        samples.to_tuple("jpg", "cls").map_tuple(decoded, int),
        BATCH,
        num_workers=len(CPUS),
        multiprocessing_context="fork",
        pin_memory=device.type == "cuda",
    )
    return lambda: (images.to(device, non_blocking=True) for images, _ in loader)


def dali(folder: Path, device: torch.device) -> Loader:
    """On the CPU. It decodes only the crop."""
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=len(CPUS), device_id=None)
    def cropped() -> Any:
        files, _ = fn.readers.webdataset(paths=_tars(folder), ext=["jpg", "cls"], random_shuffle=True)
        crops = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1], num_attempts=10)
        return fn.flip(fn.resize(crops, size=[SIDE, SIDE], antialias=True), horizontal=fn.random.coin_flip())

    return lambda: (pipeline.run() for pipeline in itertools.repeat(cropped()))


def _batch_ms(loader: Loader) -> float:
    with closing(loader()) as batches:
        arrivals = [time.perf_counter() for _ in itertools.islice(batches, WARM_UP + TIMED)]
    return 1000 * (arrivals[-1] - arrivals[WARM_UP - 1]) / TIMED


def _row(case: str, times: dict[str, float], **loaders: str) -> Row:
    """`loaders` gives the name in `times` of each side."""
    row: Row = {"case": case} | {f"{side}_ms": times[name] for side, name in loaders.items()}
    return row | {f"{side}_images_per_s": round(1000 * BATCH / row[f"{side}_ms"]) for side in loaders}


def throughput(shards: dict[str, Path], device: torch.device) -> Iterator[Row]:
    crop, flip = transforms.RandomResizedCrop(SIDE), transforms.RandomHorizontalFlip()
    pillow = transforms.Compose([crop, flip, transforms.PILToTensor()])
    # Few scripts do so, but torchvision is faster if it scales tensors of bytes.
    tensors = v2.Compose([v2.PILToTensor(), v2.RandomResizedCrop(SIDE), v2.RandomHorizontalFlip()])
    # By default timm skips each operation half of the time. Ours, like torchvision's, never does.
    timms, unskipped = (
        timm.data.create_transform(
            SIDE, True, auto_augment=policy, interpolation="bilinear", use_prefetcher=True
        )
        for policy in ("rand-m9-n2", "rand-m9-n2-p1.0")
    )
    others = ["tensors", "dali"] if find_spec("nvidia") and find_spec("nvidia.dali") else ["tensors"]
    loaders: dict[str, Loader] = {}
    for name, folder in shards.items():
        loaders[f"ours {name}"], loaders[f"pillow {name}"] = (
            ours(folder, device),
            usual(folder, device, pillow),
        )
        loaders[f"tensors {name}"], loaders[f"timm {name}"] = (
            usual(folder, device, tensors),
            usual(folder, device, timms),
        )
        loaders[f"unskipped {name}"] = usual(folder, device, unskipped)
        loaders[f"randaugment {name}"] = ours(folder, device, randaugment=2)
        if "dali" in others:
            loaders[f"dali {name}"] = dali(folder, device)
    turns = [{name: _batch_ms(loader) for name, loader in loaders.items()} for _ in range(ROUNDS)]
    times = {name: statistics.median(turn[name] for turn in turns) for name in loaders}
    for own, theirs in (("prepared", "originals"), ("prepared", "prepared"), ("originals", "originals")):
        case, beside = f"{own} against {theirs}", {name: f"{name} {theirs}" for name in others}
        yield _row(f"photos, {case}", times, ours=f"ours {own}", peer=f"pillow {theirs}", **beside)
        yield _row(
            f"RandAugment, {case}",
            times,
            ours=f"randaugment {own}",
            peer=f"timm {theirs}",
            unskipped=f"unskipped {theirs}",
        )


def rows(scratch: Path, photos: list[Path], device: torch.device) -> Iterator[Row]:
    shards = {
        "originals": originals(scratch / "originals", photos),
        "prepared": prepared(scratch / "prepared", photos),
    }
    if len(CPUS) > 1:
        yield interference(_config(shards["prepared"]), BATCH, CPUS)
    yield from throughput(shards, device)
