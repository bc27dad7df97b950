"""A user's map-style torch dataset as a stream of batches, in the same order as any other data."""

import hashlib
import itertools
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from pmoe import noise
from pmoe.data.config import DataConfig
from pmoe.data.holdout import TEST_SHARE
from pmoe.data.info import DataInfo
from pmoe.data.loading.dataset import Batch, Dataset
from pmoe.data.loading.selection import subset_of
from pmoe.data.loading.torch_split import TorchSplit, generators_kept
from pmoe.data.shuffle import random_bits, shuffled
from pmoe.data.splits import Split
from pmoe.errors import UserError
from pmoe.processes import ignore_signals

SPLITS = ("train", "validation", "test")
PROBES = 256
"""Samples from which the mean and std of pixels are taken."""
GLIMPSE = 16
"""Samples of each split by which a resume knows the data."""


class _Reader(torch.utils.data.Dataset):
    def __init__(self, dataset: Dataset, split: TorchSplit, training: bool) -> None:
        self.dataset, self.split, self.training = dataset, split, training

    def __getitem__(self, request: tuple[int, np.ndarray]) -> Batch:
        self.split.seed, ids = request
        with generators_kept():
            return self.dataset.read(self.split, ids, self.training)


class TorchDataset(Dataset):
    """Read by `data.workers` processes, as such datasets are written for those and not for threads."""

    def _batches(
        self, split: Split, windows: Iterable[np.ndarray], rows: Sequence[int], first_step: int | None = None
    ) -> Generator[Batch, None, None]:
        assert isinstance(split, TorchSplit)
        steps = (ids for window in windows for ids in window)
        seeds = (
            itertools.repeat(0)
            if first_step is None
            else (noise.fold(self.seed, step) for step in itertools.count(first_step))
        )
        loader = DataLoader(
            _Reader(self, split, first_step is not None),
            batch_size=None,
            sampler=zip(seeds, steps, strict=False),
            num_workers=self.workers,
            pin_memory=torch.cuda.is_initialized(),
            worker_init_fn=lambda _: ignore_signals(),
            multiprocessing_context="fork" if self.workers else None,
            generator=torch.Generator(),
        )
        batches = iter(loader)
        try:
            yield from batches
        finally:
            if self.workers:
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


def _named_classes(source: Any) -> list[str] | None:
    while not hasattr(source, "classes") and isinstance(source, torch.utils.data.Subset):
        source = source.dataset
    return list(map(str, source.classes)) if hasattr(source, "classes") else None


def _classes(splits: Mapping[str, TorchSplit]) -> list[str]:
    """The attribute `classes`; or else as many as the labels need, for which every sample is read."""
    if (classes := _named_classes(splits["train"].source)) is not None:
        for name, split in splits.items():
            # A list that stops early still gives each label its meaning.
            if (theirs := _named_classes(split.source)) and theirs != classes[: len(theirs)]:
                raise UserError(
                    f"the {name} dataset numbers its classes otherwise than the train dataset, "
                    "so a label would "
                    "mean another class; give both the same classes, in the same order"
                )
        return classes
    if (like := splits["train"].like[1]).ndim or like.dtype != np.int64:
        return []
    return list(map(str, range(1 + max(split.labels().max() for split in splits.values()))))


def _glimpse(split: TorchSplit) -> list[str]:
    """A weighted sum of some images, and one of their targets, which nearly any change to them moves."""
    sums = []
    for values, again in zip(split.probe(GLIMPSE)[:2], split.probe(GLIMPSE)[:2], strict=True):
        # A transform with a generator of its own never gives the same twice.
        if values is not None and np.array_equal(values, cast(np.ndarray, again)):
            weights = random_bits(values.size, 0) / 2**64 - 0.5
            # Rounded, since another machine's transforms may differ in the last bits.
            sums.append(f"{values.ravel() @ weights:.3g}")
    return sums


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
    if config.task not in ("classes", "attributes"):
        raise UserError(f"data.task={config.task} needs shards; with a dataset, set data.task=classes")
    with generators_kept():
        splits = _splits(sources, config, seed)
        classes = _classes(splits)
        probes = {name: split.probe(PROBES if name == "train" else GLIMPSE) for name, split in splits.items()}
        glimpses = [(name, len(splits[name]), _glimpse(splits[name])) for name in sorted(splits)]
    images, labels = probes["train"][:2]
    if multi_label := config.task == "attributes":
        if labels.ndim != 2 or not np.isin(labels, (0, 1)).all() or len(classes) not in (0, labels.shape[1]):
            raise UserError(
                "data.task=attributes needs targets of 0 and 1, one for each of the dataset's `classes`; "
                "give those, or set data.task=classes"
            )
        classes = classes or list(map(str, range(labels.shape[1])))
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
        channels=channels,
        height=height,
        width=width,
        classes=classes,
        multi_label=multi_label,
        mean=mean.tolist(),
        std=std.tolist(),
    )
    fingerprint = hashlib.sha256(repr((classes, images.shape[1:], glimpses)).encode()).hexdigest()[:16]
    return TorchDataset(config, seed, info, dict(splits), fingerprint)
