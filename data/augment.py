"""From stored pixels to a model's input, for whole batches on their device.

A row's draws come from its key alone, so no layout changes them. B images, C channels, H x W pixels.
"""

from functools import cache
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from pmoe.data.config import DataConfig
from pmoe.data.images import pixels, refuse_large
from pmoe.data.info import DataInfo
from pmoe.errors import UserError
from pmoe.noise import fold, uniform

CROP, FLIP, RESIZED_CROP, RANDAUGMENT, MIXUP = (fold(0xDA7A, use) for use in range(5))


def to_model_size(images_BCHW: Tensor, info: DataInfo) -> Tensor:
    tall, wide = info.height - images_BCHW.shape[2], info.width - images_BCHW.shape[3]
    if not tall and not wide:
        return images_BCHW
    if info.padded:
        return F.pad(images_BCHW, (wide // 2, wide - wide // 2, tall // 2, tall - tall // 2))
    return F.interpolate(images_BCHW, (info.height, info.width), mode="bilinear", antialias=True).contiguous()


def load_image(path: str | Path, info: DataInfo) -> Tensor:
    """An image file as uint8 `[C, H, W]`, just as a model would have seen it had it been in the shards."""
    try:
        refuse_large(Path(path).stat().st_size, str(path))
        data = Path(path).read_bytes()
    except OSError as error:
        raise UserError(f"cannot read {path} ({error.strerror}); give the path of an image file") from None
    stored = pixels(data, str(path), (info.channels, *(info.stored_size or (info.height, info.width))))
    return to_model_size(torch.from_numpy(stored.copy())[None], info)[0]


@cache
def _per_channel(values: tuple[float, ...], device: torch.device) -> Tensor:
    # Kept, because a copy to the device at each step would make the host wait for it.
    with torch.inference_mode(False):
        return torch.tensor(values, device=device).view(-1, 1, 1)


def normalise(images: Tensor, info: DataInfo) -> Tensor:
    """float32, by the training split's mean and std. uint8 pixels are first scaled to [0, 1]."""
    top = 255 if images.dtype == torch.uint8 else 1
    mean = _per_channel(tuple(top * value for value in info.mean), images.device)
    scale = _per_channel(tuple(1 / (top * value) for value in info.std), images.device)
    return images.to(torch.float32, copy=True).sub_(mean).mul_(scale)


def random_crop(images_BCHW: Tensor, padding: int, keys_B: Tensor) -> Tensor:
    count, _, height, width = images_BCHW.shape
    top_B, left_B = (uniform(keys_B, CROP, (2,)) * (2 * padding + 1)).long().unbind(1)
    crops = F.pad(images_BCHW, (padding,) * 4).unfold(2, height, 1).unfold(3, width, 1)
    return crops[torch.arange(count, device=keys_B.device), :, top_B, left_B]


def random_flip(images_BCHW: Tensor, keys_B: Tensor) -> Tensor:
    return torch.where(uniform(keys_B, FLIP, (1, 1, 1)) < 0.5, images_BCHW.flip(-1), images_BCHW)


class Augment:
    def __init__(self, config: DataConfig, info: DataInfo) -> None:
        self.config, self.info = config, info

    def __call__(self, images: Tensor, labels: Tensor, keys_B: Tensor) -> tuple[Tensor, Tensor]:
        """Normalised images, and targets for `cross_entropy`: the labels, or probabilities with mixup."""
        config = self.config
        if config.crop:
            images = random_crop(images, config.crop, keys_B)
        if config.flip:
            images = random_flip(images, keys_B)
        return normalise(images, self.info), labels
