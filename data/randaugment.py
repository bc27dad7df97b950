"""RandAugment (Cubuk et al. 2020), with torchvision's operations and ranges, but drawn from each row's key.

B images, C channels, H x W pixels.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor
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


def _apply(draw: int, magnitude: int, images_BCHW: Tensor) -> Tensor:
    """A draw is an operation and its sign."""
    return OPERATIONS[draw // 2](images_BCHW, magnitude / 30 * (-1) ** draw)


def _by_rows(images_BCHW: Tensor, magnitude: int, draw_B: Tensor) -> Tensor:
    """The rows that drew the same go through it together. The host picks the calls, so it waits."""
    rows_B = draw_B.argsort()
    draws, counts = draw_B.cpu().unique(return_counts=True)
    alike = zip(draws.tolist(), images_BCHW[rows_B].split(counts.tolist()), strict=True)
    return torch.cat([_apply(draw, magnitude, images) for draw, images in alike])[rows_B.argsort()]


@torch.compiler.allow_in_graph  # Dynamo cannot follow torchvision's checks of its arguments.
def _by_selection(images_BCHW: Tensor, magnitude: int, draw_B: Tensor) -> Tensor:
    """Every operation on every row, with static shapes, which the compiler fuses into a few kernels."""
    result = images_BCHW
    for draw in range(2 * len(OPERATIONS)):
        result = _apply(draw, magnitude, images_BCHW).where(draw_B.view(-1, 1, 1, 1) == draw, result)
    return result


def randaugment(images_BCHW: Tensor, operations: int, magnitude: int, seeds_B: Tensor, salt: int) -> Tensor:
    form = _by_selection if torch.compiler.is_compiling() else _by_rows
    for draw_B in (uniform(seeds_B, salt, (operations,)) * (2 * len(OPERATIONS))).long().unbind(1):
        images_BCHW = form(images_BCHW, magnitude, draw_B)
    return images_BCHW
