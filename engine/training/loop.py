"""A run from start, or from its last checkpoint, to end."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

import torch

from pmoe.data.loading.dataset import Batch, Dataset, open_dataset
from pmoe.engine.checkpoints import run_folder
from pmoe.engine.checkpoints.checkpoint import Best, Checkpoint, Metadata
from pmoe.engine.checkpoints.saver import Saver
from pmoe.engine.config import resume
from pmoe.engine.config.recipe import keys_of
from pmoe.engine.config.sections import Config
from pmoe.engine.monitoring.metrics import Log, Metrics
from pmoe.engine.monitoring.throughput import Speedometer
from pmoe.engine.runtime import signals
from pmoe.engine.runtime.world import World
from pmoe.engine.training.evaluate import default_split, evaluate
from pmoe.engine.training.trainer import Trainer
from pmoe.errors import Stopped


def with_precision(config: Config, world: World, saved: Checkpoint | None = None) -> Config:
    """Precision changes the result, so a run keeps the one that it began with, on any device.

    A resumed run likewise keeps the keys that it took from `train.init`.
    """
    if saved:
        return resume.settle(config, saved.config)
    usual = "bf16" if world.device.type == "cuda" else "fp32"
    train = config.train.model_copy(update={"precision": config.train.precision or usual})
    return config.model_copy(update={"train": train})


def train(config: Config, world: World, quiet: bool = False, amend: bool = False) -> dict[str, Any]:
    """Trains, or resumes the run in `run.dir`, and gives the closing evaluation. All ranks call it."""
    folder, dataset = Path(config.run.dir).expanduser(), open_dataset(config.data, config.run.seed)
    run_folder.check_data(dataset, world)
    with run_folder.claim(folder, world):
        saved, damaged = run_folder.last_good(folder, world)
        config, best, history = with_precision(config, world, saved), None, resume.History()
        if saved:
            history = run_folder.check_resume(saved, config, dataset, amend)
            best, lost = run_folder.best_left(folder, saved, world)
            world.control.first(lambda: run_folder.set_aside(damaged | lost))
        trainer, split = Trainer(config, dataset, world, saved), default_split(dataset)
        with closing(trainer.engine):
            world.control.first(lambda: run_folder.describe(folder, trainer.config, history, split, world))
            return {"split": split} | _Run(trainer, dataset, folder, best, history).to_end(quiet)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class _Run:
    def __init__(
        self, trainer: Trainer, dataset: Dataset, folder: Path, best: Best | None, history: resume.History
    ) -> None:
        self.trainer, self.dataset, self.folder, self.history = trainer, dataset, folder, history
        self.config, self.world, self.split = trainer.config, trainer.world, default_split(dataset)
        self.stop = min(trainer.schedule.steps, self.config.train.stop_at or trainer.schedule.steps)
        self.best, self.saver = best, Saver(folder, self.config.checkpoint.keep, self.world)
        self.saved_at = time.monotonic()
        self.log: Log | None = None

    def to_end(self, quiet: bool) -> Metrics:
        config, trainer, start = self.config, self.trainer, self.trainer.steps_done
        eval_every = trainer.schedule.epoch_steps if config.eval.every is None else config.eval.every
        result = None
        with ExitStack() as stack:
            # Also after a fault, the checkpoint that is under way is completed.
            stack.callback(self.saver.pool.shutdown)
            if self.world.rank == 0:
                self.log = stack.enter_context(closing(Log(self.folder, start, self.stop, self.split, quiet)))
                self.log.say(self._headline())
            batches = self.dataset.train_batches(config.train.batch_size, trainer.rows, start)
            stack.enter_context(closing(batches))
            speed = Speedometer(trainer)
            upcoming = self._fetch(speed, batches) if start < self.stop else None
            if signal := max(self.world.control.gather(signals.received())):
                raise Stopped(signal, f"saved step {start}") if start else Stopped(signal)
            for step in range(start + 1, self.stop + 1):
                # One batch ahead, so that a rank whose download is given up can still take this step.
                batch, upcoming = upcoming, self._fetch(speed, batches) if step < self.stop else None
                assert batch is not None
                evaluating = step == self.stop or _due(step, eval_every)
                reporting = evaluating or _due(step, config.log.every)
                requests, agreement = self._ask_peers()
                metrics = speed.step(batch, reporting)
                interrupted = 0
                try:
                    if evaluating:
                        result = self._evaluate()
                        metrics |= {f"eval/{name}": value for name, value in result.items()}
                except Stopped as stopped:
                    interrupted = stopped.number
                if self.log:
                    self.log.advance()
                    if reporting:
                        self.log.write(step, metrics)
                if agreement:
                    agreement.wait()
                signal, overdue, failed = requests.tolist()
                signal = interrupted or signal
                if failed:
                    self.saver.wait()
                is_best = self.best is not None and self.best.step == step
                if signal or overdue or is_best or step == self.stop or _due(step, config.checkpoint.every):
                    self._save()
                if interrupted or (signal and step < self.stop):
                    self.saver.wait()
                    raise Stopped(signal, f"saved step {step}")
            self.saver.wait()
        return result or self._evaluate()

    @staticmethod
    def _fetch(speed: Speedometer, batches: Iterator[Batch]) -> Batch | None:
        """None after a signal, on which all ranks will agree before the batch is needed."""
        with suppress(Stopped):
            return speed.fetch(batches)
        return None

    def _headline(self) -> str:
        trainer = self.trainer
        if (done := trainer.steps_done) >= self.stop:
            limit = "its end" if done == trainer.schedule.steps else f"train.stop_at={self.stop}"
            return f"{self.folder} is at step {done}, and has reached {limit}: evaluating only"
        start = f"resuming {self.folder} at step {done}" if done else f"new run {self.folder}"
        return (
            f"{start}: {self.world.size} x {self.world.device.type}, "
            f"experts over {trainer.ranks.exchange.size}, ZeRO {self.config.parallel.zero}, "
            f"{self.config.train.precision}"
        )

    def _ask_peers(self) -> tuple[torch.Tensor, torch.distributed.Work | None]:
        """What any rank wants of all after this step. The answer travels while the step runs."""
        minutes = self.config.checkpoint.minutes
        overdue = 0 < minutes * 60 < time.monotonic() - self.saved_at
        requests = torch.tensor([signals.received(), overdue, self.saver.failed])
        if self.world.size == 1:
            return requests, None
        largest, group = torch.distributed.ReduceOp.MAX, self.world.control.group
        return requests, torch.distributed.all_reduce(requests, largest, group, async_op=True)

    def _evaluate(self) -> Metrics:
        with self.trainer.weights_to_use() as network:
            result = evaluate(network, self.dataset, self.split, self.config, self.world)
        if self.split == "validation" and (self.best is None or result["accuracy"] > self.best.accuracy):
            self.best = Best(step=self.trainer.steps_done, accuracy=result["accuracy"])
        return result

    def _save(self) -> None:
        if self.log:
            self.log.flush()
        facts = Metadata(
            step=self.trainer.steps_done,
            steps=self.trainer.schedule.steps,
            config=keys_of(self.config),
            data=self.dataset.info,
            data_fingerprint=self.dataset.fingerprint,
            best=self.best,
            working_directory=str(Path.cwd()),
            **dict(self.history),
        )
        self.saver.save(self.trainer.state(), facts)
        self.saved_at = time.monotonic()
