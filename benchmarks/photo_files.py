"""JPEG files for the suites that read photos."""

from pathlib import Path

import torch
from PIL import Image


def _synthetic(folder: Path) -> list[Path]:
    """Of ImageNet's usual size, with detail at every scale, so that there is something to decode."""
    generator, paths = torch.Generator().manual_seed(0), [folder / f"{number}.jpg" for number in range(100)]
    for path in paths:
        layers = (torch.randn(1, 3, side, side, generator=generator) / side**0.3 for side in (4, 16, 64, 256))
        pixels = torch.cat(
            [torch.nn.functional.interpolate(each, (375, 500), mode="bilinear") for each in layers]
        )
        photo = (128 + 70 * pixels.sum(0)).clamp(0, 255).byte().permute(1, 2, 0)
        Image.fromarray(photo.numpy()).save(path, quality=92)
    return paths


def photos_in(given: Path | None, scratch: Path) -> list[Path]:
    """Those under a folder, or else synthetic ones."""
    if given is None:
        return _synthetic(scratch)
    return sorted(path.absolute() for path in given.rglob("*") if path.suffix.lower() in (".jpg", ".jpeg"))


def in_two_classes(folder: Path, photos: list[Path], count: int) -> Path:
    """Links to them, each as often as it takes to make `count`."""
    for number in range(count):
        link = folder / str(number % 2) / f"{number}.jpg"
        link.parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(photos[number % len(photos)])
    return folder
