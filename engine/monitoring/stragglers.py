"""Naming a rank that holds the others back. All ranks' steps take equally long, so it is the one that works
the longest and waits the least."""

import platform
import statistics
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from pmoe.engine.parallel.waits import Stopwatch, timing
from pmoe.engine.runtime.world import World

WINDOW_STEPS = 50
TIMED_EVERY = 5
"""On a GPU, timing a step costs two events for each collective."""
SLOW = 0.25
"""The share of the other ranks' time by which a straggler's is longer."""


class Pace(NamedTuple):
    """Milliseconds a step."""

    data_ms: float
    compute_ms: float


class Comparison(NamedTuple):
    """Of some ranks."""

    slowest: Pace
    rank: int
    host: str
    total: Pace

    def merged(self, other: "Comparison") -> "Comparison":
        total = Pace(*(a + b for a, b in zip(self.total, other.total, strict=True)))
        return max(self, other, key=lambda each: sum(each.slowest))._replace(total=total)


class Stragglers:
    """Ranks compare their paces in the background. `say` is told on rank 0, once for each rank and cause."""

    def __init__(self, world: World, say: Callable[[str], None]) -> None:
        self.world, self.say, self.channel = world, say, world.control.for_thread("stragglers")
        self.pool = ThreadPoolExecutor(1, "pmoe-stragglers")
        self.steps, self.data_ms = 0, 0.0
        self.stopwatches: list[Stopwatch] = []
        self.named: set[tuple[int, bool]] = set()

    def stepping(self, data_ms: float) -> AbstractContextManager[None]:
        """Around each step but those that are compiled or recorded, with its wait for a batch."""
        if self.world.size == 1:
            return nullcontext()
        if self.steps == WINDOW_STEPS:
            self.pool.submit(self._compare, self.data_ms / self.steps, self.stopwatches)
            self.steps, self.data_ms, self.stopwatches = 0, 0.0, []
        self.steps, self.data_ms = self.steps + 1, self.data_ms + data_ms
        if self.steps % TIMED_EVERY:
            return nullcontext()
        self.stopwatches.append(Stopwatch(self.world.device))
        return timing(self.stopwatches[-1])

    def _compare(self, data_ms: float, stopwatches: list[Stopwatch]) -> None:
        # Batches come in bursts, so all waits count. A step that something disturbed does not.
        mine = Pace(data_ms, statistics.median(stopwatch.milliseconds() for stopwatch in stopwatches))
        found = self.channel.reduce(
            Comparison(mine, self.world.rank, platform.node(), mine), Comparison.merged
        )
        if self.world.rank == 0:
            self._name(found)

    def _name(self, found: Comparison) -> None:
        slowest = found.slowest
        others = Pace(*((a - b) / (self.world.size - 1) for a, b in zip(found.total, slowest, strict=True)))
        for_data = slowest.data_ms - others.data_ms > slowest.compute_ms - others.compute_ms
        if sum(slowest) < (1 + SLOW) * sum(others) or (found.rank, for_data) in self.named:
            return
        self.named.add((found.rank, for_data))
        if for_data:
            cause = f"waits {slowest.data_ms:,.1f} ms a step for data, and they {others.data_ms:,.1f}"
            remedy = "check its disk and its link to the data, or raise data.workers"
        else:
            cause = f"computes for {slowest.compute_ms:,.1f} ms a step, and they {others.compute_ms:,.1f}"
            remedy = "check its clocks, and what else runs there"
        self.say(f"warning: rank {found.rank} on {found.host} holds the others back: it {cause}; {remedy}")

    def close(self) -> None:
        self.pool.shutdown()
