"""How fast the steps since the last report went, and a trace of one step on request."""

import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.profiler import record_function

from pmoe.data.loading.dataset import Batch
from pmoe.engine.monitoring.metrics import Metrics
from pmoe.engine.monitoring.profiling import profiler
from pmoe.engine.training.flops import flops_per_image
from pmoe.engine.training.trainer import Trainer

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name that matches counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def _peak_tflops(trainer: Trainer) -> float | None:
    config = trainer.config
    # A user's own network might not run on the meta device, where FLOPs are counted.
    known = (
        trainer.world.device.type == "cuda"
        and config.train.precision == "bf16"
        and ":" not in config.model.kind
    )
    if config.log.peak_tflops or not known:
        return config.log.peak_tflops
    return next((peak for name, peak in PEAKS.items() if name in torch.cuda.get_device_name()), None)


class Speedometer:
    """Counts fetching and training only. A step ends in a sync, so the host's clock serves on a GPU too."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer, self.config = trainer, trainer.config
        self.steps, self.seconds, self.waited = 0, 0.0, 0.0
        self.waits: deque[float] = deque()
        """For the batches that have been fetched ahead. Each counts in its own step."""
        peak = _peak_tflops(trainer)
        self.peak_images_per_s = peak and peak * 1e12 * trainer.world.size / flops_per_image(
            self.config, trainer.info
        )

    def fetch(self, batches: Iterator[Batch]) -> Batch:
        start = time.perf_counter()
        with record_function("pmoe.data"):
            batch = next(batches)
        self.waits.append(time.perf_counter() - start)
        return batch

    def step(self, batch: Batch, report: bool) -> Metrics:
        world = self.trainer.world
        if self.trainer.steps_done + 1 != self.config.log.profile or world.rank > 0:
            return self._step(batch, report)
        with profiler(world.device) as trace:
            metrics = self._step(batch, report)
        trace.export_chrome_trace(str(Path(self.config.run.dir).expanduser() / "trace.json"))
        return metrics

    def _step(self, batch: Batch, report: bool) -> Metrics:
        start = time.perf_counter()
        metrics = self.trainer.step(batch, report)
        self.waited += (waited := self.waits.popleft())
        self.seconds += waited + time.perf_counter() - start
        self.steps += 1
        if report:
            metrics["perf/images_per_s"] = self.config.train.batch_size * self.steps / self.seconds
            metrics["perf/step_ms"] = 1000 * self.seconds / self.steps
            metrics["perf/data_wait_ms"] = 1000 * self.waited / self.steps
            if self.peak_images_per_s:
                metrics["perf/mfu"] = metrics["perf/images_per_s"] / self.peak_images_per_s
            self.steps, self.seconds, self.waited = 0, 0.0, 0.0
        return metrics
