"""ResNet-18 inference with the sparse and mixture heads, beside the dense head."""

from collections.abc import Iterator

import torch

from benchmarks.timing import Row, interleaved
from benchmarks.work import Work
from pmoe.engine.config.recipe import load_recipe
from pmoe.models.networks.build import Shape, build


def _inference(head: str, images: torch.Tensor) -> Work:
    config = load_recipe(f"cifar10-resnet18-{head}")
    network = build(config.model, config.moe, Shape(3, 32, 32, 10), 0).to(images.device).eval()
    return torch.inference_mode()(lambda: network(images))


def run(device: torch.device) -> Iterator[Row]:
    for size in (256, 1):
        images = torch.randn(size, 3, 32, 32, device=device)
        heads = {"ours": "sparse", "ours_mixture": "mixture", "peer": "dense"}
        times = interleaved({name: _inference(head, images) for name, head in heads.items()}, device)
        yield {"case": f"batch {size}", **times}
