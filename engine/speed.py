"""How fast the steps since the last report went."""

import time
from collections.abc import Iterator

from torch.profiler import record_function

from pmoe.data.dataset import Batch
from pmoe.engine.metrics import Metrics
from pmoe.engine.trainer import Trainer


class Speedometer:
    """Counts fetching and training only. A step ends in a sync, so the host's clock serves on a GPU too."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.steps, self.seconds, self.waited = 0, 0.0, 0.0

    def step(self, batches: Iterator[Batch], report: bool) -> Metrics:
        start = time.perf_counter()
        with record_function("pmoe.data"):
            batch = next(batches)
        self.waited += time.perf_counter() - start
        metrics = self.trainer.step(batch, report)
        self.seconds += time.perf_counter() - start
        self.steps += 1
        if report:
            metrics["perf/images_per_s"] = self.trainer.config.train.batch_size * self.steps / self.seconds
            metrics["perf/step_ms"] = 1000 * self.seconds / self.steps
            metrics["perf/data_wait_ms"] = 1000 * self.waited / self.steps
            self.steps, self.seconds, self.waited = 0, 0.0, 0.0
        return metrics
