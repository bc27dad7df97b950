"""ViT-MoE steps at three link rates: `ours_ms` is measured, and `peer_ms` projected."""

from collections.abc import Iterator

import torch

from benchmarks.layer import CASES
from benchmarks.timing import Row, interleaved
from benchmarks.vit import recipe
from benchmarks.wire import across_link
from benchmarks.work import joined, random_images, training_step
from pmoe.engine.training.flops import count
from pmoe.studies.scaling.projection import Cluster, project

MBITS = (100, 400, 1600)
CASE = CASES["coarse"]._replace(images=32)


def run(device: torch.device) -> Iterator[Row]:
    config = recipe(CASE, "model.depth=4")
    dataset = random_images(config, 32)
    step_ms = interleaved({"step": training_step(config, dataset)}, device)["step_ms"]
    if joined().size > 1:
        yield {"case": "over the link", "ours_ms": step_ms, "peer_ms": step_ms}
        return
    # One rank's step gives the rate of computing; nothing is fitted to the links.
    tflops = count(config, dataset.info, CASE.images).flops / (step_ms * 1e9)
    for mbit in MBITS:
        (measured,) = across_link("projection", mbit)
        cluster = Cluster(tflops, 1, mbit / 1000, mbit / 1000)
        projected_ms = project(count(config, dataset.info, CASE.images, 2), CASE.images, 2, 2, cluster)[
            "step_ms"
        ]
        error = projected_ms / measured["ours_ms"] - 1
        yield {
            "case": f"{mbit} Mbit/s",
            "ours_ms": measured["ours_ms"],
            "peer_ms": projected_ms,
            "error": error,
        }
