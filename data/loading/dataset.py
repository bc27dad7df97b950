"""The stream of batches. What a step's global batch holds depends on the data, seed and step alone."""

import copy
import hashlib
import math
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from pmoe.data.augment import to_model_size
from pmoe.data.config import DataConfig
from pmoe.data.digits import embedded_digits
from pmoe.data.info import DataInfo, expecting
from pmoe.data.loading import derived
from pmoe.data.loading.order import BalancedOrder, Order
from pmoe.data.loading.selection import select
from pmoe.data.loading.sharded import Sharded
from pmoe.data.shards.storage import Storage
from pmoe.data.splits import Split
from pmoe.errors import UserError
from pmoe.plugins import is_object

__all__ = ["Batch", "DataInfo", "Dataset", "open_dataset"]

EVAL_READ_BYTES = 8 * 2**20


class Batch(NamedTuple):
    """CPU tensors of b rows, pinned if this process uses CUDA."""

    images: Tensor
    """`[b, C, H, W]` uint8, or float32 for `patterns`. A resized crop is given the stored size."""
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
        self.info = expecting(sized(info, config), {}, config)
        if config.balance and (info.multi_label or not info.classes):
            raise UserError("data.balance needs one class an image; use train.class_weights=balanced")
        self.sample_bytes = max(i.channels * i.height * i.width for i in (info, self.info))

    @property
    def counts(self) -> dict[str, int]:
        return {name: len(split) for name, split in self.splits.items()}

    def preprocessed_as(self, info: DataInfo) -> Self:
        """The same data, with the mean, std and crop that some weights expect."""
        other = copy.copy(self)
        other.info = self.info.model_copy(update=info.preprocessing)
        return other

    def padding(self, split: str, rows: int) -> Batch:
        """An evaluation batch that holds no sample."""
        return self.read(self.split(split), np.full(rows, -1), keep_size=False)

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

        keep_size = bool(self.config.resized_crop and not self.info.padded)
        return self._batches(split, windows(start_step), keep_size, start_step)

    def eval_batches(
        self, split: str, batch_size: int, rank: int, world: int
    ) -> Generator[Batch, None, None]:
        """This rank's share of a split. All ranks get equally many full batches, or some would wait."""
        count = len(samples := self.split(split))
        steps = math.ceil(count / (world * batch_size))
        mine = eval_share(count, rank, world)
        ids = np.append(mine, np.full(steps * batch_size - len(mine), -1)).reshape(steps, batch_size)
        together = max(1, EVAL_READ_BYTES // (batch_size * self.sample_bytes))
        return self._batches(
            samples, (ids[i : i + together] for i in range(0, steps, together)), keep_size=False
        )

    def split(self, name: str) -> Split:
        if name not in self.splits:
            raise UserError(f"the data has no {name} split; it has {', '.join(self.splits)}")
        return self.splits[name]

    def read(self, split: Split, ids: np.ndarray, keep_size: bool) -> Batch:
        batch = _read(split, ids)
        return batch if keep_size else batch._replace(images=to_model_size(batch.images, self.info))

    def _batches(
        self, split: Split, blocks: Iterable[np.ndarray], keep_size: bool, first_step: int | None = None
    ) -> Generator[Batch, None, None]:
        """Reads a block of `[steps, rows]` ids at once, which makes for long reads and little Python."""
        gpu = torch.cuda.current_device() if torch.cuda.is_initialized() else None

        def load(block: np.ndarray) -> list[Batch]:
            batch = self.read(split, block.ravel(), keep_size)
            if gpu is not None:
                # Or every rank's threads would open a context on the first GPU.
                with torch.cuda.device(gpu):
                    batch = Batch(*(field.pin_memory() for field in batch))
            return list(map(Batch._make, zip(*(field.split(block.shape[1]) for field in batch), strict=True)))

        yield from _ahead(load, blocks, 0 if split.in_memory else self.config.workers)


def eval_share(count: int, rank: int, world: int) -> np.ndarray:
    """The samples of a split that this rank evaluates."""
    return np.arange(count * rank // world, count * (rank + 1) // world)


def _read(split: Split, ids: np.ndarray) -> Batch:
    real = ids >= 0
    rows = split.read(ids[real])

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


def _ahead(
    load: Callable[[np.ndarray], list[Batch]], blocks: Iterable[np.ndarray], workers: int
) -> Iterator[Batch]:
    """Threads, not processes: the heavy calls release the GIL, and a launcher's signals cannot kill them."""
    if not workers:
        for block in blocks:
            yield from load(block)
        return
    pool = ThreadPoolExecutor(workers, "pmoe-data")
    pending: deque[Future[list[Batch]]] = deque()
    try:
        for block in blocks:
            pending.append(pool.submit(load, block))
            if len(pending) > workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        # A fault is reported at once, not after the other threads have used up their retries.
        pool.shutdown(wait=not isinstance(sys.exception(), UserError), cancel_futures=True)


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
    info = DataInfo(**described, **manifest.layout.model_dump(exclude={"raw"}))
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
