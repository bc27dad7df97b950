"""The pieces of work that the suites time: a layer's two passes, and a whole training step."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pmoe.data.info import DataInfo
from pmoe.data.loading.dataset import Dataset
from pmoe.data.splits import InMemory, Samples
from pmoe.engine.config.sections import Config, ParallelConfig
from pmoe.engine.runtime.world import World, join
from pmoe.engine.training.job import with_precision
from pmoe.engine.training.prefetch import Prefetcher
from pmoe.engine.training.trainer import Trainer

Work = Callable[[], object]


def joined() -> World:
    return join(ParallelConfig(threads=torch.get_num_threads()))


def default_precision(device: torch.device) -> torch.autocast:
    """As `pmoe train` runs by default: bf16 on a GPU, fp32 on CPU."""
    return torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda")


def passes(module: nn.Module, x: Tensor, forward: Callable[[Tensor], tuple[Tensor, Any]]) -> Work:
    """Forward and backward, to the input and all weights. `forward` gives the output and a loss or None."""
    x = x.detach().requires_grad_()

    def work() -> None:
        module.zero_grad()
        x.grad = None
        with default_precision(x.device):
            y, loss = forward(x)
        if loss is None or not loss.requires_grad:
            y.backward(x.detach().to(y.dtype))
        else:
            torch.autograd.backward([y, loss], [x.detach().to(y.dtype), None])

    return work


def random_images(config: Config, side: int, classes: int = 10) -> Dataset:
    """One batch of noise, in memory, so that a step's time is not the loader's."""
    rng, count = np.random.default_rng(0), config.train.batch_size
    rows = Samples(
        rng.integers(256, size=(count, 3, side, side), dtype=np.uint8), rng.integers(classes, size=count)
    )
    info = DataInfo(
        channels=3,
        height=side,
        width=side,
        classes=list(map(str, range(classes))),
        mean=[0.5] * 3,
        std=[0.3] * 3,
    )
    split = InMemory(rows)
    # A GPU's host has cores to spare, so there the loader's threads fetch, as they do from shards.
    split.in_memory = joined().device.type == "cpu"
    return Dataset(config.data, 0, info, {"train": split, "test": split}, "")


class TrainingStep:
    """A step of `pmoe train`: fetching, augmentation, both passes, reduction, the checks and the update."""

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self.trainer = Trainer(with_precision(config, joined()), dataset, joined())
        batches = dataset.train_batches(config.train.batch_size, self.trainer.rows, 0)
        self.ahead = Prefetcher(batches, joined().device)
        self.ahead.fetch()

    def __call__(self) -> None:
        self.trainer.step(self.ahead.take())
        self.ahead.fetch()
        self.ahead.wait_for_earlier_steps()
