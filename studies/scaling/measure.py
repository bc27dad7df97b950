"""Measuring points of a scaling study, on the ranks of this job."""

import ctypes
import gc
import json
import platform
import re
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path

import torch
from torch.profiler import record_function

from pmoe import folders
from pmoe.data.loading.dataset import Batch, open_dataset
from pmoe.engine.config.sections import Config
from pmoe.engine.monitoring import profiling
from pmoe.engine.parallel.collectives import traffic
from pmoe.engine.parallel.planning.traffic import Layout, all_reduce
from pmoe.engine.runtime.world import World
from pmoe.engine.training.job import with_precision
from pmoe.engine.training.trainer import Trainer
from pmoe.studies.scaling.points import DATA, SCALING, ScalingPoint, pending
from pmoe.studies.tables import Row

WARM_UP_STEPS = 3


def _reset_peak(device: torch.device) -> None:
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        return
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")


def _peak_mb(device: torch.device) -> float:
    """Torch's allocations on a GPU; on CPU the process's resident memory, libraries included."""
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated() / 1e6
    return int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def _step(trainer: Trainer, batches: Iterator[Batch]) -> None:
    with record_function("pmoe.data"):
        batch = next(batches)
    trainer.step(batch)
    trainer.check_finite()


def measure(config: Config, world: World, steps: int) -> Row:
    """The median step of the slowest rank. Phases come from one more step, profiled and not compiled."""
    _reset_peak(world.device)
    dataset = open_dataset(config.data, config.run.seed)
    trainer = Trainer(with_precision(config, world), dataset, world)
    batches = dataset.train_batches(config.train.batch_size, trainer.rows, 0)
    with closing(batches), closing(trainer.engine):
        seconds = []
        for _ in range(WARM_UP_STEPS + steps):
            start = time.perf_counter()
            _step(trainer, batches)
            seconds.append(time.perf_counter() - start)
        before, peak_mb = traffic["bytes"], _peak_mb(world.device)
        # The profiler takes long to start, and a rank that starts first would count that as waiting.
        with torch.compiler.set_stance("force_eager"), profiling.profiler(world.device) as profile:
            world.control.gather(None)
            _step(trainer, batches)
        sent = traffic["bytes"] - before

    everyone = world.control.gather((statistics.median(seconds[WARM_UP_STEPS:]), peak_mb))
    step, peak_mb = map(max, zip(*everyone, strict=True))
    by_phase = world.control.gather(profiling.milliseconds(profile, world.device))
    layout = Layout(world.size, world.node_ranks, trainer.context.experts.size)
    width = 2 if trainer.config.train.precision == "bf16" else 4
    gradients = sum(
        all_reduce(
            width * p.numel(), layout, layout.expert_ranks if name in trainer.engine.sharded else 1
        ).sum()
        for name, p in trainer.engine.parameters.items()
    )
    return {
        DATA: dataset.fingerprint,
        "precision": trainer.config.train.precision,
        "images_per_s": config.train.batch_size / step,
        "step_ms": 1000 * step,
        "peak_mb": peak_mb,
        "all_to_all_mb": sent / 1e6,
        "gradients_mb": float(gradients) / 1e6,
        **{f"{phase}_ms": statistics.mean(rank[phase] for rank in by_phase) for phase in profiling.PHASES},
    }


def measure_pending(points: Sequence[ScalingPoint], out: Path, world: World, steps: int) -> None:
    """All ranks call it. Each result is kept as soon as it is known."""
    files = world.control.first(lambda: [point.file(out) for point in pending(points, out, world.size)])
    with ExitStack() as stack:
        # With no lock: jobs of other sizes run at the same time, and each adds only files of its own.
        world.control.first(lambda: stack.enter_context(folders.claim(out, SCALING, lock=False)))
        for file in files:
            config = next(point.config for point in points if point.file(out) == file)
            world.control.first(partial(_keep, file, measure(config, world, steps)))


def _keep(file: Path, result: Row) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    folders.write(file, json.dumps(result))
