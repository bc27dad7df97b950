"""RandAugment (Cubuk et al. 2020), with torchvision's operations and ranges, but drawn from each row's key.

The rows that drew the same operation go through it together. B images, C channels, H x W pixels.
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


def randaugment(images_BCHW: Tensor, operations: int, magnitude: int, seeds_B: Tensor, salt: int) -> Tensor:
    # The host picks the calls, so this is the one augmentation that waits for the device.
    draws = (uniform(seeds_B.cpu(), salt, (operations,)) * (2 * len(OPERATIONS))).long()
    for draw_B in draws.unbind(1):
        rows_B = draw_B.argsort().to(images_BCHW.device)
        kinds, counts = draw_B.unique(return_counts=True)
        done = [
            OPERATIONS[kind // 2](alike, magnitude / 30 * (-1) ** kind)
            for kind, alike in zip(kinds.tolist(), images_BCHW[rows_B].split(counts.tolist()), strict=True)
        ]
        images_BCHW = torch.cat(done)[rows_B.argsort()]
    return images_BCHW
