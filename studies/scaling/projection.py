"""A scaling study's series on ranks that are not at hand, by the cost model of `pmoe plan`."""

import math
from collections.abc import Sequence
from pathlib import Path

from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.config.layout import micro_batch
from pmoe.engine.monitoring.profiling import PHASES
from pmoe.engine.parallel.planning.cost import CostModel
from pmoe.engine.parallel.planning.hardware import Hardware
from pmoe.engine.parallel.planning.traffic import Layout
from pmoe.engine.training.layouts import update_of, workload_of
from pmoe.studies.scaling.points import ScalingPoint
from pmoe.studies.tables import Row

RANKS = [2**power for power in range(11)]


def of_study(points: Sequence[ScalingPoint], out: Path, node_ranks: int, hardware: Hardware) -> list[Row]:
    """Weak scaling of each series to 1,024 ranks, from its measured point with the fewest ranks.

    With `hardware.tflops` at 0, that point gives the rate. It is that of a whole step, the update included.
    """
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
        workload = workload_of(config, info, micro_batch(config, point.ranks), hardware.device_type)
        flops = workload.flops * config.train.accumulate
        tflops = hardware.tflops or flops / (computing * result["step_ms"] * 1e9)
        rates = hardware._replace(tflops=tflops, memory_gb_per_s=math.inf)
        for ranks in RANKS:
            layout = Layout(ranks, math.gcd(ranks, node_ranks), math.gcd(point.spread, ranks))
            cost = CostModel(workload, layout, rates, update_of(config)).cost()
            rows.append(
                {
                    "kind": "projection",
                    "series": series,
                    "tflops": tflops,
                    "ranks": ranks,
                    "expert_ranks": layout.expert_ranks,
                    "images_per_s": 1000 * images * ranks / cost.step_ms,
                    "efficiency": cost.compute_ms / cost.step_ms,
                    "step_ms": cost.step_ms,
                    "compute_ms": cost.compute_ms,
                    "all_to_all_ms": cost.all_to_all_ms,
                    "gradient_reduction_ms": cost.gradient_reduction_ms,
                }
            )
    return rows
