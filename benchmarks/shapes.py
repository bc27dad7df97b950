"""The layer beside DeepSpeed's, on shapes that nothing was tuned to."""

from collections.abc import Iterator

import torch

from benchmarks.layer import cases, contenders, matmuls
from benchmarks.timing import Row, interleaved


def run(device: torch.device) -> Iterator[Row]:
    coarse, fine = cases(device).values()
    patches = 3 * coarse.patches + 4
    shapes = {
        "coarse, batch 1": coarse._replace(images=1),
        "fine, batch 1": fine._replace(images=1),
        "coarse, batch 512": coarse._replace(images=512),
        "fine, batch 512": fine._replace(images=512),
        "4 experts": coarse._replace(experts=4),
        "128 experts": fine._replace(experts=128),
        f"coarse, {patches} patches": coarse._replace(patches=patches, images=coarse.images // 4),
        f"fine, {patches} patches": fine._replace(patches=patches, images=fine.images // 4),
    }
    for name, case in shapes.items():
        works = contenders(case, device) | {"floor": matmuls(case, device)}
        yield {"case": name, **interleaved(works, device, seconds=8)}
