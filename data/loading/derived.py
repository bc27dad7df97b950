"""Sets in which one cell of a grid decides the label, and the others distract.

Collages and patterns are from Chowdhury et al. 2023, and CIFAR-Vehicles from Karp et al. 2021.
N images, G cells an image, D pixels a pattern.
"""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np
import torch
import torch.nn.functional as F

from pmoe.data.config import DataConfig
from pmoe.data.info import DataInfo
from pmoe.data.loading.selection import subset_of
from pmoe.data.shuffle import random_bits, shuffled
from pmoe.data.splits import Samples, Split
from pmoe.errors import UserError
from pmoe.noise import image_seeds, normal, uniform

DEFAULT_SIZE = 1000
MAX_CELLS = 2**24
MAX_PATTERN_VALUES = 2**26
READ_TOGETHER = 4096
VEHICLES, ANIMALS = [0, 1, 8, 9], [2, 3, 4, 5, 6, 7]

Tiles = tuple[np.ndarray, np.ndarray]
"""Tiles `[T, C, side, side]`, and which one is in each cell, `[N, G]`."""


class Tiled(Split):
    """Images are put together as they are read, from tiles that are loaded on first use."""

    in_memory = True

    def __init__(
        self, count: int, classes: int, grid: int, seed: int, make: Callable[["Tiled"], Tiles]
    ) -> None:
        if count * grid**2 > MAX_CELLS:
            raise UserError(
                f"{count:,} images of {grid**2} cells are past the limit of {MAX_CELLS:,} cells; "
                "lower data.samples, data.test_samples or data.grid"
            )
        self.sizes, self.grid, self.seed, self.make = [count], grid, seed, make
        self.labels_N = np.arange(count) % classes
        self.key_cell_N = (random_bits(count, seed, 4) % grid**2).astype(np.int64)
        self.is_key_NG = self.key_cell_N[:, None] == np.arange(grid**2)

    @cached_property
    def tiles(self) -> Tiles:
        return self.make(self)

    def read(self, ids: np.ndarray) -> Samples:
        tiles, cells_NG = self.tiles
        grid, (channels, side, _) = self.grid, tiles.shape[1:]
        # A tile's line is moved as one item, which is several times quicker than pixel by pixel.
        lines = tiles.view(f"V{side * tiles.itemsize}")[cells_NG[ids]].reshape(
            len(ids), grid, grid, channels, side
        )
        images = np.ascontiguousarray(lines.transpose(0, 3, 1, 4, 2)).view(tiles.dtype)
        corner = np.stack(np.divmod(self.key_cell_N[ids], grid), axis=1) * side
        boxes = np.concatenate([corner, corner + side], axis=1)
        return Samples(
            images.reshape(len(ids), channels, grid * side, grid * side), self.labels_N[ids], None, boxes
        )

    def labels(self) -> np.ndarray:
        return self.labels_N


def collages(
    config: DataConfig, seed: int, info: DataInfo, stored: dict[str, Split]
) -> tuple[DataInfo, dict[str, Split]]:
    if info.classes != list("0123456789") or info.channels != 1 or info.height != info.width:
        raise UserError("data.task=collage needs digits; set data.shards to MNIST's shards, or to digits")
    splits: dict[str, Split] = {}
    for name, base in stored.items():

        def make(split: Tiled, base: Split = base) -> Tiles:
            ids, cells_NG = _deal(split, base, [0, 1], range(2, 10))
            return base.read(ids).images, cells_NG

        splits[name] = _tiled(name, config, seed, DEFAULT_SIZE, 2, config.grid, make)
    return _grid_info(1, config.grid, info.height, ["0", "1"], [0.0], [1.0]), splits


