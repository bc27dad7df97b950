"""Batches on their way to the device, a few steps ahead."""

from collections import deque
from collections.abc import Iterator

import torch

from pmoe.data.loading.dataset import Batch
from pmoe.engine.parallel.transport import side_stream

BATCHES_AHEAD = 3
"""A rank whose download is given up must still take the two steps that the others may have begun."""


class Prefetcher:
    """On a GPU the copies have a stream of their own, and the host stays within a step of the device."""

    def __init__(self, batches: Iterator[Batch], device: torch.device) -> None:
        self.batches, self.device = batches, device
        self.upcoming: deque[tuple[Batch, torch.cuda.Event | None]] = deque()
        self.earlier_steps: torch.cuda.Event | None = None

    def fetch(self) -> None:
        """Adds a batch, if there is one."""
        if (batch := next(self.batches, None)) is None:
            return
        if self.device.type != "cuda":
            self.upcoming.append((batch, None))
            return
        with torch.cuda.stream(copying := side_stream(self.device, "batches")):
            self.upcoming.append((batch.to(self.device), copying.record_event()))

    def take(self) -> Batch:
        """The oldest batch, ready for the device's current stream."""
        batch, copied = self.upcoming.popleft()
        if copied:
            computing = torch.cuda.current_stream(self.device)
            self.earlier_steps = computing.record_event()
            computing.wait_event(copied)
            for field in batch:
                field.record_stream(computing)
        return batch

    def wait_for_earlier_steps(self) -> None:
        """Those before the last batch's, which keeps the device busy meanwhile."""
        if self.earlier_steps:
            self.earlier_steps.synchronize()
