"""Whole photos to batches of 224 x 224 bytes, by a random resized crop with antialiasing and a flip.

Every side has a worker a core, reads from the page cache, and leaves normalising to the device. Each timing
is a whole pass. Ours includes starting its workers, where the peers' stay from one pass to the next.
"""

import io
import itertools
import os
import statistics
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path
from threading import Event, Thread
from typing import Any

import timm.data
import torch
import webdataset
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms
from torchvision.transforms import v2

from benchmarks.photo_files import in_two_classes
from benchmarks.timing import Row, interleaved
from pmoe.data.augment import Augment
from pmoe.data.config import DataConfig
from pmoe.data.loading.dataset import open_dataset
from pmoe.data.shards.index import index
from pmoe.data.shards.prepare import prepare
from pmoe.noise import image_seeds

SIDE, BATCH = 224, 128
CPUS = sorted(os.sched_getaffinity(0))[:16]
IMAGES = 3072 * len(CPUS)
SHARDS = 8 * len(CPUS)
Pass = Callable[[], object]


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


def ours(folder: Path, device: torch.device, **keys: Any) -> Pass:
    data = open_dataset(_config(folder, **keys), 0)
    augment, rows = Augment(data.config, data.info, device), torch.arange(BATCH, device=device)
    # As the trainer does.
    pixels = torch.compile(augment.pixels) if device.type == "cuda" else augment.pixels

    def one_pass() -> None:
        with closing(data.train_batches(BATCH, range(BATCH), 0)) as batches:
            for step, batch in zip(range(IMAGES // BATCH), batches, strict=False):
                pixels(batch.images.to(device, non_blocking=True), image_seeds(0, step, rows))

    return one_pass


def _tars(folder: Path) -> list[str]:
    return sorted(map(str, folder.glob("train-*.tar")))


def usual(folder: Path, device: torch.device, transform: Callable[[Image.Image], Any]) -> Pass:
    def decoded(data: bytes) -> Any:
        image = Image.open(io.BytesIO(data))
        return transform(image if image.mode == "RGB" else image.convert("RGB"))

    samples = webdataset.WebDataset(_tars(folder), shardshuffle=SHARDS).shuffle(1000)
    loader = DataLoader(
        samples.to_tuple("jpg", "cls").map_tuple(decoded, int),
        BATCH,
        num_workers=len(CPUS),
        multiprocessing_context="fork",
        persistent_workers=True,
        pin_memory=device.type == "cuda",
    )
    return lambda: deque((images.to(device, non_blocking=True) for images, _ in loader), maxlen=0)


def dali(folder: Path, device: torch.device) -> Pass:
    """On the CPU. It decodes only the crop."""
    from nvidia.dali import fn, pipeline_def

    @pipeline_def(batch_size=BATCH, num_threads=len(CPUS), device_id=None)
    def cropped() -> Any:
        files, _ = fn.readers.webdataset(paths=_tars(folder), ext=["jpg", "cls"], random_shuffle=True)
        crops = fn.decoders.image_random_crop(files, device="cpu", random_area=[0.08, 1], num_attempts=10)
        return fn.flip(fn.resize(crops, size=[SIDE, SIDE], antialias=True), horizontal=fn.random.coin_flip())

    pipeline = cropped()
    return lambda: deque((pipeline.run() for _ in range(IMAGES // BATCH)), maxlen=0)


def _row(case: str, times: dict[str, float], **passes: str) -> Row:
    """`passes` gives the name in `times` of each side."""
    row: Row = {"case": case} | {f"{side}_ms": times[f"{name}_ms"] for side, name in passes.items()}
    return row | {f"{side}_images_per_s": round(1000 * IMAGES / row[f"{side}_ms"]) for side in passes}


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
    passes: dict[str, Pass] = {}
    for name, folder in shards.items():
        passes[f"ours {name}"], passes[f"pillow {name}"] = ours(folder, device), usual(folder, device, pillow)
        passes[f"tensors {name}"], passes[f"timm {name}"] = (
            usual(folder, device, tensors),
            usual(folder, device, timms),
        )
        passes[f"unskipped {name}"] = usual(folder, device, unskipped)
        passes[f"randaugment {name}"] = ours(folder, device, randaugment=2)
        if "dali" in others:
            passes[f"dali {name}"] = dali(folder, device)
    times = interleaved(passes, device, rounds=3)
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


@contextmanager
def _on(cpus: list[int]) -> Iterator[None]:
    """This thread, and the threads and processes that it starts."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def _tiny_ops_ms() -> float:
    """They hold the GIL as a thread that launches a GPU's kernels does."""
    x, start = torch.ones(8), time.perf_counter()
    for _ in range(200_000):
        x = x * 1
    return 1000 * (time.perf_counter() - start)


def interference(folder: Path) -> Row:
    """The tiny ops have one core, and the loader runs flat out on the others."""
    data = open_dataset(_config(folder, workers=len(CPUS) - 1), 0)
    alone, beside, rates = [], [], []
    for _ in range(5):
        with _on(CPUS[:1]):
            alone.append(_tiny_ops_ms())
        done, taken = Event(), [0]
        with closing(data.train_batches(BATCH, range(BATCH), 0)) as batches:

            def drain(
                batches: Iterator[object] = batches, done: Event = done, taken: list[int] = taken
            ) -> None:
                while not done.is_set():
                    next(batches)
                    taken[0] += BATCH

            with _on(CPUS[1:]):
                next(batches)
                (thread := Thread(target=drain)).start()
            with _on(CPUS[:1]):
                beside.append(_tiny_ops_ms())
            rates.append(1000 * taken[0] / beside[-1])
            done.set()
            thread.join()
    ours_ms, peer_ms = statistics.median(beside), statistics.median(alone)
    return {
        "case": "tiny ops beside the loader, against alone",
        "ours_ms": ours_ms,
        "peer_ms": peer_ms,
        "loader_images_per_s": round(statistics.median(rates)),
    }


def rows(scratch: Path, photos: list[Path], device: torch.device) -> Iterator[Row]:
    shards = {
        "originals": originals(scratch / "originals", photos),
        "prepared": prepared(scratch / "prepared", photos),
    }
    if len(CPUS) > 1:
        yield interference(shards["prepared"])
    yield from throughput(shards, device)
