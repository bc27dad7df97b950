"""The layer beside DeepSpeed's, on shapes that nothing was tuned to."""

from collections.abc import Iterator

import torch

from benchmarks.layer import CASES, contenders, matmuls
from benchmarks.timing import Row, interleaved

COARSE, FINE = CASES["coarse"], CASES["fine"]
SHAPES = {
    "coarse, batch 1": COARSE._replace(images=1),
    "fine, batch 1": FINE._replace(images=1),
    "coarse, batch 512": COARSE._replace(images=512),
    "fine, batch 512": FINE._replace(images=512),
    "4 experts": COARSE._replace(experts=4),
    "128 experts": FINE._replace(experts=128),
    "coarse, 196 patches": COARSE._replace(patches=196, images=16),
    "fine, 196 patches": FINE._replace(patches=196, images=16),
}


def run(device: torch.device) -> Iterator[Row]:
    for name, case in SHAPES.items():
        works = contenders(case, device) | {"floor": matmuls(case, device)}
        yield {"case": name, **interleaved(works, device, seconds=8)}
