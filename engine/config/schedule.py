"""The run's length, and the learning rate at each step."""

import math

from pmoe.engine.config.layout import batch_unit
from pmoe.engine.config.sections import Config
from pmoe.errors import UserError


class Schedule:
    """`step` is the number of steps done so far."""

    def __init__(self, config: Config, train_images: int) -> None:
        train, self.optim = config.train, config.optim
        if train.batch_size > train_images:
            size = train_images - train_images % batch_unit(config)
            remedy = f"use at most train.batch_size={size}" if size else "train on more"
            raise UserError(
                f"train.batch_size={train.batch_size} is more than the {train_images} training images; "
                f"{remedy}"
            )
        self.epoch_steps = train_images // train.batch_size
        self.router_steps = train.router_epochs * self.epoch_steps
        self.steps = self.router_steps + (train.steps or (train.epochs or 0) * self.epoch_steps)

    def learning_rate(self, step: int) -> float:
        optim = self.optim
        if step < self.router_steps:
            return optim.lr
        step, steps = step - self.router_steps, self.steps - self.router_steps
        if step < optim.warmup_steps:
            return optim.lr * (step + 1) / optim.warmup_steps
        above_floor = max(self._decayed(step, steps) - optim.min_lr, 0)
        cooling = min((steps - step) / optim.cooldown_steps, 1) if optim.cooldown_steps else 1
        return optim.min_lr + above_floor * cooling

    def _decayed(self, step: int, steps: int) -> float:
        optim = self.optim
        since_warmup, span = step - optim.warmup_steps, optim.lr - optim.min_lr
        done = since_warmup / max(steps - optim.warmup_steps, 1)
        match optim.schedule:
            case "cosine":
                return optim.min_lr + span * (1 + math.cos(math.pi * done)) / 2
            case "linear":
                return optim.min_lr + span * (1 - done)
            case "rsqrt":
                return optim.lr / math.sqrt(1 + since_warmup / optim.timescale)
            case "step":
                return optim.lr * optim.gamma ** sum(
                    step >= round(share * steps) for share in optim.milestones
                )
        return optim.lr
