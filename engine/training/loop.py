"""The steps of a run, with the evaluations, logs and checkpoints between them."""

import itertools
import math
import time
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext, suppress
from pathlib import Path
from typing import NamedTuple

import torch

from pmoe.address import scrubbed
from pmoe.data.info import DataInfo
from pmoe.data.loading.dataset import Dataset
from pmoe.engine.checkpoints.checkpoint import Best
from pmoe.engine.checkpoints.saver import Saver
from pmoe.engine.config import resume
from pmoe.engine.config.keys import keys_of
from pmoe.engine.config.sections import TASKS, Config
from pmoe.engine.monitoring.logger import Logger, RunInfo
from pmoe.engine.monitoring.metrics import Metrics
from pmoe.engine.monitoring.profiling import traced
from pmoe.engine.monitoring.progress import Progress
from pmoe.engine.monitoring.stragglers import Stragglers
from pmoe.engine.monitoring.throughput import Speedometer, peak_tflops
from pmoe.engine.runtime import signals
from pmoe.engine.runtime.coordinator import Coordinator
from pmoe.engine.runtime.world import World
from pmoe.engine.training.evaluate import default_split, evaluate, rows_at_once
from pmoe.engine.training.flops import flops_per_image
from pmoe.engine.training.prefetch import BATCHES_AHEAD, Prefetcher
from pmoe.engine.training.trainer import Trainer
from pmoe.errors import Stopped


def _peak_images_per_s(config: Config, info: DataInfo, world: World) -> float | None:
    peak = config.log.peak_tflops
    # Counting a user's own network may take a real pass on the CPU, so that is done only on request.
    if not peak and config.model.builds_on_meta and config.task.kind in TASKS.shipped:
        peak = peak_tflops(world.device, config.train.precision)
    return peak and peak * 1e12 * world.size / flops_per_image(config, info)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class Requests(NamedTuple):
    """Why a rank wants all to save now."""

    signal: int = 0
    save_overdue: bool = False
    save_failed: bool = False

    def merged(self, other: "Requests") -> "Requests":
        return Requests._make(map(max, self, other))


