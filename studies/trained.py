"""A run's network on one device, beside the data that it was trained on. B images."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from pmoe.data.augment import normalise
from pmoe.engine.checkpoints.stored import StoredRun
from pmoe.engine.training.task import evaluation_seeds, make_task

BATCH = 50


class Subset(NamedTuple):
    """Unaugmented images at the model's size, on the CPU."""

    images: Tensor
    labels_B: Tensor
    """With a second dimension where images have attributes."""
    key_B4: Tensor | None
    """Top, left, bottom and right of the cell that decides the label, where the data knows it."""
    ids_B: Tensor


class Inputs(NamedTuple):
    """What a task takes beside the model, on the device."""

    images: Tensor
    targets: Tensor
    seeds_B: Tensor


class Trained:
    def __init__(self, run: StoredRun, device: torch.device) -> None:
        self.path, self.device, self.config = run.path, device, run.config
        self.step, self.history = run.saved.metadata.step, run.saved.metadata
        self.dataset = run.dataset("--shards PATH")
        self.network = run.saved.network(run.config).to(device)
        self.task = make_task(run.config, run.saved.metadata.data)

    def sample(self, split: str, count: int) -> Subset:
        """At most `count` images of a split: always the same ones, and from all over it."""
        source = self.dataset.splits[split]
        ids = np.random.default_rng(0).choice(len(source), min(count, len(source)), replace=False)
        return self.read(split, np.sort(ids))

    def read(self, split: str, ids: np.ndarray) -> Subset:
        batch = self.dataset.read(self.dataset.splits[split], ids)
        key_patch = batch.key_patch if self.dataset.info.key_side else None
        return Subset(batch.images, batch.labels.long(), key_patch, batch.ids)

    def batches(self, sample: Subset, size: int = BATCH) -> list[Inputs]:
        images, labels_B, ids_B = (
            value.to(self.device) for value in (sample.images, sample.labels_B, sample.ids_B)
        )
        fields = normalise(images, self.dataset.info), self.task.targets(labels_B), evaluation_seeds(ids_B)
        return [Inputs(*parts) for parts in zip(*(field.split(size) for field in fields), strict=True)]
