"""From stored pixels to a model's input, for whole batches on their device.

A row's draws come from its seed alone, so no layout changes them. B images, C channels, H x W pixels.
"""

import math
from functools import cache
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from pmoe.data.config import DataConfig
from pmoe.data.crops import WIDEST, CropDraw
from pmoe.data.decoding import stored_pixels
from pmoe.data.info import DataInfo
from pmoe.data.mixing import Mix, random_erasing
from pmoe.noise import fold, uniform

CROP, FLIP, RESIZED_CROP, RANDAUGMENT = (fold(0xDA7A, use) for use in range(4))
CROP_TRIES = 10


def to_model_size(images_BCHW: Tensor, info: DataInfo) -> Tensor:
    """From the stored size. As in timm's evaluation, they are scaled beyond it, and then cut.

    Whole photos have been through that as they were decoded.
    """
    if info.whole:
        return images_BCHW
    size = info.scaled_size
    if not info.padded and images_BCHW.shape[2:] != size:
        images_BCHW = F.interpolate(images_BCHW, size, mode=info.interpolation, antialias=True).contiguous()
    tall, wide = info.height - images_BCHW.shape[2], info.width - images_BCHW.shape[3]
    if not tall and not wide:
        return images_BCHW
    # What is cut off is halved as torchvision's centre crop does it.
    top, left = (side // 2 if side > 0 else round(side / 2) for side in (tall, wide))
    return F.pad(images_BCHW, (left, wide - left, top, tall - top))


def load_image(path: str | Path, info: DataInfo) -> Tensor:
    """An image file as uint8 `[C, H, W]`, just as a model would have seen it had it been in the shards."""
    return to_model_size(torch.from_numpy(stored_pixels(path, info).copy())[None], info)[0]


def _per_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    return torch.tensor(values, device=device).view(-1, 1, 1)


# A copy to the device at each step would make the host wait for it. A compiled graph keeps its own.
_kept_per_channel = cache(torch.inference_mode(False)(_per_channel))


def normalise(images: Tensor, info: DataInfo) -> Tensor:
    """float32, by the training split's mean and std. uint8 pixels are first scaled to [0, 1]."""
    top = 255 if images.dtype == torch.uint8 else 1
    per_channel = _per_channel if torch.compiler.is_compiling() else _kept_per_channel
    mean = per_channel(tuple(top * value for value in info.mean), images.device)
    scale = per_channel(tuple(1 / (top * value) for value in info.std), images.device)
    return images.to(torch.float32, copy=True, memory_format=torch.contiguous_format).sub_(mean).mul_(scale)


def random_crop(images_BCHW: Tensor, padding: int, seeds_B: Tensor) -> Tensor:
    count, _, height, width = images_BCHW.shape
    top_B, left_B = (uniform(seeds_B, CROP, (2,)) * (2 * padding + 1)).long().unbind(1)
    crops = F.pad(images_BCHW, (padding,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    if crops.is_cpu and not torch.compiler.is_compiling():
        # NumPy copies a line at a time where torch copies a pixel, which is five times as quick.
        return torch.from_numpy(crops.numpy()[np.arange(count), :, top_B.numpy(), left_B.numpy()])
    return crops[torch.arange(count, device=seeds_B.device), :, top_B, left_B]


def _flipped(seeds_B: Tensor) -> Tensor:
    return uniform(seeds_B, FLIP) < 0.5


def random_flip(images_BCHW: Tensor, seeds_B: Tensor) -> Tensor:
    # Whole images are picked, as `where` is slow on bytes.
    count = len(seeds_B)
    rows_B = torch.arange(count, device=seeds_B.device) + count * _flipped(seeds_B)
    return torch.cat([images_BCHW, images_BCHW.flip(-1)]).index_select(0, rows_B)


def _crop_tries(seeds_B: Tensor, smallest: float) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each try's share of the area and aspect ratio, with one try to spare; and the box's place."""
    area_BT, ratio_BT, x_BT, y_BT = uniform(seeds_B, RESIZED_CROP, (4, CROP_TRIES + 1)).unbind(1)
    ratio_BT = ((2 * ratio_BT - 1) * math.log(WIDEST)).exp()
    return smallest + (1 - smallest) * area_BT, ratio_BT, x_BT[:, 0], y_BT[:, 0]


def crop_draws(seeds_B: Tensor, config: DataConfig) -> list[CropDraw]:
    """For whole photos, which are cropped and flipped as they are decoded."""
    area_BT, ratio_BT, x_B, y_B = _crop_tries(seeds_B, config.resized_crop or 1)
    fields = area_BT[:, :-1], ratio_BT[:, :-1], x_B, y_B, _flipped(seeds_B) & config.flip
    return list(map(CropDraw, *(field.tolist() for field in fields)))


def _resampling(side_B: Tensor, place_B: Tensor, inputs: int, outputs: int, mode: str) -> Tensor:
    """`[B, outputs, inputs]`: the weights of Pillow's filters, which widen as they scale down."""
    step_B11, start_B11 = (
        value.view(-1, 1, 1) * inputs for value in (side_B / outputs, place_B * (1 - side_B))
    )
    centres_BO1 = start_B11 + step_B11 * (torch.arange(outputs, device=side_B.device)[:, None] + 0.5)
    width_B11 = step_B11.clamp(min=1)
    far = ((torch.arange(inputs, device=side_B.device) + 0.5) / width_B11 - centres_BO1 / width_B11).abs_()
    if mode == "bilinear":
        weights = far.neg_().add_(1).relu_()
    else:
        inner, outer = (1.5 * far - 2.5) * far**2 + 1, -0.5 * (far - 1) * (far - 2).clamp(max=0) ** 2
        weights = torch.where(far < 1, inner, outer)
    return weights.div_(weights.sum(-1, keepdim=True))


def resized_crop(
    images_BCHW: Tensor, smallest: float, size: tuple[int, int], seeds_B: Tensor, mode: str = "bilinear"
) -> Tensor:
    """torchvision's distribution of boxes and its antialiasing, but by two products for the whole batch."""
    height, width = images_BCHW.shape[2:]
    area_BT, ratio_BT, x_B, y_B = _crop_tries(seeds_B, smallest)
    ratio_BT = ratio_BT * height / width
    # Sides as shares of the image's. The first try that fits is taken, and the last is the whole image.
    sides = torch.stack([area_BT * ratio_BT, area_BT / ratio_BT], -1).sqrt()
    sides[:, -1].fill_(1)
    first_B = (sides <= 1).all(-1).byte().argmax(1)
    wide_B, tall_B = sides.take_along_dim(first_B.view(-1, 1, 1), 1)[:, 0].unbind(1)
    across, down = (
        _resampling(wide_B, x_B, width, size[1], mode),
        _resampling(tall_B, y_B, height, size[0], mode),
    )
    crops = (down[:, None] @ images_BCHW.float()).flatten(1, 2).bmm(across.mT).unflatten(1, (-1, size[0]))
    return crops.round_().clamp_(0, 255).byte() if images_BCHW.dtype == torch.uint8 else crops


class Augment:
    def __init__(self, config: DataConfig, info: DataInfo, device: torch.device | str = "cpu") -> None:
        """Uncompiled it also takes batches that are not on `device`."""
        self.config, self.info = config, info
        self.mix = Mix(config, len(info.classes), device) if config.mixup or config.cutmix else None
        self.randaugment = None
        if config.randaugment:
            # torchvision takes over a second to import.
            from pmoe.data.randaugment import RandAugment

            size = info.height, info.width
            self.randaugment = RandAugment(config.randaugment, config.magnitude, size, device)

    def pixels(self, images: Tensor, seeds_B: Tensor) -> Tensor:
        """The part that comes before normalising."""
        config, info = self.config, self.info
        if not (info.whole and config.resized_crop):
            if config.resized_crop:
                size = info.height, info.width
                images = resized_crop(images, config.resized_crop, size, seeds_B, info.interpolation)
            if config.crop:
                images = random_crop(images, config.crop, seeds_B)
            if config.flip:
                images = random_flip(images, seeds_B)
        return self.randaugment(images, seeds_B, RANDAUGMENT) if self.randaugment else images

    def __call__(self, images: Tensor, labels: Tensor, seeds_B: Tensor) -> tuple[Tensor, Tensor]:
        """Normalised images, and their labels. Mixing blends those too, with classes as probabilities."""
        images = normalise(self.pixels(images, seeds_B), self.info)
        if self.config.erase:
            images = random_erasing(images, self.config.erase, seeds_B)
        return self.mix(images, labels, seeds_B) if self.mix else (images, labels)
