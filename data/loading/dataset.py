"""The stream of batches. What a step's global batch holds depends on the data, seed and step alone."""

import copy
import hashlib
import math
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pmoe import noise, processes
from pmoe.data.augment import crop_draws, to_model_size
from pmoe.data.config import DERIVED_TASKS, DataConfig
from pmoe.data.digits import embedded_digits
from pmoe.data.info import DataInfo, expecting
from pmoe.data.loading import decoders, derived
from pmoe.data.loading.lookahead import downloading_ahead
from pmoe.data.loading.order import LANES, BalancedOrder, Order
from pmoe.data.loading.selection import select
from pmoe.data.loading.sharded import Sharded
from pmoe.data.loading.threads import StepRange, in_step_ranges, loaded_ahead
from pmoe.data.shards.storage import Storage
from pmoe.data.splits import Samples, Split
from pmoe.errors import UserError
from pmoe.plugins import is_object

__all__ = ["Batch", "DataInfo", "Dataset", "open_dataset"]

EVAL_READ_BYTES = 8 * 2**20
EVAL_LANES = 2
"""Evaluation reads one shard at a time, but faster than training does."""
MOST_WORKERS = 32
RAW_THREADS = 2
PHOTO_CROP_PCT = 0.875
"""The field's standard for evaluating a model that was trained on random resized crops."""


class Batch(NamedTuple):
    """CPU tensors of b rows, pinned if this process uses CUDA."""

    images: Tensor
    """`[b, C, H, W]` uint8, or float32 for `patterns`. A resized crop of whole photos has been taken,
    and any flip after it; that of other images is still to come, and they have the stored size."""
    labels: Tensor
    """`[b]` int64, or `[b, attributes]` of 0 and 1. -1 pads an evaluation batch, here and below."""
    ids: Tensor
    """`[b]` int64: the sample's index in its split, or in the subset."""
    groups: Tensor
    """`[b]` int64 into `info.groups`; -1 where there are none."""
    key_patch: Tensor
    """`[b, 4]` int64: top, left, bottom and right (the last two exclusive) of the cell that decides the
    label, in pixels of the unaugmented image; -1 where unknown. A routed patch hit it if their boxes meet."""

    def to(self, device: torch.device) -> "Batch":
        return Batch(*(field.to(device, non_blocking=True) for field in self))


