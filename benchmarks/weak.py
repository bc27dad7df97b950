"""Weak scaling of ViT-Ti MoE from 1 to 2 local ranks. `peer_ms` is the ideal: one rank's step."""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.timing import Row


def run(device: torch.device) -> Iterator[Row]:
    images = 32 if device.type == "cpu" else 512
    recipe = ["cifar10-vit-moe", "data.shards=digits", "data.pad_to=32", f"train.batch_size={images}"]
    with tempfile.TemporaryDirectory() as out:
        command = [
            sys.executable,
            "-m",
            "pmoe",
            "scale",
            *recipe,
            "--ranks",
            "1,2",
            "--steps",
            "7",
            "--out",
            out,
        ]
        subprocess.run(command, check=True, stdout=sys.stderr)
        rows = [
            row
            for row in csv.DictReader(Path(out, "scaling.csv").read_text().splitlines())
            if row["mode"] == "weak"
        ]
    for one, two in zip(rows[::2], rows[1::2], strict=True):
        yield {"case": one["series"], "ours_ms": float(two["step_ms"]), "peer_ms": float(one["step_ms"])}
