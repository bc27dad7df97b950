"""How fast the steps since the last report went."""

import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.profiler import record_function

from pmoe.engine.monitoring.metrics import Metrics

# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first name that matches counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


def peak_tflops(device: torch.device, precision: str | None) -> float | None:
    if device.type != "cuda" or precision != "bf16":
        return None
    return next((peak for name, peak in PEAKS.items() if name in torch.cuda.get_device_name()), None)


class Speedometer:
    """Counts fetching and training only. A report follows a sync, so the host's clock serves on a GPU too."""

    def __init__(self, batch_size: int, peak_images_per_s: float | None) -> None:
        self.batch_size, self.peak_images_per_s = batch_size, peak_images_per_s
        self.steps, self.seconds, self.waited = 0, 0.0, 0.0
        self.waits: deque[float] = deque()
        """For the batches that have been fetched ahead. Each counts in its own step."""

    @contextmanager
    def fetching(self) -> Iterator[None]:
        start = time.perf_counter()
        with record_function("pmoe.data"):
            yield
        self.waits.append(time.perf_counter() - start)

    @contextmanager
    def stepping(self) -> Iterator[float]:
        """Gives the milliseconds that were spent on fetching the step's batch."""
        start, waited = time.perf_counter(), self.waits.popleft()
        yield 1000 * waited
        self.waited += waited
        self.seconds += waited + time.perf_counter() - start
        self.steps += 1

    @contextmanager
    def catching_up(self) -> Iterator[None]:
        """While the host waits for steps that the device has yet to finish."""
        start = time.perf_counter()
        yield
        self.seconds += time.perf_counter() - start

    def report(self) -> Metrics:
        metrics = {
            "perf/images_per_s": self.batch_size * self.steps / self.seconds,
            "perf/step_ms": 1000 * self.seconds / self.steps,
            "perf/data_wait_ms": 1000 * self.waited / self.steps,
        }
        if self.peak_images_per_s:
            metrics["perf/mfu"] = metrics["perf/images_per_s"] / self.peak_images_per_s
        self.steps, self.seconds, self.waited = 0, 0.0, 0.0
        return metrics