class Dataset:
    def __init__(
        self, config: DataConfig, seed: int, info: DataInfo, splits: dict[str, Split], fingerprint: str
    ) -> None:
        self.config, self.seed, self.splits, self.fingerprint = config, seed, splits, fingerprint
        standard = {"crop_pct": PHOTO_CROP_PCT} if info.whole and config.resized_crop else {}
        self.info = expecting(sized(info, config), standard, config)
        if config.balance and (info.multi_label or not info.classes):
            raise UserError("data.balance needs one class an image; use train.class_weights=balanced")
        self.sample_bytes = max(i.channels * i.height * i.width for i in (info, self.info))

    @property
    def counts(self) -> dict[str, int]:
        return {name: len(split) for name, split in self.splits.items()}

    @property
    def workers(self) -> int:
        return min(processes.cores(), MOST_WORKERS) if self.config.workers is None else self.config.workers

    def preprocessed_as(self, info: DataInfo) -> Self:
        """The same data, with the mean, std and crop that some weights expect."""
        other = copy.copy(self)
        other.info = self.info.model_copy(update=info.preprocessing)
        return other

    def padding(self, split: str, rows: int) -> Batch:
        """An evaluation batch that holds no sample."""
        return self.read(self.split(split), np.full(rows, -1))

    def train_batches(
        self, batch_size: int, rows: Sequence[int], start_step: int
    ) -> Generator[Batch, None, None]:
        """The given rows of every step's global batch, from `start_step` on, without end."""
        split = self.split("train")
        if batch_size > len(split):
            raise UserError(
                f"train.batch_size={batch_size} is more than the {len(split)} training images; lower it"
            )
        order: Order | BalancedOrder
        if self.config.balance:
            order = BalancedOrder(split.labels(), batch_size, self.seed, self.sample_bytes)
        else:
            order = Order(split.sizes, batch_size, self.seed, self.sample_bytes)

        def windows(step: int) -> Iterator[np.ndarray]:
            while True:
                yield (ids := order.window(step, list(rows)))
                step += len(ids)

        lanes = math.ceil(LANES * len(rows) / batch_size)
        return self._batches(split, downloading_ahead(split, windows(start_step), lanes), rows, start_step)

    def eval_batches(
        self, split: str, batch_size: int, rank: int, world: int
    ) -> Generator[Batch, None, None]:
        """This rank's share of a split. All ranks get equally many full batches, or some would wait."""
        count = len(samples := self.split(split))
        steps = math.ceil(count / (world * batch_size))
        mine = eval_share(count, rank, world)
        ids = np.append(mine, np.full(steps * batch_size - len(mine), -1)).reshape(steps, batch_size)
        together = max(1, EVAL_READ_BYTES // (batch_size * self.sample_bytes))
        blocks = (ids[i : i + together] for i in range(0, steps, together))
        return self._batches(samples, downloading_ahead(samples, blocks, EVAL_LANES), range(batch_size))

    def split(self, name: str) -> Split:
        if name not in self.splits:
            raise UserError(f"the data has no {name} split; it has {', '.join(self.splits)}")
        return self.splits[name]

    def read(self, split: Split, ids: np.ndarray, training: bool = False) -> Batch:
        """In this thread. Whole photos are cropped as for evaluation."""
        return self._read(split, ids, training, partial(decoders.decode_here, self.info), None)

    def _read(
        self,
        split: Split,
        ids: np.ndarray,
        training: bool,
        decode: decoders.Decode,
        draws: decoders.Draws | None,
    ) -> Batch:
        real = ids[ids >= 0]
        if split.encoded:
            located = split.locate(real)
            rows = located._replace(images=decode(located.images, draws or [None] * len(real)))
        else:
            rows = split.read(real)
        batch = _padded(rows, ids)
        if training and self.config.resized_crop and not self.info.padded:
            return batch
        return batch._replace(images=to_model_size(batch.images, self.info))

    def _crop_draws(self, steps: StepRange, rows: Sequence[int]) -> decoders.Draws | None:
        if steps.first_step is None or not (self.info.whole and self.config.resized_crop):
            return None
        numbers, rows_R = range(steps.first_step, steps.first_step + len(steps.ids)), torch.tensor(rows)
        return crop_draws(
            torch.cat([noise.image_seeds(self.seed, step, rows_R) for step in numbers]), self.config
        )

    def _batches(
        self,
        split: Split,
        windows: Generator[np.ndarray, None, None],
        rows: Sequence[int],
        first_step: int | None = None,
    ) -> Generator[Batch, None, None]:
        """`windows` has the ids of these `rows`, as `[steps, rows]`."""
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def load(steps: StepRange) -> list[Batch]:
            draws = self._crop_draws(steps, rows)
            batch = self._read(split, steps.ids.ravel(), first_step is not None, decode, draws)
            if gpu is not None:
                # Or every rank's threads would open a context on the first GPU.
                with torch.cuda.device(gpu):
                    batch = Batch(*(field.pin_memory() for field in batch))
            return list(map(Batch._make, zip(*(field.split(len(rows)) for field in batch), strict=True)))

        together, threads = None, 0
        if split.encoded and self.workers:
            # A range of steps is at least a job, and enough are under way for each worker to have two.
            job = decoders.job_rows(self.info)
            together = math.ceil(job / len(rows))
            threads = 1 + math.ceil(2 * self.workers * job / (together * len(rows)))
        elif not split.in_memory:
            threads = RAW_THREADS if self.config.workers is None else self.workers
        with closing(windows), decoders.decoding(self.info, self.workers if split.encoded else 0) as decode:
            yield from loaded_ahead(load, in_step_ranges(windows, first_step, together), threads)


def eval_share(count: int, rank: int, world: int) -> np.ndarray:
    """The samples of a split that this rank evaluates."""
    return np.arange(count * rank // world, count * (rank + 1) // world)


def _padded(rows: Samples, ids: np.ndarray) -> Batch:
    """`rows` are those of the ids that are not -1."""
    real = ids >= 0

    def padded(field: np.ndarray | None, fill: int, *shape: int) -> Tensor:
        if field is None:
            return torch.from_numpy(np.full((len(ids), *shape), fill))
        if len(field) == len(ids):
            return torch.from_numpy(field)
        full = np.full((len(ids), *field.shape[1:]), fill, field.dtype)
        full[real] = field
        return torch.from_numpy(full)

    return Batch(
        padded(rows.images, 0),
        padded(rows.labels, -1),
        torch.from_numpy(ids),
        padded(rows.groups, -1),
        padded(rows.key_patch, -1, 4),
    )


def sized(info: DataInfo, config: DataConfig) -> DataInfo:
    height, width = (config.resize or max(side, config.pad_to or 0) for side in (info.height, info.width))
    if (height, width) == (info.height, info.width):
        return info
    sizes = {"height": height, "width": width, "stored_size": (info.height, info.width)}
    return info.model_copy(update={**sizes, "padded": bool(config.pad_to)})


def _stored(config: DataConfig) -> tuple[DataInfo, dict[str, Split], list[str], str]:
    """The data before any task: its description, splits, attributes and fingerprint."""
    if is_object(config.shards):
        raise UserError(
            "data.shards was a dataset given to pmoe.train, so only Python can read it; "
            "call pmoe.train as before"
        )
    if config.shards == "digits":
        info, held, content = embedded_digits()
        return info, dict(held), [], _short(content)
    storage = Storage(config)
    manifest = storage.manifest()
    described = manifest.model_dump(include={"classes", "mean", "std"})
    # What is to be padded or tiled needs a size of its own, and so is a photo's centre.
    unused = {"raw", "whole"} if config.pad_to or config.task in DERIVED_TASKS else {"raw"}
    info = DataInfo(**described, **manifest.layout.model_dump(exclude=unused))
    splits: dict[str, Split] = {
        name: Sharded(
            storage, shards, manifest.layout, manifest.hashes.get(name), manifest.attribute_tables.get(name)
        )
        for name, shards in manifest.splits.items()
    }
    fingerprint = manifest.fingerprint()
    if manifest.hashes and (config.validation or "test" not in splits):
        # The same shards in version 1 set other images aside.
        fingerprint += " held out by content"
    return info, splits, manifest.attributes, _short(fingerprint)


def _short(fingerprint: str) -> str:
    return hashlib.sha256(fingerprint.encode()).hexdigest()[:16]


def fingerprint_of(config: DataConfig) -> str:
    """That of `open_dataset`, for the price of the manifest alone."""
    return "patterns" if config.task == "patterns" else _stored(config)[-1]


def open_dataset(config: DataConfig, seed: int) -> Dataset:
    """Reads the manifest, and the labels if the task or a subset needs them, but no shard."""
    if config.task == "patterns":
        return Dataset(config, seed, *derived.patterns(config, seed), "patterns")
    info, stored, attributes, fingerprint = _stored(config)
    if config.task == "collage":
        info, splits = derived.collages(config, seed, info, stored)
    elif config.task == "vehicles":
        info, splits = derived.vehicles(config, seed, info, stored)
    else:
        info, splits = select(config, seed, info, stored, attributes)
    if "test" not in splits:
        raise UserError(f"data.task={config.task} needs shards with a test split; index them with --test")
    return Dataset(config, seed, info, splits, fingerprint)
