"""Which keys may change once a run has begun, and what a run keeps of those that did."""

from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel

from pmoe.address import scrubbed
from pmoe.data.config import DataConfig
from pmoe.engine.config.keys import CHOOSERS, Keys, keys_of, section_of
from pmoe.engine.config.recipe import LENGTHS, make_config, stored_config
from pmoe.engine.config.schedule import Schedule
from pmoe.engine.config.sections import Config
from pmoe.errors import UserError

FREE = (
    *("run.dir", "train.stop_at", "train.compile", "train.cuda_graphs"),
    *(f"parallel.{key}" for key in ("expert_ranks", "zero", "device", "threads", "timeout", "patience")),
    *("log.", "eval.", "checkpoint."),
    *(f"data.{key}" for key in DataConfig.FREE_ON_RESUME),
)
"""Keys and sections that change nothing that a run computes."""
AMENDABLE = (
    *(f"optim.{key}" for key in ("lr", "clip", "weight_decay", "betas", "warmup_steps")),
    *(f"optim.{key}" for key in ("schedule", "min_lr", "timescale", "cooldown_steps", "milestones", "gamma")),
    "train.precision",
)
"""A run can go on with other values of these, but is then no longer the run of any one recipe."""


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
    return notes + yaml.safe_dump(
        scrubbed(config.model_dump(mode="json")), sort_keys=False, allow_unicode=True
    )


def settle(config: Config, began: Config) -> Config:
    """Unset keys are taken from the device or from `train.init` when a run begins, and then kept."""
    ours, theirs = keys_of(config), keys_of(began)
    inherited = [f"model.{key}" for key in config.model.inherited if config.train.init]
    return make_config(
        ours | {key: theirs.get(key) for key in ("train.precision", *inherited) if ours[key] is None}
    )


def other_code(stored: Keys, config: Config) -> Amendment | None:
    """A stored run's network, router or task that `config` does not name, and so must not be imported."""
    ours = keys_of(config)
    for chooser in CHOOSERS:
        if (before := chooser.named_in(section_of(stored, chooser.section))) != ours[chooser.key]:
            return Amendment(step=0, key=chooser.key, before=before, after=ours[chooser.key])
    return None


def earlier_config(path: Path, stored: Keys, config: Config) -> Config:
    """That of the run which `config` is to go on with."""
    if other := other_code(stored, config):
        raise UserError(
            f"cannot resume {config.run.dir} with {other}; change that back, or set another run.dir"
        )
    return stored_config(path, stored, trust_code=True)


def _networks_free_keys(config: Config) -> tuple[str, ...]:
    return tuple(f"model.{key}" for key in config.model.free_on_resume)


def free_keys(config: Config) -> tuple[str, ...]:
    return (*FREE, *_networks_free_keys(config))


def is_among(key: str, keys_and_sections: tuple[str, ...]) -> bool:
    return key in keys_and_sections or f"{key.partition('.')[0]}." in keys_and_sections


def changes(before: Config, after: Config, free: tuple[str, ...], step: int = 0) -> list[Amendment]:
    old, new = scrubbed(keys_of(before)), scrubbed(keys_of(after))
    free += _networks_free_keys(after)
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
    free = (*FREE, "train.accumulate") if config.model.batch_independent else FREE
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
        config.moe.follows_progress
        or any(before.learning_rate(done) != after.learning_rate(done) for done in range(step))
    )
    changed = [each for each in changed if alters_the_past or each.key not in LENGTHS]
    if changed and not amend:
        raise UserError(
            f"{refusal} {listing(changed)}, as its first {step} steps would then have been different; "
            f"add --amend to go on from step {step} all the same, or set another run.dir to start again"
        )
    return changed
