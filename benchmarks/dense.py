"""A training step of WRN-pMoE beside the dense WRN's, which turns a study's steps into time."""

from collections.abc import Iterator

import torch

from benchmarks.timing import Row, interleaved
from benchmarks.work import TrainingStep, Work, random_images
from pmoe.engine.config.recipe import load_recipe

WIDTHS = {"cpu": [2], "cuda": [4, 10]}
SIDE = 64


def _step(recipe: str, width: int) -> Work:
    config = load_recipe(recipe, [f"model.width={width}", "train.steps=100000", "data.task=classes"])
    return TrainingStep(config, random_images(config, SIDE))


def run(device: torch.device) -> Iterator[Row]:
    for width in WIDTHS[device.type]:
        steps = {"ours": _step("celeba-smiling-wrn-pmoe", width), "peer": _step("celeba-smiling-wrn", width)}
        yield {"case": f"celeba, width {width}", **interleaved(steps, device)}
