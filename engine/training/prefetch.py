"""Batches on their way to the device, one step ahead."""

import torch

from pmoe.data.loading.dataset import Batch
from pmoe.engine.parallel.transport import side_stream


class Prefetcher:
    """Holds the next batch. On a GPU that is copied on a stream of its own, while a step runs."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.upcoming: Batch | None = None

    def advance(self, batch: Batch | None) -> Batch | None:
        """Takes a batch, and gives the one before it, ready for the device's current stream."""
        ready, self.upcoming = self.upcoming, batch
        if self.device.type == "cuda":
            copying, computing = side_stream(self.device, "batches"), torch.cuda.current_stream(self.device)
            computing.wait_stream(copying)
            for field in ready or ():
                field.record_stream(computing)
            with torch.cuda.stream(copying):
                self.upcoming = batch and batch.to(self.device)
        return ready
