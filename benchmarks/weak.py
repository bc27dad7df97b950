"""Weak scaling of ViT-Ti MoE from 1 to 2 local ranks. `peer_ms` is the ideal: one rank's step.

Jobs of two sizes cannot take turns step by step, so whole jobs do, and the fastest of each size counts.
"""

import csv
import subprocess
import sys
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.timing import Row

TURNS = 3


def _measure(ranks: int, images: int) -> dict[str, float]:
    """Each series' median step, with this many images on each rank."""
    recipe = f"cifar10-vit-moe data.shards=digits data.pad_to=32 train.batch_size={images * ranks}"
    with tempfile.TemporaryDirectory() as out:
        command = f"-m pmoe scale {recipe} --ranks {ranks} --steps 5 --out".split()
        subprocess.run([sys.executable, *command, out], check=True, stdout=subprocess.DEVNULL)
        rows = csv.DictReader(Path(out, "scaling.csv").read_text().splitlines())
    return {row["series"]: float(row["step_ms"]) for row in rows}


def run(device: torch.device) -> Iterator[Row]:
    times: dict[str, dict[int, list[float]]] = defaultdict(lambda: {1: [], 2: []})
    for ranks in (1, 2) * TURNS:
        for series, step_ms in _measure(ranks, 32 if device.type == "cpu" else 512).items():
            times[series][ranks].append(step_ms)
    for series, taken in times.items():
        yield {
            "case": series,
            "ours_ms": min(taken[2]),
            "peer_ms": min(taken[1]),
            "ours_slowest_ms": max(taken[2]),
            "peer_slowest_ms": max(taken[1]),
        }
