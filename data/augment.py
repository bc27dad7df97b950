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
from pmoe.data.decoding import stored_pixels
from pmoe.data.info import DataInfo
from pmoe.noise import fold, uniform

CROP, FLIP, RESIZED_CROP, RANDAUGMENT, MIXUP = (fold(0xDA7A, use) for use in range(5))
CROP_TRIES = 10
QUANTILES = 4096


def to_model_size(images_BCHW: Tensor, info: DataInfo) -> Tensor:
    """From the stored size. As in timm's evaluation, they are scaled beyond it, and then cut."""
    size = math.floor(info.height / info.crop_pct), math.floor(info.width / info.crop_pct)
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
    return images.to(torch.float32, copy=True).sub_(mean).mul_(scale)


def random_crop(images_BCHW: Tensor, padding: int, seeds_B: Tensor) -> Tensor:
    count, _, height, width = images_BCHW.shape
    top_B, left_B = (uniform(seeds_B, CROP, (2,)) * (2 * padding + 1)).long().unbind(1)
    crops = F.pad(images_BCHW, (padding,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    if crops.is_cpu and not torch.compiler.is_compiling():
        # NumPy copies a line at a time where torch copies a pixel, which is five times as quick.
        return torch.from_numpy(crops.numpy()[np.arange(count), :, top_B.numpy(), left_B.numpy()])
    return crops[torch.arange(count, device=seeds_B.device), :, top_B, left_B]


def random_flip(images_BCHW: Tensor, seeds_B: Tensor) -> Tensor:
    # Whole images are picked, as `where` is slow on bytes.
    count = len(seeds_B)
    rows_B = torch.arange(count, device=seeds_B.device) + count * (uniform(seeds_B, FLIP) < 0.5)
    return torch.cat([images_BCHW, images_BCHW.flip(-1)]).index_select(0, rows_B)


def resized_crop(
    images_BCHW: Tensor, smallest: float, size: tuple[int, int], seeds_B: Tensor, mode: str = "bilinear"
) -> Tensor:
    """torchvision's distribution of boxes, but with one resampling for the batch, and no sync."""
    height, width = images_BCHW.shape[2:]
    area, ratio, x, y = uniform(seeds_B, RESIZED_CROP, (4, CROP_TRIES + 1)).unbind(1)
    area, ratio = smallest + (1 - smallest) * area, ((2 * ratio - 1) * math.log(4 / 3)).exp() * height / width
    # Sides as shares of the image's. The first try that fits is taken, and the last is the whole image.
    sides = torch.stack([area * ratio, area / ratio], -1).sqrt()
    sides[:, -1].fill_(1)
    first_B = (sides <= 1).all(-1).byte().argmax(1)
    wide_B, tall_B = sides.take_along_dim(first_B.view(-1, 1, 1), 1)[:, 0].unbind(1)

    def axis(side_B: Tensor, place_B: Tensor, count: int) -> Tensor:
        centres = (torch.arange(count, device=seeds_B.device) + 0.5) / count
        return 2 * ((place_B * (1 - side_B))[:, None] + side_B[:, None] * centres) - 1

    across, down = axis(wide_B, x[:, 0], size[1])[:, None, :], axis(tall_B, y[:, 0], size[0])[:, :, None]
    grid = torch.stack(torch.broadcast_tensors(across, down), -1)
    crops = F.grid_sample(images_BCHW.float(), grid, mode, padding_mode="border", align_corners=False)
    return crops.round_().clamp_(0, 255).byte() if images_BCHW.dtype == torch.uint8 else crops


def _beta_quantiles(alpha: float) -> Tensor:
    from scipy.special import betaincinv

    levels = (torch.arange(QUANTILES).numpy() + 0.5) / QUANTILES
    return torch.from_numpy(betaincinv(alpha, alpha, levels)).float()


def mixup(x: Tensor, own_B: Tensor) -> Tensor:
    """Blends rows 2i and 2i + 1, each keeping the share `own_B` of itself."""
    partners = x.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)
    return torch.lerp(partners, x, own_B.view(-1, *[1] * (x.ndim - 1)))


class Augment:
    def __init__(self, config: DataConfig, info: DataInfo, device: torch.device | str = "cpu") -> None:
        """Uncompiled it also takes batches that are not on `device`."""
        self.config, self.info = config, info
        self.shares = _beta_quantiles(config.mixup).to(device) if config.mixup else None
        self.randaugment = None
        if config.randaugment:
            # torchvision takes over a second to import.
            from pmoe.data.randaugment import RandAugment

            size = info.height, info.width
            self.randaugment = RandAugment(config.randaugment, config.magnitude, size, device)

    def __call__(self, images: Tensor, labels: Tensor, seeds_B: Tensor) -> tuple[Tensor, Tensor]:
        """Normalised images, and their labels. Mixup blends those too, with classes as probabilities."""
        config, info = self.config, self.info
        if config.resized_crop:
            images = resized_crop(
                images, config.resized_crop, (info.height, info.width), seeds_B, info.interpolation
            )
        if config.crop:
            images = random_crop(images, config.crop, seeds_B)
        if config.flip:
            images = random_flip(images, seeds_B)
        if self.randaugment:
            images = self.randaugment(images, seeds_B, RANDAUGMENT)
        images = normalise(images, info)
        if self.shares is None:
            return images, labels
        own_B = self.shares.to(images.device)[(uniform(seeds_B, MIXUP) * QUANTILES).long()]
        if labels.ndim == 1 and not labels.is_floating_point():
            labels = labels[:, None] == torch.arange(len(info.classes), device=labels.device)
        return mixup(images, own_B), mixup(labels.float(), own_B)
