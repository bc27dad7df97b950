"""RandAugment (Cubuk et al. 2020), with torchvision's operations and ranges, but drawn from each row's key.

B images, C channels, N = H x W pixels, K operations an image.
"""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from PIL import Image, ImageOps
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


def _sharpness(x: Tensor, factor: float) -> Tensor:
    """torchvision's, whose convolution takes several times as long as these sums."""
    values = x.short()
    rows = values[..., :-2, :] + values[..., 1:-1, :] + values[..., 2:, :]
    inner = values[..., 1:-1, 1:-1]
    blurred = (rows[..., :-2] + rows[..., 1:-1] + rows[..., 2:] + 4 * inner).float().div_(13).round_()
    inner.copy_(blurred.lerp_(inner.float(), factor).clamp_(0, 255))
    return values.byte()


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
    lambda x, s: _sharpness(x, 1 + 0.9 * s),
    lambda x, s: T.posterize(x, 8 - round(4 * abs(s))),
    lambda x, s: T.solarize(x, 255 * (1 - abs(s))),
    lambda x, s: T.autocontrast(x),
    lambda x, s: T.equalize(x),
]


DRAWS = range(2 * len(OPERATIONS))
"""A draw is an operation and its sign."""
MOVE_PIXELS, MAP_VALUES = (1, 2, 3, 4, 5), (6, 10, 11)
"""The operations that do the same to every image, so that a table can stand for them."""
EQUALIZE, PILLOW_PIXELS = 13, 128**2
CACHE_BYTES = 2**18
"""On the CPU an operation takes this much at a time, so that its floats stay in the cache."""


class RandAugment:
    def __init__(
        self, operations: int, magnitude: int, size: tuple[int, int], device: torch.device | str
    ) -> None:
        self.operations, self.magnitude = operations, magnitude
        # Pixels are numbered from 1, as black comes in from outside the image.
        numbers = torch.arange(1.0, math.prod(size) + 1).view(1, *size)
        self.sources = self._table(MOVE_PIXELS, numbers).long().to(device)
        self.values = self._table(MAP_VALUES, torch.arange(256, dtype=torch.uint8).view(1, 1, -1)).to(device)

    def _apply(self, draw: int, images_BCHW: Tensor) -> Tensor:
        return OPERATIONS[draw // 2](images_BCHW, self.magnitude / 30 * (-1) ** draw)

    def _table(self, operations: tuple[int, ...], image: Tensor) -> Tensor:
        """What each draw makes of an image, if it is one of these operations."""
        rows = [self._apply(draw, image) if draw // 2 in operations else image for draw in DRAWS]
        return torch.stack(rows).flatten(1)

    def _apply_on_cpu(self, draw: int, images_BCHW: Tensor) -> Tensor:
        """As `_apply`, in a third of the time where a table or Pillow can do it."""
        if draw // 2 in MOVE_PIXELS:
            padded = F.pad(images_BCHW.flatten(2), (1, 0)).numpy()
            result = padded.take(self.sources[draw].cpu().numpy(), 2, mode="clip")
        elif draw // 2 in MAP_VALUES:
            mapped = bytearray(images_BCHW.numpy().data).translate(self.values[draw].cpu().numpy().tobytes())
            result = np.frombuffer(mapped, np.uint8)
        elif draw // 2 == EQUALIZE and images_BCHW[0, 0].numel() >= PILLOW_PIXELS:
            planes = map(Image.fromarray, images_BCHW.flatten(0, 1).numpy())
            result = np.stack([np.asarray(ImageOps.equalize(plane)) for plane in planes])
        else:
            return self._apply(draw, images_BCHW).contiguous()
        return torch.from_numpy(result).view_as(images_BCHW)

    def _by_rows(self, images_BCHW: Tensor, draw_BK: Tensor) -> Tensor:
        """The rows that drew the same go through it together. The host picks the calls, so it waits."""
        images, apply, together = list(images_BCHW.contiguous()), self._apply, len(images_BCHW)
        if images_BCHW.is_cpu:
            apply, together = self._apply_on_cpu, max(1, CACHE_BYTES // images[0].numel())
        for draw_B in draw_BK.cpu().numpy().T:
            for draw in DRAWS[2:]:
                for rows in itertools.batched(np.flatnonzero(draw_B == draw).tolist(), together):
                    alike = torch.stack([images[row] for row in rows]) if rows[1:] else images[rows[0]][None]
                    for row, image in zip(rows, apply(draw, alike), strict=True):
                        images[row] = image
        return torch.stack(images)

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
        draw_BK = (uniform(seeds_B, salt, (self.operations,)) * len(DRAWS)).long()
        if not torch.compiler.is_compiling():
            return self._by_rows(images_BCHW, draw_BK)
        for draw_B in draw_BK.unbind(1):
            images_BCHW = self._by_selection(images_BCHW, draw_B)
        return images_BCHW
