"""How much of a step a rank spends on its own work, and not waiting for others."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


class Stopwatch:
    """On a GPU it reads the device's clock, as the host only queues work."""

    def __init__(self, device: torch.device) -> None:
        self.is_cuda = device.type == "cuda"
        self.marks: list[Any] = []
        """In turn, where work starts and where it stops."""

    def mark(self) -> None:
        if self.is_cuda:
            self.marks.append(torch.cuda.current_stream().record_event(torch.cuda.Event(enable_timing=True)))
        else:
            self.marks.append(time.perf_counter())

    def milliseconds(self) -> float:
        """It waits until the device has passed the last mark."""
        spans = zip(self.marks[::2], self.marks[1::2], strict=True)
        if not self.is_cuda:
            return 1000 * sum(stop - start for start, stop in spans)
        self.marks[-1].synchronize()
        return sum(start.elapsed_time(stop) for start, stop in spans)


# Not a context variable, as on a GPU backward runs in another thread.
_running: list[Stopwatch] = []


@contextmanager
def timing(stopwatch: Stopwatch) -> Iterator[None]:
    stopwatch.mark()
    _running.append(stopwatch)
    try:
        yield
    finally:
        _running.pop().mark()


@contextmanager
def waiting() -> Iterator[None]:
    """Around a wait for other ranks."""
    for stopwatch in _running:
        stopwatch.mark()
    yield
    for stopwatch in _running:
        stopwatch.mark()