class Loop:
    def __init__(
        self,
        trainer: Trainer,
        dataset: Dataset,
        folder: Path,
        best: Best | None,
        history: resume.History,
        loggers: list[Logger],
        quiet: bool,
    ) -> None:
        self.trainer, self.dataset, self.folder, self.history = trainer, dataset, folder, history
        self.config, self.world, self.split = trainer.config, trainer.world, default_split(dataset)
        self.stop = min(trainer.schedule.steps, self.config.train.stop_at or trainer.schedule.steps)
        self.best, self.saver = best, Saver(folder, self.config.checkpoint.keep, self.world)
        self.start, self.saved_at = trainer.steps_done, time.monotonic()
        self.result: Metrics | None = None
        self.progress = Progress(self.stop, self.split, trainer.task.metric, quiet or self.world.rank > 0)
        self.loggers = [*loggers, self.progress]
        self.stragglers = Stragglers(self.world, self.progress.say)
        self.speed = Speedometer(
            self.config.train.batch_size, _peak_images_per_s(self.config, trainer.info, self.world)
        )

    def to_end(self) -> Metrics:
        config, trainer, start = self.config, self.trainer, self.start
        with ExitStack() as stack:
            # Also after a fault, the checkpoint that is under way is completed.
            stack.callback(self.saver.pool.shutdown)
            self._start_loggers(stack)
            stack.enter_context(closing(self.stragglers))
            batches = self.dataset.train_batches(config.train.batch_size, trainer.rows, start)
            stack.enter_context(closing(batches))
            ahead = Prefetcher(itertools.islice(batches, max(self.stop - start, 0)), self.world.device)
            for _ in range(BATCHES_AHEAD):
                self._fetch(ahead)
            if signal := self.world.control.all_reduce(signals.received(), max):
                raise Stopped(signal, f"saved step {start}") if start else Stopped(signal)
            coordinator = stack.enter_context(Coordinator(self.world.control, start))
            for step in range(start + 1, self.stop + 1):
                interrupted = self._step(step, ahead)
                self._fetch(ahead)
                with self.speed.catching_up():
                    ahead.wait_for_earlier_steps()
                requests = Requests(interrupted)
                if not interrupted and coordinator.meets_after(step, any(self._requests())):
                    requests = self.world.control.all_reduce(self._requests(), Requests.merged)
                self._save_if_due(step, requests)
                if interrupted or (requests.signal and step < self.stop):
                    self.saver.wait()
                    raise Stopped(requests.signal, f"saved step {step}")
            self.saver.wait()
        return self.result or self._evaluate()

    def _step(self, step: int, ahead: Prefetcher) -> int:
        """With any evaluation and report. Gives the signal that cut that evaluation short, or 0."""
        config, trainer = self.config, self.trainer
        eval_every = trainer.schedule.epoch_steps if config.eval.every is None else config.eval.every
        evaluating = step == self.stop or _due(step, eval_every)
        reporting = evaluating or _due(step, config.log.every)
        with self._tracing(step), self.speed.stepping() as data_ms, self._compared(step, data_ms):
            metrics = trainer.step(ahead.take(), reporting)
        metrics |= self.speed.report() if reporting else {}
        interrupted = 0
        try:
            if evaluating:
                self.result = self._evaluate()
                metrics |= {f"eval/{name}": value for name, value in self.result.items()}
        except Stopped as stopped:
            interrupted = stopped.number
        self.progress.advance()
        for logger in self.loggers if reporting else ():
            logger.log(step, dict(metrics))
        return interrupted

    def _compared(self, step: int, data_ms: float) -> AbstractContextManager[None]:
        """A job's first batches wait for the loader to start, and a CUDA graph cannot be timed in parts."""
        if step <= self.start + BATCHES_AHEAD or self.trainer.is_graphed:
            return nullcontext()
        return self.stragglers.stepping(data_ms)

    def _requests(self) -> Requests:
        overdue = 0 < self.config.checkpoint.minutes * 60 < time.monotonic() - self.saved_at
        return Requests(signals.received(), overdue, self.saver.failed)

    def _save_if_due(self, step: int, requests: Requests) -> None:
        if requests.save_failed:
            self.saver.wait()
        is_best = self.best is not None and self.best.step == step
        if any(requests) or is_best or step == self.stop or _due(step, self.config.checkpoint.every):
            self._save()

    def _start_loggers(self, stack: ExitStack) -> None:
        run = RunInfo(self.folder, self.trainer.steps_done, scrubbed(keys_of(self.config)))

        def start() -> None:
            for logger in self.loggers:
                logger.start(run)
                stack.enter_context(closing(logger))

        self.world.control.each(start)
        self.progress.say(self._headline())

    def _fetch(self, ahead: Prefetcher) -> None:
        """A signal ends a download. All ranks then stop before they need that batch."""
        with suppress(Stopped), self.speed.fetching():
            ahead.fetch()

    def _tracing(self, step: int) -> AbstractContextManager[None]:
        wanted = step == self.config.log.profile and self.world.rank == 0
        return traced(self.folder / "trace.json", self.world.device) if wanted else nullcontext()

    def _headline(self) -> str:
        trainer = self.trainer
        if (done := trainer.steps_done) >= self.stop:
            limit = "its end" if done == trainer.schedule.steps else f"train.stop_at={self.stop}"
            return f"{self.folder} is at step {done}, and has reached {limit}: evaluating only"
        start = f"resuming {self.folder} at step {done}" if done else f"new run {self.folder}"
        return (
            f"{start}: {self.world.size} x {self.world.device.type}, "
            f"experts over {trainer.context.experts.size}, ZeRO {self.config.parallel.zero}, "
            f"{self.config.train.precision}"
        )

    def _evaluate(self) -> Metrics:
        task, rows = self.trainer.task, rows_at_once(self.config.train, self.world)
        # The closing figure is in fp32, as that of `pmoe eval` and of an export is.
        bf16 = self.config.train.precision == "bf16" and self.trainer.steps_done < self.stop
        precision = torch.autocast(self.world.device.type, torch.bfloat16, enabled=bf16)
        with self.trainer.weights_to_use() as network, precision:
            result = evaluate(network, task, self.dataset, self.split, rows, self.world)
        score, sign = result[task.metric], 1 if task.higher_is_better else -1
        is_better = self.best is None or sign * score > sign * self.best.accuracy
        if self.split == "validation" and math.isfinite(score) and is_better:
            self.best = Best(step=self.trainer.steps_done, accuracy=score)
        return result

    def _save(self) -> None:
        with self.speed.catching_up():
            self.trainer.check_finite()
        for logger in self.loggers:
            logger.flush()
        self.saver.save(self.trainer.state(), self.trainer.metadata(self.dataset, self.best, self.history))
        self.saved_at = time.monotonic()
