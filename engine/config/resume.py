"""Which keys may change once a run has begun, and what a run keeps of those that did."""

from typing import Any

import yaml
from pydantic import BaseModel

from pmoe.data.config import DataConfig
from pmoe.engine.config.recipe import LENGTHS, keys_of, make_config
from pmoe.engine.config.schedule import Schedule
from pmoe.engine.config.sections import Config
from pmoe.errors import UserError

FREE = (
    *("run.dir", "train.stop_at", "train.compile", "model.recompute"),
    *(f"parallel.{key}" for key in ("expert_ranks", "zero", "device", "threads", "timeout", "patience")),
    *("log.", "eval.", "checkpoint."),
    *(f"data.{key}" for key in DataConfig.FREE_ON_RESUME),
)
"""Keys and sections that change nothing that a run computes."""
AMENDABLE = (
    *(f"optim.{key}" for key in ("lr", "clip", "weight_decay", "betas", "warmup_steps")),
    *("optim.schedule", "optim.milestones", "optim.gamma", "train.precision"),
)
"""A run can go on with other values of these, but is then no longer the run of any one recipe."""
FROM_SOURCE = ("model.activation", "model.class_token", "model.norm_after_pool")


class Amendment(BaseModel):
    step: int
    """The steps done with the value `before`."""
    key: str
    before: Any
    after: Any

    def __str__(self) -> str:
        return f"{self.key}={self.after} (it was {self.before})"


class History(BaseModel):
    """What a run's recipe does not tell."""

    finished: list[int] = []
    """Steps at which it had reached its end before it was made longer. Their checkpoints are kept."""
    amendments: list[Amendment] = []


def recipe_text(config: Config, history: History) -> str:
    """Every key, under a comment for each amendment."""
    notes = "".join(f"# Amended after step {each.step}: {each}\n" for each in history.amendments)
    return notes + yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)


def settle(config: Config, began: Config) -> Config:
    """Unset keys are taken from the device or from `train.init` when a run begins, and then kept."""
    ours, theirs = keys_of(config), keys_of(began)
    settled = ("train.precision", *FROM_SOURCE) if config.train.init else ("train.precision",)
    return make_config(ours | {key: theirs[key] for key in settled if ours[key] is None})


def is_among(key: str, keys_and_sections: tuple[str, ...]) -> bool:
    return key in keys_and_sections or f"{key.partition('.')[0]}." in keys_and_sections


def changes(before: Config, after: Config, free: tuple[str, ...], step: int = 0) -> list[Amendment]:
    old, new = keys_of(before), keys_of(after)
    return [
        Amendment(step=step, key=key, before=old.get(key), after=new.get(key))
        for key in old | new
        if old.get(key) != new.get(key) and not is_among(key, free)
    ]


def listing(changed: list[Amendment]) -> str:
    return ", ".join(map(str, changed))


def amendments(began: Config, step: int, config: Config, images: int, amend: bool) -> list[Amendment]:
    """What going on from `step` with `config` changes. Refused unless it is nothing, or `amend` allows it."""
    refusal = f"cannot resume {config.run.dir} with"
    # Only BatchNorm and a per-image head's losses see where the micro-batches are cut.
    free = (*FREE, "train.accumulate") if config.model.kind in ("vit", "two_layer") else FREE
    changed = changes(began, config, free, step)
    if fixed := [each for each in changed if each.key not in (*AMENDABLE, *LENGTHS)]:
        raise UserError(f"{refusal} {listing(fixed)}; change that back, or set another run.dir")
    before, after = Schedule(began, images), Schedule(config, images)
    if after.steps < before.steps:
        raise UserError(
            f"{refusal} train.epochs or train.steps giving {after.steps} steps (it was {before.steps}); "
            f"change that back, and to end early set train.stop_at={after.steps}; or set another run.dir"
        )
    alters_the_past = after.steps > before.steps and (
        config.moe.noise_decay or any(before.rate(done) != after.rate(done) for done in range(step))
    )
    changed = [each for each in changed if alters_the_past or each.key not in LENGTHS]
    if changed and not amend:
        raise UserError(
            f"{refusal} {listing(changed)}, as its first {step} steps would then have been different; "
            f"add --amend to go on from step {step} all the same, or set another run.dir to start again"
        )
    return changed
