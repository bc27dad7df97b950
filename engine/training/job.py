"""One job of a run: claim its folder, find its last checkpoint, and go on from there."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from pmoe.data.loading.dataset import Dataset, open_dataset
from pmoe.engine.checkpoints import run_folder
from pmoe.engine.checkpoints.checkpoint import Checkpoint
from pmoe.engine.config import resume
from pmoe.engine.config.sections import TASKS, Config
from pmoe.engine.monitoring.logger import Logger, make_loggers
from pmoe.engine.runtime.world import World
from pmoe.engine.training.evaluate import default_split, try_metrics
from pmoe.engine.training.loop import Loop
from pmoe.engine.training.task import Task
from pmoe.engine.training.trainer import Trainer


class Given(NamedTuple):
    """Objects that take the place of what the recipe would name. Its loggers are joined by these."""

    model: nn.Module | None = None
    dataset: Dataset | None = None
    task: Task | None = None
    loggers: Sequence[Logger] = ()


NOTHING = Given()


def with_precision(config: Config, world: World, saved: Checkpoint | None = None) -> Config:
    """Precision changes the result, so a run keeps the one that it began with, on any device.

    A resumed run likewise keeps the keys that it took from `train.init`.
    """
    if saved:
        return resume.settle(config, resume.earlier_config(saved.path, saved.metadata.config, config))
    return config.with_default_precision(world.device.type)


def train(
    config: Config, world: World, quiet: bool = False, amend: bool = False, given: Given = NOTHING
) -> dict[str, Any]:
    """Trains, or resumes the run in `run.dir`, and gives the closing evaluation. All ranks call it."""
    folder = Path(config.run.dir).expanduser()
    dataset = given.dataset or open_dataset(config.data, config.run.seed)
    run_folder.check_data(dataset, world)
    loggers: list[Logger] = []
    world.control.first(lambda: loggers.extend([*make_loggers(config.log), *given.loggers]))
    with run_folder.claim(folder, world):
        saved, damaged = run_folder.last_good(folder, world)
        config, best, history = with_precision(config, world, saved), None, resume.History()
        if saved:
            history = run_folder.check_resume(saved, config, dataset, amend)
            best, lost = run_folder.best_left(folder, saved, world)
            world.control.first(lambda: run_folder.set_aside(damaged | lost))
        trainer = Trainer(config, dataset, world, saved, given.model, given.task, quiet)
        split = default_split(dataset)
        with closing(trainer.engine):
            dataset = dataset.preprocessed_as(trainer.info)
            if config.task.kind not in TASKS.shipped:
                try_metrics(trainer.network, trainer.task, dataset, world)
            expert_ranks = trainer.context.experts.size
            world.control.first(
                lambda: run_folder.describe(folder, trainer.config, history, split, world, expert_ranks)
            )
            return {"split": split} | Loop(trainer, dataset, folder, best, history, loggers, quiet).to_end()
