"""A run's network on one device, beside the data that it was trained on. B images."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmoe.data.augment import normalise, to_model_size
from pmoe.engine.checkpoints.stored import StoredRun

BATCH = 50


class Subset(NamedTuple):
    """Unaugmented images at the model's size, on the CPU."""

    images: Tensor
    labels_B: Tensor
    key_B4: Tensor | None
    """Top, left, bottom and right of the cell that decides the label, where the data knows it."""


class Trained:
    def __init__(self, run: StoredRun, device: torch.device) -> None:
        self.path, self.device, self.config = run.path, device, run.config
        self.step, self.history = run.saved.manifest.step, run.saved.manifest
        self.dataset = run.dataset("--shards PATH")
        self.network = run.saved.network().to(device)

    def sample(self, split: str, count: int) -> Subset:
        """At most `count` images of a split: always the same ones, and from all over it."""
        source = self.dataset.splits[split]
        ids = np.random.default_rng(0).choice(len(source), min(count, len(source)), replace=False)
        rows = source.read(np.sort(ids))
        return Subset(
            to_model_size(torch.from_numpy(rows.images), self.dataset.info),
            torch.from_numpy(rows.labels).long(),
            None if rows.key_patch is None else torch.from_numpy(rows.key_patch),
        )

    def batches(self, sample: Subset, size: int = BATCH) -> list[tuple[Tensor, Tensor]]:
        """Normalised images and their labels, on the device."""
        images = normalise(sample.images.to(self.device), self.dataset.info)
        return list(zip(images.split(size), sample.labels_B.to(self.device).split(size), strict=True))
