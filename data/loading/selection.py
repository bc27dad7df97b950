"""What is learnt from stored images: labels out of attributes, groups, subsets and a validation split."""

import difflib
import re
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pmoe.data import holdout
from pmoe.data.config import DERIVED_TASKS, DataConfig
from pmoe.data.info import DataInfo
from pmoe.data.loading.lookahead import RemoteShard
from pmoe.data.shuffle import shuffled
from pmoe.data.splits import Samples, Split, unpack_attributes
from pmoe.errors import UserError

HOLD_BYTES = 256 * 2**20
MAX_CROSSED = 8
SPURIOUS_SHARE = 0.95
SPURIOUS_GROUPS = [
    "not Smiling, Black_Hair",
    "not Smiling, Blond_Hair",
    "Smiling, Black_Hair",
    "Smiling, Blond_Hair",
]


class Selected(Split):
    """Some samples of another split, by ascending ids, under labels of their own."""

    def __init__(
        self, base: Split, ids: np.ndarray, labels: np.ndarray, groups: np.ndarray | None, hold: bool
    ) -> None:
        self.base, self.ids, self.hold = base, ids, hold
        self.own_labels, self.groups = labels[ids], None if groups is None else groups[ids]
        self.in_memory, self.encoded = hold or base.in_memory, base.encoded and not hold
        # What is held has no shards to keep to, so it is shuffled as a whole.
        self.sizes = (
            [len(ids)] if hold else np.diff(np.searchsorted(ids, np.cumsum([0, *base.sizes]))).tolist()
        )

    @cached_property
    def held(self) -> np.ndarray:
        return self.base.read(self.ids).images

    def read(self, ids: np.ndarray) -> Samples:
        return self._labelled(self.held[ids] if self.hold else self.base.read(self.ids[ids]).images, ids)

    def locate(self, ids: np.ndarray) -> Samples:
        return self._labelled(self.base.locate(self.ids[ids]).images, ids)

    def remote_shards(self, ids: np.ndarray) -> list[RemoteShard]:
        return [] if self.hold else self.base.remote_shards(self.ids[ids])

    def _labelled(self, images: np.ndarray, ids: np.ndarray) -> Samples:
        return Samples(
            images, self.own_labels[ids].astype(np.int64), None if self.groups is None else self.groups[ids]
        )

    def labels(self) -> np.ndarray:
        return self.own_labels

    def hashes(self) -> np.ndarray | None:
        return None if (hashes := self.base.hashes()) is None else hashes[self.ids]


def without(split: Split, unwanted: np.ndarray) -> Split:
    groups = split.groups if isinstance(split, Selected) else None
    return Selected(split, np.flatnonzero(~unwanted), split.labels(), groups, hold=False)


def subset_of(split: str, config: DataConfig, seed: int) -> tuple[str, int | None, int]:
    """The key that sizes a split, its value, and the seed that draws it. Only training follows the run's."""
    if split == "train":
        return "data.samples", config.samples, seed
    return "data.test_samples", config.test_samples if split == "test" else None, 0


def select(
    config: DataConfig, seed: int, info: DataInfo, stored: dict[str, Split], attributes: Sequence[str]
) -> tuple[DataInfo, dict[str, Split]]:
    spurious = config.task == "spurious"
    wanted = ["Smiling", "Black_Hair", "Blond_Hair"] if spurious else re.split(r"\s*[+,]\s*", config.task)
    if config.task in attributes and not spurious:
        wanted = [config.task]
    # Shards from a table of 0/1 columns have attributes alone.
    multi_label = config.task == "attributes" or (config.task == "classes" and not info.classes)
    if multi_label:
        if not attributes:
            raise UserError(
                "data.task=attributes, but the data has one class an image; set data.task=classes, or "
                "prepare celeba, or a folder with --labels and a column of 0 and 1 for each attribute"
            )
        info = info.model_copy(update={"classes": list(attributes), "multi_label": True})
    bits = (
        [] if multi_label or config.task == "classes" else [_bit(name, attributes, config) for name in wanted]
    )
    if len(set(bits)) < len(bits) or len(bits) > MAX_CROSSED:
        raise UserError(f"data.task={config.task} must name at most {MAX_CROSSED} attributes, each once")
    if bits:
        classes = _crossed(["Smiling"] if spurious else [attributes[bit] for bit in bits])
        info = info.model_copy(update={"classes": classes, "groups": SPURIOUS_GROUPS if spurious else []})

    pools = _pools(stored, config.validation)
    splits: dict[str, Split] = {}
    for name, (base, ids) in pools.items():
        key, size, its_seed = subset_of(name, config, seed)
        if not bits and not multi_label and not size and ids is None:
            splits[name] = base
            continue
        ids = np.arange(len(base)) if ids is None else ids
        labels, groups = _labels(base, bits, len(attributes) if multi_label else 0), None
        if spurious:
            # Hair that is marked both black and blond, or neither, is in no group.
            ids = ids[np.isin(labels[ids] & 3, (1, 2))]
            labels, groups = labels >> 2, (labels >> 2) * 2 + (labels & 1)
            minor = 1 - SPURIOUS_SHARE
            shares = np.array([minor, SPURIOUS_SHARE, SPURIOUS_SHARE, minor] if name == "train" else [1] * 4)
            ids = ids[_draw(groups[ids], shares, size, its_seed, info.groups, f"the {name} split", key)]
        elif size:
            # Images with attributes have no class to balance, so they are all one stratum.
            strata, names = (
                (np.zeros_like(ids), ["any attribute"]) if multi_label else (labels[ids], info.classes)
            )
            ids = ids[_draw(strata, np.ones(len(names)), size, its_seed, names, f"the {name} split", key)]
        small = len(ids) * info.channels * info.height * info.width <= HOLD_BYTES and not info.whole
        splits[name] = Selected(base, ids, labels, groups, hold=small and bool(size or spurious))
    return info, splits


