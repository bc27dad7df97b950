"""Weights & Biases, from the `wandb` extra."""

import sys

import wandb

from pmoe import folders
from pmoe.engine.config.sections import WandbConfig
from pmoe.engine.monitoring.logger import Logger, RunInfo, earlier_id
from pmoe.engine.monitoring.metrics import Metrics
from pmoe.errors import UserError


class Wandb(Logger):
    Config = WandbConfig

    def __init__(self, config: WandbConfig) -> None:
        self.config = config

    def start(self, run: RunInfo) -> None:
        file = run.folder / "wandb-id"
        try:
            self.run = wandb.init(
                project=self.config.project,
                id=earlier_id(file, run),
                name=run.folder.resolve().name,
                dir=run.folder,
                config=run.keys,
                resume="allow",
                reinit="create_new",
                # The command line and the console may hold the data's credentials.
                settings=wandb.Settings(x_disable_meta=True, console="off"),
            )
        except wandb.Error as error:
            raise UserError(
                f"log.loggers=wandb: {error}; run wandb login, or set WANDB_MODE=offline"
            ) from error
        folders.write(file, self.run.id)
        # Its own count of steps may never go back, as ours does on a resume.
        self.run.define_metric("*", step_metric="step")

    def log(self, step: int, metrics: Metrics) -> None:
        self.run.log({"step": step, **metrics})

    def close(self) -> None:
        self.run.finish(exit_code=int(sys.exception() is not None))
