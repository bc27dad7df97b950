"""A step's time on ranks that are not at hand, from counted FLOPs and bytes and given link speeds.

It adds computing, all-to-all and a ring all-reduce. It knows no overlap, latency or stragglers.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.monitoring.profiling import PHASES
from pmoe.engine.training.flops import Costs, count
from pmoe.studies.scaling.points import ScalingPoint
from pmoe.studies.tables import Row

RANKS = [2**power for power in range(11)]


class Cluster(NamedTuple):
    tflops: float
    """What one rank sustains over a whole step; 0 for what a study measured."""
    node_ranks: int
    node_gbit: float
    """Each rank's speed to the others of its node, in each direction."""
    link_gbit: float
    """The same to other nodes."""


def reduced_bytes(size: int, ranks: int) -> float:
    """What each rank sends in a ring all-reduce."""
    return 2 * size * (ranks - 1) / ranks


def project(costs: Costs, images: int, ranks: int, expert_ranks: int, cluster: Cluster) -> Row:
    """For `images` on each rank."""
    near_ms, far_ms = (8 / (gbit * 1e6) for gbit in (cluster.node_gbit, cluster.link_gbit))
    near = (min(expert_ranks, cluster.node_ranks) - 1) / max(expert_ranks - 1, 1)
    gradients = reduced_bytes(costs.dense_bytes, ranks) + reduced_bytes(
        costs.expert_bytes, ranks // expert_ranks
    )
    parts = {
        "compute_ms": costs.flops / (cluster.tflops * 1e9),
        "all_to_all_ms": costs.all_to_all_bytes * max(near * near_ms, (1 - near) * far_ms),
        "gradient_reduction_ms": gradients * (near_ms if ranks <= cluster.node_ranks else far_ms),
    }
    step_ms = sum(parts.values())
    return {
        "ranks": ranks,
        "expert_ranks": expert_ranks,
        "images_per_s": 1000 * images * ranks / step_ms,
        "efficiency": parts["compute_ms"] / step_ms,
        "step_ms": step_ms,
        **parts,
    }


def of_study(points: Sequence[ScalingPoint], out: Path, cluster: Cluster) -> list[Row]:
    """Weak scaling of each series to 1,024 ranks, from its measured point with the fewest ranks."""
    firsts: dict[str, tuple[ScalingPoint, Row]] = {}
    for point in points:
        if point.mode == "weak" and (result := point.result(out)):
            firsts.setdefault(point.series, (point, result))
    rows = []
    for series, (point, result) in firsts.items():
        config = point.config.model_copy(
            update={"train": point.config.train.model_copy(update={"precision": result["precision"]})}
        )
        info, images = open_dataset(config.data, config.run.seed).info, config.train.batch_size // point.ranks
        waiting_ms = (result["all_to_all_ms"] + result["gradient_reduction_ms"]) * (point.ranks > 1)
        computing = 1 - waiting_ms / sum(result[f"{phase}_ms"] for phase in PHASES)
        sizes = {math.gcd(point.spread, ranks) for ranks in RANKS}
        costs = {size: count(config, info, images, size) for size in sizes}
        tflops = cluster.tflops or costs[1].flops / (computing * result["step_ms"] * 1e9)
        for ranks in RANKS:
            size = math.gcd(point.spread, ranks)
            row = project(costs[size], images, ranks, size, cluster._replace(tflops=tflops))
            rows.append({"kind": "projection", "series": series, "tflops": tflops} | row)
    return rows