def vehicles(
    config: DataConfig, seed: int, info: DataInfo, stored: dict[str, Split]
) -> tuple[DataInfo, dict[str, Split]]:
    if len(info.classes) != 10 or (info.channels, info.height, info.width) != (3, 32, 32):
        raise UserError("data.task=vehicles needs CIFAR-10; set data.shards to its shards")
    splits: dict[str, Split] = {}
    for name, base in stored.items():

        def make(split: Tiled, base: Split = base) -> Tiles:
            ids, cells_NG = _deal(split, base, VEHICLES, ANIMALS)
            tiles = np.empty((len(ids), 3, 16, 16), np.uint8)
            for first in range(0, len(ids), READ_TOGETHER):
                rows = base.read(ids[first : first + READ_TOGETHER])
                brightness = np.where(np.isin(rows.labels, ANIMALS), config.intensity, 1).reshape(-1, 1, 1, 1)
                halved = F.avg_pool2d(torch.from_numpy(rows.images).float(), 2).numpy()
                tiles[first : first + READ_TOGETHER] = np.rint(halved * brightness)
            return tiles, cells_NG

        # By default each vehicle is used once.
        splits[name] = _tiled(name, config, seed, max(4, len(base) // 10 * 4), 4, 2, make)
    return _grid_info(3, 2, 16, [info.classes[label] for label in VEHICLES], info.mean, info.std), splits


def patterns(config: DataConfig, seed: int) -> tuple[DataInfo, dict[str, Split]]:
    side = config.pattern_side
    values = (
        max(config.samples or DEFAULT_SIZE, config.test_samples or DEFAULT_SIZE) * (config.grid * side) ** 2
    )
    if values > MAX_PATTERN_VALUES:
        raise UserError(
            f"data.task=patterns would hold {values:,} values, past the limit of {MAX_PATTERN_VALUES:,}; "
            "lower data.samples, data.grid or data.pattern_side"
        )

    def make(split: Tiled) -> Tiles:
        tiles = _patterns(config, split).view(-1, 1, side, side).numpy()
        return tiles, np.arange(len(tiles)).reshape(len(split), -1)

    splits: dict[str, Split] = {
        name: _tiled(name, config, seed, DEFAULT_SIZE, 2, config.grid, make) for name in ("train", "test")
    }
    return _grid_info(1, config.grid, side, ["o2", "o1"], [0.0], [1.0]), splits


def _patterns(config: DataConfig, split: Tiled) -> torch.Tensor:
    """Unit vectors `[N, G, D]`. The classes' two span the first two axes."""
    size, overlap, cells = config.pattern_side**2, config.class_overlap, config.grid**2
    classes = torch.tensor([[1, 0], [overlap, math.sqrt(1 - overlap**2)]])
    # The geometry is the same for every seed and split.
    cluster_keys = image_seeds(0, 0, torch.arange(config.pattern_clusters))
    leanings = (2 * uniform(cluster_keys, 0, (2,)) - 1) * config.distractor_overlap
    in_plane = torch.linalg.solve(classes, leanings.T).T
    in_plane /= in_plane.norm(dim=1, keepdim=True).clamp(min=1)
    centres = F.normalize(normal(cluster_keys, 1, (size - 2,)), dim=-1)

    # Noise stays out of the classes' plane, so the bound on the overlap holds exactly.
    keys_N = image_seeds(split.seed, 1, torch.arange(len(split)))
    cluster_NG = (uniform(keys_N, 2, (cells,)) * config.pattern_clusters).long()
    noise = normal(keys_N, 3, (cells, size - 2)) * (config.pattern_spread / math.sqrt(size - 2))
    room = (1 - in_plane.square().sum(1, keepdim=True)).clamp(min=0).sqrt()
    x_NGD = torch.cat(
        [in_plane[cluster_NG], room[cluster_NG] * F.normalize(centres[cluster_NG] + noise, dim=-1)], -1
    )
    x_NGD[torch.from_numpy(split.is_key_NG)] = F.pad(classes, (0, size - 2))[
        torch.from_numpy(1 - split.labels_N)
    ]
    return x_NGD


def _tiled(
    name: str,
    config: DataConfig,
    seed: int,
    default: int,
    classes: int,
    grid: int,
    make: Callable[[Tiled], Tiles],
) -> Tiled:
    _, size, its_seed = subset_of(name, config, seed)
    # Odd for training and even otherwise, so that no seed trains on the test set's draws.
    return Tiled(size or default, classes, grid, 2 * its_seed + (name == "train"), make)


def _deal(
    split: Tiled, base: Split, keys: Sequence[int], others: Sequence[int]
) -> tuple[np.ndarray, np.ndarray]:
    """The stored images to use, and each cell's place among them. None repeats until its kind runs out."""
    labels, ids_NG = base.labels(), np.empty(split.is_key_NG.shape, np.int64)
    hands = [([key], split.is_key_NG & (split.labels_N == label)[:, None]) for label, key in enumerate(keys)]
    for number, (kinds, cells_NG) in enumerate([*hands, (list(others), ~split.is_key_NG)]):
        deck, wanted = np.flatnonzero(np.isin(labels, kinds)), int(cells_NG.sum())
        if not len(deck):
            raise UserError(
                f"data.task needs images labelled {kinds}, and a split has none; use the whole data set"
            )
        rounds = [shuffled(len(deck), split.seed, 5, number, turn) for turn in range(wanted // len(deck) + 1)]
        ids_NG[cells_NG] = deck[np.concatenate(rounds)[:wanted]]
    ids, places = np.unique(ids_NG, return_inverse=True)
    return ids, places.reshape(ids_NG.shape)


def _grid_info(
    channels: int, grid: int, side: int, classes: list[str], mean: list[float], std: list[float]
) -> DataInfo:
    whole = grid * side
    return DataInfo(
        channels=channels, height=whole, width=whole, classes=classes, mean=mean, std=std, key_side=side
    )