def _pools(stored: dict[str, Split], validation: int) -> dict[str, tuple[Split, np.ndarray | None]]:
    """For each split, where its images are stored, and which of those, if not all."""
    pools: dict[str, tuple[Split, np.ndarray | None]] = {
        name: (split, None) for name, split in stored.items()
    }
    if validation and "validation" in stored:
        raise UserError(f"data.validation={validation}, but the shards have a validation split; drop the key")
    train = stored["train"]
    amounts = {"test": 0 if "test" in stored else holdout.TEST_SHARE, "validation": validation}
    for name, amount in amounts.items():
        if not amount:
            continue
        left = np.arange(len(train)) if (ids := pools["train"][1]) is None else ids
        if (hashes := train.hashes()) is None:
            taken = holdout.by_position(train.labels()[left], amount)
        else:
            taken = holdout.by_content(hashes[left], train.labels()[left], amount, name)
        if taken.all():
            raise UserError(
                f"data.validation={validation} and the test split leave no training images; "
                f"use fewer than {len(left):,}"
            )
        pools |= {"train": (train, left[~taken]), name: (train, left[taken])}
    return pools


def _bit(name: str, attributes: Sequence[str], config: DataConfig) -> int:
    known = [attribute.lower() for attribute in attributes]
    if name.lower() in known:
        return known.index(name.lower())
    choices = ["classes", *DERIVED_TASKS, *(["attributes", "spurious", *attributes] if attributes else [])]
    close = difflib.get_close_matches(name, choices, n=1)
    remedy = f"did you mean {close[0]}?" if close else f"use one of {', '.join(choices)}"
    raise UserError(f"data.task={config.task}, but the data has no attribute {name!r}; {remedy}")


def _labels(split: Split, crossed: list[int], attributes: int) -> np.ndarray:
    """That many attributes; the crossed ones as a number, the first being highest; or the classes."""
    if attributes:
        return unpack_attributes(split.attributes(), attributes)
    if not crossed:
        return split.labels()
    return unpack_attributes(split.attributes(), max(crossed) + 1)[:, crossed] @ (
        1 << np.arange(len(crossed))[::-1]
    )


def _crossed(names: list[str]) -> list[str]:
    return [
        ", ".join(
            name if label >> (len(names) - 1 - at) & 1 else f"not {name}" for at, name in enumerate(names)
        )
        for label in range(2 ** len(names))
    ]


def _draw(
    strata: np.ndarray,
    weights: np.ndarray,
    size: int | None,
    seed: int,
    names: list[str],
    where: str,
    key: str,
) -> np.ndarray:
    """Ascending ids that hold the strata in proportion: `size` of them, or as many as can be."""
    shares, have = weights / weights.sum(), np.bincount(strata, minlength=len(weights))
    most, scarcest = int((have / shares).min() + 1e-6), int((have / shares).argmin())
    quotas = np.diff(np.floor(np.cumsum([0, *shares]) * (size or most) + 0.5 + 1e-6)).astype(np.int64)
    if not most or (quotas > have).any():
        remedy = (
            f"{key}={size} is too many; use at most {most}" if most else "it needs some for a balanced set"
        )
        raise UserError(f"{where} has {have[scarcest]:,} images of {names[scarcest]!r}, so {remedy}")
    # The first of each stratum in one order, so that a larger subset holds every smaller one.
    mixed = shuffled(len(strata), seed, 3)
    grouped = mixed[np.argsort(strata[mixed], kind="stable")]
    starts = np.cumsum(have) - have
    return np.sort(
        np.concatenate([grouped[at : at + quota] for at, quota in zip(starts, quotas, strict=True)])
    )
