"""How much the loader slows a training thread that has a core of its own.

The floor is that thread beside the same loader in another process: cores may share more than the GIL.
"""

import multiprocessing
import os
import statistics
import threading
import time
from collections import defaultdict
from contextlib import closing
from typing import Any

import torch

from benchmarks.timing import Row
from pmoe.data.config import DataConfig
from pmoe.data.loading.dataset import open_dataset

OPS, ROUNDS = 100_000, 25
SETTLING_S = 0.5
"""For a loader to start, or to finish what it reads ahead."""
FORKS = multiprocessing.get_context("fork")


def _tiny_ops_ms() -> float:
    """They hold the GIL as a thread that launches a GPU's kernels does."""
    x, start = torch.ones(8), time.perf_counter()
    for _ in range(OPS):
        x = x * 1
    return 1000 * (time.perf_counter() - start)


class _Drain:
    """Takes batches as fast as they come, while `running` is set."""

    def __init__(self, config: DataConfig, batch: int, cpus: list[int], start: Any) -> None:
        self.running, self.over, self.images = FORKS.Event(), FORKS.Event(), 0
        self.task = start(target=self._run, args=(config, batch, cpus))
        self.task.start()

    def _run(self, config: DataConfig, batch: int, cpus: list[int]) -> None:
        # Of this thread, and so of the threads and processes that it starts.
        os.sched_setaffinity(0, cpus)
        data = open_dataset(config.model_copy(update={"workers": len(cpus)}), 0)
        with closing(data.train_batches(batch, range(batch), 0)) as batches:
            while self.running.wait() and not self.over.is_set():
                self.images += len(next(batches).images)

    def close(self) -> None:
        self.over.set()
        self.running.set()
        self.task.join()


def interference(config: DataConfig, batch: int, cpus: list[int]) -> Row:
    times, before = defaultdict(list), os.sched_getaffinity(0)
    with (
        closing(_Drain(config, batch, cpus[1:], FORKS.Process)) as apart,
        closing(_Drain(config, batch, cpus[1:], threading.Thread)) as ours,
    ):
        os.sched_setaffinity(0, cpus[:1])
        for _ in range(ROUNDS):
            for name, drain in (("peer", None), ("ours", ours), ("floor", apart)):
                if drain:
                    drain.running.set()
                time.sleep(SETTLING_S)
                times[f"{name}_ms"].append(_tiny_ops_ms())
                if drain:
                    drain.running.clear()
        os.sched_setaffinity(0, before)
    rate = ours.images / (ROUNDS * SETTLING_S + sum(times["ours_ms"]) / 1000)
    medians = {name: statistics.median(own) for name, own in times.items()}
    return {
        "case": "tiny ops beside the loader, against alone",
        **medians,
        "loader_images_per_s": round(rate),
    }
