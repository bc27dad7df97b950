"""A user's map-style torch dataset as a stream of batches, in the same order as any other data."""

import hashlib
import itertools
import random
import signal
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, IterableDataset

from pmoe import noise
from pmoe.data.config import DataConfig
from pmoe.data.holdout import TEST_SHARE
from pmoe.data.info import DataInfo
from pmoe.data.loading.dataset import Batch, Dataset
from pmoe.data.loading.selection import subset_of
from pmoe.data.shuffle import shuffled
from pmoe.data.splits import Samples, Split
from pmoe.errors import UserError

SPLITS = ("train", "validation", "test")
PROBES = 256
"""Samples from which the mean and std of pixels are taken."""


def _image(value: Any) -> np.ndarray:
    """`[C, H, W]`, as uint8 or float32."""
    if isinstance(value, Image.Image):
        if value.mode in ("I", "F") or value.mode.startswith("I;"):
            raise ValueError(f"its image has the mode {value.mode}, which has no fixed range")
        return np.atleast_3d(np.asarray(value.convert("L" if value.mode in ("1", "L") else "RGB"))).transpose(
            2, 0, 1
        )
    image = torch.as_tensor(value).detach()
    image = image[None] if image.ndim == 2 else image
    if image.ndim != 3 or not (image.is_floating_point() or image.dtype == torch.uint8):
        raise ValueError(f"its image is {image.dtype} of the shape {list(image.shape)}")
    if image.shape[2] <= 4 < image.shape[0] and image.shape[1] > 4:
        image = image.permute(2, 0, 1)
    return (image.float() if image.is_floating_point() else image).numpy()


def _target(value: Any) -> np.ndarray:
    target = torch.as_tensor(value).detach()
    return (target.float() if target.is_floating_point() else target.long()).numpy()


class TorchSplit(Split):
    def __init__(self, source: Any, ids: np.ndarray) -> None:
        self.source, self.ids, self.sizes, self.seed = source, ids, [len(ids)], 0
        self.like = self.sample(0)

    def sample(self, place: int) -> tuple[np.ndarray, np.ndarray]:
        """Its random transforms follow from `seed` and its index, so no layout changes them."""
        index = int(self.ids[place])
        for seed in (random.seed, np.random.seed, torch.default_generator.manual_seed):
            seed(noise.fold(self.seed, index))
        item = self.source[index]
        try:
            if not isinstance(item, tuple | list) or len(item) != 2:
                raise ValueError(f"it is a {type(item).__name__}")
            return _image(item[0]), _target(item[1])
        except (ValueError, TypeError, RuntimeError) as error:
            raise UserError(
                f"cannot use dataset[{index}]: {error}; give (image, target), with a PIL image or a uint8 or "
                "float tensor [C, H, W], and a number or a tensor"
            ) from None

    def read(self, ids: np.ndarray) -> Samples:
        fields = [np.empty((len(ids), *like.shape), like.dtype) for like in self.like]
        for row, place in enumerate(ids):
            for column, value in zip(fields, self.sample(place), strict=True):
                if (value.shape, value.dtype) != (column.shape[1:], column.dtype):
                    raise UserError(
                        f"dataset[{self.ids[place]}] has {value.dtype} {list(value.shape)} where others have "
                        f"{column.dtype} {list(column.shape[1:])}; make them alike in its transform"
                    )
                column[row] = value
        return Samples(fields[0], fields[1])

    def labels(self) -> np.ndarray:
        return np.stack([self.sample(place)[1] for place in range(len(self))])


@contextmanager
def _generators_kept() -> Iterator[None]:
    """The caller's own draws must not depend on ours."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _ignore_signals(_: int) -> None:
    """A launcher signals the workers too, and the job needs them until it has saved."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)


class _Reader(torch.utils.data.Dataset):
    def __init__(self, dataset: Dataset, split: TorchSplit, keep_size: bool) -> None:
        self.dataset, self.split, self.keep_size = dataset, split, keep_size

    def __getitem__(self, request: tuple[int, np.ndarray]) -> Batch:
        self.split.seed, ids = request
        with _generators_kept():
            return self.dataset.read(self.split, ids, self.keep_size)


class TorchDataset(Dataset):
    """Read by `data.workers` processes, as such datasets are written for those and not for threads."""

    def _batches(
        self, split: Split, blocks: Iterable[np.ndarray], keep_size: bool, first_step: int | None = None
    ) -> Generator[Batch, None, None]:
        assert isinstance(split, TorchSplit)
        rows = (ids for block in blocks for ids in block)
        seeds = (
            itertools.repeat(0)
            if first_step is None
            else (noise.fold(self.seed, step) for step in itertools.count(first_step))
        )
        loader = DataLoader(
            _Reader(self, split, keep_size),
            batch_size=None,
            sampler=zip(seeds, rows, strict=False),
            num_workers=self.config.workers,
            pin_memory=torch.cuda.is_initialized(),
            worker_init_fn=_ignore_signals,
            multiprocessing_context="fork" if self.config.workers else None,
            generator=torch.Generator(),
        )
        batches = iter(loader)
        try:
            yield from batches
        finally:
            if self.config.workers:
                batches._shutdown_workers()  # type: ignore[attr-defined]


