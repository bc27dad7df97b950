"""Mixup, CutMix and random erasing, of normalised images. B images, C channels, H x W pixels.

torchvision's and timm's draw from a global generator. These have their distributions, from each row's seed.
"""

import math

import torch
from torch import Tensor

from pmoe.data.config import DataConfig
from pmoe.noise import fold, normal, uniform

MIXUP, CUTMIX, ERASE, ERASE_BOX, ERASE_NOISE = (fold(0xDA7A, use) for use in range(4, 9))
QUANTILES = 4096
ERASED_AREA, ERASED_RATIO, ERASE_TRIES = (0.02, 1 / 3), 0.3, 10


def _beta_quantiles(alpha: float) -> Tensor:
    from scipy.special import betaincinv

    levels = (torch.arange(QUANTILES).numpy() + 0.5) / QUANTILES
    return torch.from_numpy(betaincinv(alpha, alpha, levels)).float()


def _partners(x: Tensor) -> Tensor:
    """Rows 2i and 2i + 1 change places."""
    return x.unflatten(0, (-1, 2)).flip(1).flatten(0, 1)


def mixup(x: Tensor, own_B: Tensor) -> Tensor:
    """Blends partners, each keeping the share `own_B` of itself."""
    return torch.lerp(_partners(x), x, own_B.view(-1, *[1] * (x.ndim - 1)))


def _between(start_B: Tensor, stop_B: Tensor, count: int) -> Tensor:
    places = torch.arange(count, device=start_B.device)
    return (start_B[:, None] <= places) & (places < stop_B[:, None])


def cutmix_boxes(own_B: Tensor, y_B: Tensor, x_B: Tensor, height: int, width: int) -> Tensor:
    """`[B, 1, H, W]`: where the partner shows. The edges may cut it below the share `1 - own_B`."""

    def along(place_B: Tensor, count: int) -> Tensor:
        centre_B, half_B = (place_B * count).long(), ((1 - own_B).sqrt() * count / 2).long()
        return _between(centre_B - half_B, centre_B + half_B, count)

    return along(y_B, height)[:, None, :, None] & along(x_B, width)[:, None, None, :]


class Mix:
    """Mixup (Zhang et al. 2018), CutMix (Yun et al. 2019), or for each row either."""

    def __init__(self, config: DataConfig, classes: int, device: torch.device | str) -> None:
        self.classes = classes
        self.mixup_shares = _beta_quantiles(config.mixup).to(device) if config.mixup else None
        self.cutmix_shares = _beta_quantiles(config.cutmix).to(device) if config.cutmix else None

    def __call__(self, images_BCHW: Tensor, labels: Tensor, seeds_B: Tensor) -> tuple[Tensor, Tensor]:
        level_B = (uniform(seeds_B, MIXUP) * QUANTILES).long()
        if self.mixup_shares is not None:
            own_B = self.mixup_shares.to(seeds_B.device)[level_B]
            mixed = mixup(images_BCHW, own_B)
        if self.cutmix_shares is not None:
            choice_B, y_B, x_B = uniform(seeds_B, CUTMIX, (3,)).unbind(1)
            box = cutmix_boxes(
                self.cutmix_shares.to(seeds_B.device)[level_B], y_B, x_B, *images_BCHW.shape[2:]
            )
            pasted, left_B = _partners(images_BCHW).where(box, images_BCHW), 1 - box.float().mean((1, 2, 3))
            if self.mixup_shares is None:
                mixed, own_B = pasted, left_B
            else:
                cut_B = choice_B < 0.5
                mixed, own_B = pasted.where(cut_B.view(-1, 1, 1, 1), mixed), left_B.where(cut_B, own_B)
        if labels.ndim == 1 and not labels.is_floating_point():
            labels = labels[:, None] == torch.arange(self.classes, device=labels.device)
        return mixed, mixup(labels.float(), own_B)


def random_erasing(images_BCHW: Tensor, chance: float, seeds_B: Tensor) -> Tensor:
    """Zhong et al. 2020, in timm's `pixel` mode: the first box that fits is filled with normal noise."""
    height, width = images_BCHW.shape[2:]
    area_BT, ratio_BT, y_BT, x_BT = uniform(seeds_B, ERASE_BOX, (4, ERASE_TRIES)).unbind(1)
    least, most = ERASED_AREA
    area_BT = (least + (most - least) * area_BT) * height * width
    ratio_BT = ((2 * ratio_BT - 1) * math.log(ERASED_RATIO)).exp()
    tall_BT, wide_BT = (area_BT * ratio_BT).sqrt().round(), (area_BT / ratio_BT).sqrt().round()
    fits_BT = (tall_BT < height) & (wide_BT < width)
    first_B1 = fits_BT.byte().argmax(1, keepdim=True)

    def along(side_BT: Tensor, place_B: Tensor, count: int) -> Tensor:
        side_B = side_BT.gather(1, first_B1)[:, 0]
        start_B = (place_B * (count - side_B + 1)).floor()
        return _between(start_B, start_B + side_B, count)

    erased_B = fits_BT.any(1) & (uniform(seeds_B, ERASE) < chance)
    rows_BH, columns_BW = (
        along(tall_BT, y_BT[:, 0], height) & erased_B[:, None],
        along(wide_BT, x_BT[:, 0], width),
    )
    box = rows_BH[:, None, :, None] & columns_BW[:, None, None, :]
    return normal(seeds_B, ERASE_NOISE, images_BCHW.shape[1:]).where(box, images_BCHW)
