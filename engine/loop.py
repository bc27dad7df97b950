"""A run from start, or from its last checkpoint, to end."""

import time
from contextlib import ExitStack, closing
from pathlib import Path

import torch

from pmoe.data.dataset import Dataset, open_dataset
from pmoe.engine import run_folder, signals
from pmoe.engine.checkpoint import Best, Checkpoint, Facts
from pmoe.engine.config import Config
from pmoe.engine.evaluate import evaluate, usual_split
from pmoe.engine.metrics import Log, Metrics
from pmoe.engine.recipe import keys_of
from pmoe.engine.saver import Saver
from pmoe.engine.schedule import Schedule
from pmoe.engine.speed import Speedometer
from pmoe.engine.trainer import Trainer
from pmoe.engine.world import World


def with_precision(config: Config, world: World, saved: Checkpoint | None = None) -> Config:
    """Precision changes the result, so a run keeps the one that it began with, on any device."""
    usual = saved.config.train.precision if saved else "bf16" if world.device.type == "cuda" else "fp32"
    train = config.train.model_copy(update={"precision": config.train.precision or usual})
    return config.model_copy(update={"train": train})


def train(config: Config, world: World, quiet: bool = False) -> Metrics:
    """Trains, or resumes the run in `run.dir`, and gives the closing evaluation. All ranks call it."""
    folder, dataset = Path(config.run.dir).expanduser(), open_dataset(config.data, config.run.seed)
    run_folder.check_data(dataset, world)
    steps = Schedule(config, dataset.counts["train"]).steps
    with run_folder.claim(folder, world):
        saved, damaged = run_folder.last_good(folder, world)
        config, best = with_precision(config, world, saved), None
        if saved:
            run_folder.check_resume(saved, config, steps, dataset.fingerprint)
            best, lost = run_folder.best_left(folder, saved, world)
            world.control.first(lambda: run_folder.set_aside(damaged | lost))
        trainer = Trainer(config, dataset, world, saved)
        with closing(trainer.engine):
            world.control.first(lambda: run_folder.describe(folder, config, world))
            return _Run(trainer, dataset, folder, best).to_end(quiet)


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


class _Run:
    def __init__(self, trainer: Trainer, dataset: Dataset, folder: Path, best: Best | None) -> None:
        self.trainer, self.dataset, self.folder = trainer, dataset, folder
        self.config, self.world, self.split = trainer.config, trainer.world, usual_split(dataset)
        self.stop = min(trainer.schedule.steps, self.config.train.stop_at or trainer.schedule.steps)
        self.best, self.saver = best, Saver(folder, self.config.checkpoint.keep, self.world)
        self.saved_at = time.monotonic()
        self.log: Log | None = None

    def to_end(self, quiet: bool) -> Metrics:
        config, trainer, start = self.config, self.trainer, self.trainer.steps_done
        eval_every = trainer.schedule.epoch_steps if config.eval.every is None else config.eval.every
        if signal := max(self.world.control.gather(signals.received())):
            raise signals.Stopped(signal, start)
        result = None
        with ExitStack() as stack:
            # Also after a fault, the checkpoint that is under way is completed.
            stack.callback(self.saver.pool.shutdown)
            if self.world.rank == 0:
                self.log = stack.enter_context(closing(Log(self.folder, start, self.stop, quiet)))
                self.log.say(self._headline())
            batches = self.dataset.train_batches(config.train.batch_size, trainer.rows, start)
            stack.enter_context(closing(batches))
            speed = Speedometer(trainer)
            for step in range(start + 1, self.stop + 1):
                evaluating = step == self.stop or _due(step, eval_every)
                reporting = evaluating or _due(step, config.log.every)
                requests, agreement = self._ask_peers()
                metrics = speed.step(batches, reporting)
                if evaluating:
                    result = self._evaluate()
                    metrics |= {f"eval/{name}": value for name, value in result.items()}
                if self.log:
                    self.log.advance()
                    if reporting:
                        self.log.write(step, metrics)
                if agreement:
                    agreement.wait()
                signal, overdue, failed = requests.tolist()
                if failed:
                    self.saver.wait()
                is_best = self.best is not None and self.best.step == step
                if signal or overdue or is_best or step == self.stop or _due(step, config.checkpoint.every):
                    self._save()
                if signal and step < self.stop:
                    self.saver.wait()
                    raise signals.Stopped(signal, step)
            self.saver.wait()
        return result or self._evaluate()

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
        facts = Facts(
            step=self.trainer.steps_done,
            steps=self.trainer.schedule.steps,
            config=keys_of(self.config),
            data=self.dataset.info,
            data_fingerprint=self.dataset.fingerprint,
            best=self.best,
        )
        self.saver.save(self.trainer.state(), facts)
        self.saved_at = time.monotonic()
