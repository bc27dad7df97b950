"""`pmoe predict` on a folder of photos, beside the script that one would write. Both are whole commands."""

import csv
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from benchmarks.photo_files import in_two_classes, photos_in
from benchmarks.timing import Row, interleaved, users_environment

COUNT = 3000
MODELS = {
    "decoding binds": (64, "tiny-vit data.pad_to=null model.patch=16"),
    "the model binds": (
        128,
        "tiny-vit data.pad_to=null model.kind=timm:vit_tiny_patch16_224 data.crop_pct=1",
    ),
}
"""The stored side, and a recipe."""
PEER = """
import csv, os, sys, torch, pmoe
from torchvision import datasets, transforms as T

model = pmoe.load(sys.argv[1]).to(device := "cuda" if torch.cuda.is_available() else "cpu")
info = model.data_info
steps = T.Resize(info.height, T.InterpolationMode.BICUBIC), T.CenterCrop(info.height), T.ToTensor()
photos = datasets.ImageFolder(sys.argv[2], T.Compose([*steps, T.Normalize(info.mean, info.std)]))
workers = len(os.sched_getaffinity(0))
loader = torch.utils.data.DataLoader(photos, 32, num_workers=workers, multiprocessing_context="fork")
with torch.inference_mode():
    shares, labels = torch.cat([model(x.to(device)).softmax(1) for x, _ in loader]).max(1)
with open(sys.argv[3], "w", newline="") as file:
    rows = zip(photos.samples, labels.tolist(), shares.tolist())
    csv.writer(file).writerows((path, info.classes[label], share) for (path, _), label, share in rows)
"""


def _python(*words: object) -> None:
    subprocess.run(
        [sys.executable, *map(str, words)], check=True, capture_output=True, env=users_environment()
    )


def _pmoe(*words: object) -> None:
    _python("-m", "pmoe", *words)


def run(device: torch.device, photos: Path | None = None) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        files = photos_in(photos, work)
        few = in_two_classes(work / "few", files, 100)
        for case, (side, recipe) in MODELS.items():
            own = work / str(side)
            folder, export = in_two_classes(own / "photos", files, COUNT), own / "export"
            _pmoe("data", "prepare", "folder", "--source", few, "--size", side, "--out", own / "shards")
            _pmoe(
                "train", *recipe.split(), f"data.shards={own}/shards", "train.steps=1", f"run.dir={own}/run"
            )
            _pmoe("export", own / "run", "--out", export)
            commands = {
                "ours": partial(_pmoe, "predict", export, folder, "--csv", own / "ours.csv"),
                "peer": partial(_python, "-c", PEER, export, folder, own / "peer.csv"),
            }
            times = interleaved(commands, torch.device("cpu"), rounds=3)
            ours, theirs = (
                {row[0]: row[1] for row in csv.reader((own / f"{name}.csv").read_text().splitlines())}
                for name in commands
            )
            agreeing = sum(ours[path] == name for path, name in theirs.items()) / COUNT
            yield {"case": case, **times, "same_class": agreeing}