def _splits(sources: Mapping[str, Any], config: DataConfig, seed: int) -> dict[str, TorchSplit]:
    pools = {name: (source, np.arange(len(source))) for name, source in sources.items()}
    if config.validation and "validation" in pools:
        raise UserError(
            f"data.validation={config.validation}, but a validation dataset is given; drop the key"
        )
    source, ids = pools["train"]
    left = ids[shuffled(len(ids), 1)]
    for name, count in {
        "test": max(1, round(TEST_SHARE * len(ids))),
        "validation": config.validation,
    }.items():
        if count and name not in pools:
            pools[name], left = (source, np.sort(left[:count])), left[count:]
    pools["train"] = source, np.sort(left)
    splits = {}
    for name, (source, ids) in pools.items():
        key, size, its_seed = subset_of(name, config, seed)
        if len(ids) < (size or 1):
            remedy = f"lower {key}={size}" if len(ids) else "give more, or lower data.validation"
            raise UserError(f"the dataset has {len(ids)} {name} samples; {remedy}")
        splits[name] = TorchSplit(source, np.sort(ids[shuffled(len(ids), its_seed, 3)[:size]]))
    return splits


def _classes(source: Any, splits: Mapping[str, TorchSplit]) -> list[str]:
    """Its attribute `classes`; or else as many as its labels need, for which every sample is read."""
    while not hasattr(source, "classes") and isinstance(source, torch.utils.data.Subset):
        source = source.dataset
    if hasattr(source, "classes"):
        return list(map(str, source.classes))
    if (like := splits["train"].like[1]).ndim or like.dtype != np.int64:
        return []
    return list(map(str, range(1 + max(split.labels().max() for split in splits.values()))))


def from_torch(given: Any, config: DataConfig, seed: int) -> TorchDataset:
    """From a dataset of `(image, target)`, or from several by the name of their split."""
    sources = dict(given) if isinstance(given, Mapping) else {"train": given}
    if "train" not in sources or sources.keys() - SPLITS:
        raise UserError(
            f"dataset names {', '.join(map(str, sources))}; give train, and any of validation and test"
        )
    for source in sources.values():
        if (
            isinstance(source, IterableDataset | str)
            or not hasattr(source, "__getitem__")
            or not hasattr(source, "__len__")
        ):
            raise UserError(
                f"dataset is a {type(source).__name__}; give a map-style one, with __getitem__ and __len__"
            )
    if config.task != "classes":
        raise UserError(f"data.task={config.task} needs shards; with a dataset, set data.task=classes")
    with _generators_kept():
        splits = _splits(sources, config, seed)
        classes = _classes(sources["train"], splits)
        probes = {
            name: split.read(
                np.unique(np.linspace(0, len(split) - 1, PROBES if name == "train" else 8, dtype=int))
            )
            for name, split in splits.items()
        }
    images = probes["train"].images
    if unlike := [
        n
        for n, own in probes.items()
        if (own.images.shape[1:], own.images.dtype) != (images.shape[1:], images.dtype)
    ]:
        raise UserError(
            f"the {unlike[0]} images differ from the train images in size or type; make them alike"
        )
    channels, height, width = images.shape[1:]
    if images.dtype == np.uint8:
        mean, std = (
            np.round(value / 255, 4) for value in (images.mean((0, 2, 3)), images.std((0, 2, 3)).clip(1))
        )
    elif config.randaugment:
        raise UserError(
            "data.randaugment needs uint8 images; set it to 0, or leave the dataset's as PIL or uint8"
        )
    else:
        # The dataset's transform has normalised them.
        mean, std = np.zeros(channels), np.ones(channels)
    info = DataInfo(
        channels=channels, height=height, width=width, classes=classes, mean=mean.tolist(), std=std.tolist()
    )
    # Rounded, since another machine's transforms may differ in the last bits.
    glimpse = [
        (
            name,
            len(splits[name]),
            *(np.round(np.abs(values).mean(dtype=float), 2).item() for values in (own.images, own.labels)),
        )
        for name, own in probes.items()
    ]
    fingerprint = hashlib.sha256(repr((classes, images.shape[1:], sorted(glimpse))).encode()).hexdigest()[:16]
    return TorchDataset(config, seed, info, dict(splits), fingerprint)
