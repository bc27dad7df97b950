"""Threads that read some steps ahead of the one that trains."""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from pmoe.errors import UserError


class StepRange(NamedTuple):
    """Some steps' rows, which are read at once: that makes for long reads and little Python."""

    ids: np.ndarray
    """`[steps, rows]`."""
    first_step: int | None = None
    """None in evaluation."""


def in_step_ranges(
    windows: Iterable[np.ndarray], first_step: int | None, steps: int | None
) -> Iterator[StepRange]:
    """Each of at most that many steps."""
    for ids in windows:
        for part in np.split(ids, range(steps, len(ids), steps)) if steps else [ids]:
            yield StepRange(part, first_step)
            first_step = None if first_step is None else first_step + len(part)


def loaded_ahead[Batch](
    load: Callable[[StepRange], list[Batch]], ranges: Iterable[StepRange], workers: int
) -> Iterator[Batch]:
    """Threads suffice, as they wait for decoders or make a few long calls that release the GIL."""
    if not workers:
        for steps in ranges:
            yield from load(steps)
        return
    pool = ThreadPoolExecutor(workers, "pmoe-data")
    pending: deque[Future[list[Batch]]] = deque()
    try:
        for steps in ranges:
            pending.append(pool.submit(load, steps))
            if len(pending) > workers:
                yield from pending.popleft().result()
        while pending:
            yield from pending.popleft().result()
    finally:
        # A fault is reported at once, not after the other threads have used up their retries.
        pool.shutdown(wait=not isinstance(sys.exception(), UserError), cancel_futures=True)
