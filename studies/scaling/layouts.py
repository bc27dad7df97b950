"""Every layout of a recipe on a cluster that is not at hand, by the cost model that a job chooses with."""

import math
from typing import NamedTuple

from pmoe.data.info import DataInfo
from pmoe.engine.config.layout import micro_batch
from pmoe.engine.config.schedule import Schedule
from pmoe.engine.config.sections import Config
from pmoe.engine.parallel.planning.cost import Cost, best, costs
from pmoe.engine.parallel.planning.hardware import Hardware
from pmoe.engine.parallel.planning.workload import Workload
from pmoe.engine.training.layouts import update_of, workload_of
from pmoe.studies.tables import Row


class Job(NamedTuple):
    config: Config
    """With its precision set."""
    info: DataInfo
    train_images: int
    nodes: int
    node_ranks: int

    @property
    def ranks(self) -> int:
        return self.nodes * self.node_ranks

    @property
    def steps(self) -> int:
        return Schedule(self.config, self.train_images).steps

    def workload(self, device_type: str) -> Workload:
        return workload_of(self.config, self.info, micro_batch(self.config, self.ranks), device_type)


def fitted(hardware: Hardware, job: Job, step_ms: float) -> Hardware:
    """With the rate of computing at which one rank alone takes `step_ms` over its share of the batch."""
    workload, update = job.workload(hardware.device_type), update_of(job.config)
    updating_ms, at_one_tflops_ms = (
        costs(workload, 1, 1, hardware._replace(tflops=tflops), update)[0].step_ms for tflops in (math.inf, 1)
    )
    # A tiny model's weights stay in the cache, where the update is faster than the model has it.
    return hardware._replace(
        tflops=(at_one_tflops_ms - updating_ms) / max(step_ms - updating_ms, step_ms / 4)
    )


def table(job: Job, workload: Workload, hardware: Hardware) -> list[Row]:
    """Memory and bytes are one rank's."""
    layouts = costs(workload, job.ranks, job.node_ranks, hardware, update_of(job.config))
    hours = "gpu_hours" if hardware.device_type == "cuda" else "rank_hours"

    def verdict(cost: Cost) -> str:
        return "does not fit" if not cost.fits else "best" if cost is best(layouts) else ""

    return [
        {
            **{name: value for name, value in cost._asdict().items() if not name.endswith(("fits", "_ms"))},
            "step_ms": cost.step_ms,
            "waiting_ms": cost.step_ms - cost.compute_ms,
            hours: job.ranks * job.steps * cost.step_ms / 3.6e6,
            "verdict": verdict(cost),
        }
        for cost in layouts
    ]
