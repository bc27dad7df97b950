"""Interleaved timing, and the rows that a suite gives."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from pmoe.engine.parallel.planning.hardware import slowest

Row = dict[str, Any]
"""A unique `case`, `ours_ms`, `peer_ms` and, where there is one, `floor_ms`; and any other figures."""
GPU_CALLS = 10
"""Timed together, so that the host runs ahead of the device as it does in training."""


def users_environment() -> dict[str, str]:
    """For a command that is timed whole: without the settings that this process made as it joined its job."""
    return {name: value for name, value in os.environ.items() if name not in ("DS_ACCELERATOR", "LOCAL_RANK")}


def timed(work: Callable[[], object], device: torch.device) -> float:
    """The slowest rank's seconds for one call."""
    calls = GPU_CALLS if device.type == "cuda" else 1
    slowest(0.0, device)
    start = time.perf_counter()
    for _ in range(calls):
        work()
    if device.type == "cuda":
        torch.cuda.synchronize()
    return slowest((time.perf_counter() - start) / calls, device)


def interleaved(
    contenders: Mapping[str, Callable[[], object]], device: torch.device, seconds: float = 3, rounds: int = 5
) -> dict[str, float]:
    """Each contender's median milliseconds, as `NAME_ms`. They take turns, so that drift hits all alike.

    After a round of warm-up it runs at least `rounds` more, and more again to fill `seconds`.
    """
    times: dict[str, list[float]] = {name: [] for name in contenders}

    def one_round() -> float:
        start = time.perf_counter()
        for name, contender in contenders.items():
            times[name].append(timed(contender, device))
        return slowest(time.perf_counter() - start, device)

    one_round()
    for _ in range(max(rounds, min(200, int(seconds / one_round()))) - 1):
        one_round()
    return {f"{name}_ms": 1000 * statistics.median(taken[1:]) for name, taken in times.items()}
