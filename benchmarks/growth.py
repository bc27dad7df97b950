"""What ImageNet's number of images costs, beside a tenth of it, by whole commands on small images.

Here `ours` is the large set and `peer` the small one. Memory is the peak of a command's largest process,
without the libraries and files that it maps, which would hide any growth.
"""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import simplejpeg
import torch

from benchmarks.timing import Row, users_environment

COUNTS = {"ours": 1_300_000, "peer": 130_000}
CLASSES, SIDE, BATCH = 1000, 16, 1024
QUIET = "eval.every=0", "log.every=999"
TRAIN = "train", "tiny-vit", "data.pad_to=null", f"train.batch_size={BATCH}", "train.epochs=1", *QUIET
REPEATS, SAMPLING_S = 3, 0.02


def _write_images(folder: Path, count: int) -> None:
    generator = np.random.default_rng(0)
    for label in range(CLASSES):
        (own := folder / f"n{label:08d}").mkdir(parents=True)
        for number, pixels in enumerate(
            generator.integers(0, 256, (count // CLASSES, SIDE, SIDE, 3), np.uint8)
        ):
            (own / f"{own.name}_{number}.JPEG").write_bytes(simplejpeg.encode_jpeg(pixels))


def _measured(*words: object) -> tuple[float, float]:
    """A pmoe command's milliseconds and megabytes."""
    command, peak = [sys.executable, "-m", "pmoe", *map(str, words)], 0
    start = time.perf_counter()
    with psutil.Popen(command, env=users_environment(), stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                held = (each.memory_info() for each in (process, *process.children()))
                peak = max(peak, *(own.rss - own.shared for own in held))
            time.sleep(SAMPLING_S)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return 1000 * (time.perf_counter() - start), peak / 1e6


def run(device: torch.device) -> Iterator[Row]:
    taken: dict[str, dict[str, list[tuple[float, float]]]] = {}

    def measure(case: str, side: str, *words: object) -> None:
        taken.setdefault(case, {}).setdefault(side, []).append(_measured(*words))

    with tempfile.TemporaryDirectory() as scratch:
        for side, count in COUNTS.items():
            source, shards = Path(scratch, f"{side}-images"), Path(scratch, side)
            _write_images(source, count)
            options = "--source", source, "--out", shards, "--size", SIDE, "--test", CLASSES
            measure("prepare", side, "data", "prepare", "folder", *options)
            _measured(
                *TRAIN,
                f"data.shards={shards}",
                f"run.dir={shards}-half",
                f"train.stop_at={count // BATCH // 2}",
            )
        for repeat in range(1, REPEATS + 1):
            for side, count in COUNTS.items():
                train = *TRAIN, f"data.shards={scratch}/{side}"
                measure(
                    "start, and a step", side, *train, f"run.dir={scratch}/{side}-{repeat}", "train.stop_at=1"
                )
                stop = f"train.stop_at={count // BATCH // 2 + repeat}"
                measure("resume mid-epoch, and a step", side, *train, f"run.dir={scratch}/{side}-half", stop)
    for case, sides in taken.items():
        yield {"case": case} | {
            f"{side}_{unit}": statistics.median(values)
            for side, own in sides.items()
            for unit, values in zip(("ms", "mb"), zip(*own, strict=True), strict=True)
        }
