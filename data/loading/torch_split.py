"""The samples of a user's map-style torch dataset, as arrays."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from PIL import Image

from pmoe import noise
from pmoe.data.splits import Samples, Split
from pmoe.errors import UserError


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

    def probe(self, count: int) -> Samples:
        """From all over it."""
        return self.read(np.unique(np.linspace(0, len(self) - 1, count, dtype=int)))

    def labels(self) -> np.ndarray:
        return np.stack([self.sample(place)[1] for place in range(len(self))])


@contextmanager
def generators_kept() -> Iterator[None]:
    """The caller's own draws must not depend on ours."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
