"""The bytes that cross between 2 nodes of 4 ranks, with 64 small experts over all 8, as the interface counts.

The peer is DeepSpeed-MoE on the same layout, with bf16 on the wire.
"""

from collections.abc import Iterator

import psutil
import torch

from benchmarks.layer import CASES
from benchmarks.peers import Tuning, deepspeed_step
from benchmarks.timing import Row, timed
from benchmarks.vit import images_for, recipe
from benchmarks.wire import across_link
from benchmarks.work import TrainingStep, Work, joined
from pmoe.engine.checkpoints.checkpoint import shape_of


def _sent_mb() -> float:
    joined().control.gather(None)
    return psutil.net_io_counters(pernic=True)["wire"].bytes_sent / 1e6


def run(device: torch.device) -> Iterator[Row]:
    if joined().size == 1:
        yield from across_link("traffic", 200, node_ranks=4)
        return
    case = CASES["fine"]
    config = recipe(case, "model.depth=4", "train.precision=bf16", "parallel.expert_ranks=8")
    dataset = images_for(config, case)
    row: Row = {"case": "many small, 2 x 4 ranks"}
    steps: dict[str, Work] = {
        "ours": TrainingStep(config, dataset),
        "peer": deepspeed_step(config, shape_of(dataset.info), case, Tuning(8, bf16_wire=True)),
    }
    for name, step in steps.items():
        step()
        before = _sent_mb()
        row |= {f"{name}_ms": 1000 * timed(step, device), f"{name}_mb": _sent_mb() - before}
    yield row
