"""RandAugment (Cubuk et al. 2020), with torchvision's operations and ranges, but drawn from each row's key.

B images, C channels, N = H x W pixels.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F
from torchvision.transforms.v2 import functional as T

from pmoe.noise import uniform


def _affine(x: Tensor, shift: tuple[float, float] = (0, 0), shear: tuple[float, float] = (0, 0)) -> Tensor:
    moved = [
        float(int(150 / 331 * side * share))
        for side, share in zip((x.shape[-1], x.shape[-2]), shift, strict=True)
    ]
    angles = [math.degrees(math.atan(0.3 * share)) for share in shear]
    return T.affine(x, 0.0, moved, 1.0, angles, center=[0.0, 0.0])


# Each takes uint8 images and a strength from -1 to 1.
OPERATIONS: list[Callable[[Tensor, float], Tensor]] = [
    lambda x, s: x,
    lambda x, s: _affine(x, shear=(s, 0)),
    lambda x, s: _affine(x, shear=(0, s)),
    lambda x, s: _affine(x, shift=(s, 0)),
    lambda x, s: _affine(x, shift=(0, s)),
    lambda x, s: T.rotate(x, 30 * s),
    lambda x, s: T.adjust_brightness(x, 1 + 0.9 * s),
    lambda x, s: T.adjust_saturation(x, 1 + 0.9 * s),
    lambda x, s: T.adjust_contrast(x, 1 + 0.9 * s),
    lambda x, s: T.adjust_sharpness(x, 1 + 0.9 * s),
    lambda x, s: T.posterize(x, 8 - round(4 * abs(s))),
    lambda x, s: T.solarize(x, 255 * (1 - abs(s))),
    lambda x, s: T.autocontrast(x),
    lambda x, s: T.equalize(x),
]


DRAWS = range(2 * len(OPERATIONS))
"""A draw is an operation and its sign."""
MOVE_PIXELS, MAP_VALUES = (1, 2, 3, 4, 5), (6, 10, 11)
"""The operations that do the same to every image, so that a table can stand for them."""


class RandAugment:
    def __init__(
        self, operations: int, magnitude: int, size: tuple[int, int], device: torch.device | str
    ) -> None:
        self.operations, self.magnitude = operations, magnitude
        # Pixels are numbered from 1, as black comes in from outside the image.
        numbers = torch.arange(1.0, math.prod(size) + 1).view(1, *size)
        self.sources = self._table(MOVE_PIXELS, numbers).long().to(device)
        self.values = self._table(MAP_VALUES, torch.arange(256, dtype=torch.uint8).view(1, 1, -1)).to(device)

    def _apply(self, draw: int, images: Tensor) -> Tensor:
        return OPERATIONS[draw // 2](images, self.magnitude / 30 * (-1) ** draw)

    def _table(self, operations: tuple[int, ...], image: Tensor) -> Tensor:
        """What each draw makes of an image, if it is one of these operations."""
        rows = [self._apply(draw, image) if draw // 2 in operations else image for draw in DRAWS]
        return torch.stack(rows).flatten(1)

    def _by_rows(self, images_BCHW: Tensor, draw_B: Tensor) -> Tensor:
        """The rows that drew the same go through it together. The host picks the calls, so it waits."""
        rows_B = draw_B.argsort()
        draws, counts = draw_B.cpu().unique(return_counts=True)
        alike = zip(draws.tolist(), images_BCHW[rows_B].split(counts.tolist()), strict=True)
        return torch.cat([self._apply(draw, images) for draw, images in alike])[rows_B.argsort()]

    def _by_selection(self, images_BCHW: Tensor, draw_B: Tensor) -> Tensor:
        """With static shapes, for the compiler. What no table holds is done to every row, and then chosen."""
        sources_BCN = self.sources[draw_B][:, None].expand(-1, images_BCHW.shape[1], -1)
        moved_BCN = F.pad(images_BCHW.flatten(2), (1, 0)).gather(2, sources_BCN)
        result = self.values[draw_B].gather(1, moved_BCN.flatten(1).long()).view_as(images_BCHW)
        for draw in DRAWS[2:]:
            if draw // 2 not in MOVE_PIXELS + MAP_VALUES:
                result = self._apply(draw, images_BCHW).where(draw_B.view(-1, 1, 1, 1) == draw, result)
        return result

    def __call__(self, images_BCHW: Tensor, seeds_B: Tensor, salt: int) -> Tensor:
        form = self._by_selection if torch.compiler.is_compiling() else self._by_rows
        for draw_B in (uniform(seeds_B, salt, (self.operations,)) * len(DRAWS)).long().unbind(1):
            images_BCHW = form(images_BCHW, draw_B)
        return images_BCHW
