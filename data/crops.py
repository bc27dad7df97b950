"""Which part of a whole photo a model sees. Imports no torch."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from pmoe.data import images
from pmoe.data.info import DataInfo

WIDEST = 4 / 3
"""The aspect ratio of a random crop lies between this and its inverse."""


class Box(NamedTuple):
    top: int
    left: int
    height: int
    width: int


class CropDraw(NamedTuple):
    """One image's random numbers, which are drawn before its size is known."""

    areas: Sequence[float]
    """For each try, as a share of the image's."""
    ratios: Sequence[float]
    x: float
    """From 0 to 1, like `y`."""
    y: float
    flip: bool

    def box(self, height: int, width: int) -> Box:
        """As torchvision's `RandomResizedCrop` chooses: the first try that fits, or else the centre."""
        for area, ratio in zip(self.areas, self.ratios, strict=True):
            pixels = area * height * width
            tall, wide = round(math.sqrt(pixels / ratio)), round(math.sqrt(pixels * ratio))
            if 0 < tall <= height and 0 < wide <= width:
                return Box(int(self.y * (height - tall + 1)), int(self.x * (width - wide + 1)), tall, wide)
        tall, wide = min(height, round(width * WIDEST)), min(width, round(height * WIDEST))
        return Box((height - tall) // 2, (width - wide) // 2, tall, wide)


def centre_crop(image: Image.Image, info: DataInfo) -> np.ndarray:
    """timm's evaluation, as uint8 `[C, H, W]`: scale, and cut out the centre. Only that part is computed."""
    height, width = info.scaled_size
    if info.crop_mode == "center":
        height, width = (
            max(height, image.height * width // image.width),
            max(width, image.width * height // image.height),
        )
    top, left = round((height - info.height) / 2), round((width - info.width) / 2)
    box = (
        left * image.width / width,
        top * image.height / height,
        (left + info.width) * image.width / width,
        (top + info.height) * image.height / height,
    )
    image, method = images.with_channels(image, info.channels), Image.Resampling[info.interpolation.upper()]
    return images.channels_first(image.resize((info.width, info.height), method, box))
