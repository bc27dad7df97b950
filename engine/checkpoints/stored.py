"""The one way to open a stored run: its checkpoint verified, its overrides checked, and its own data."""

from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from pmoe.address import Address
from pmoe.data.config import DERIVED_TASKS, DataConfig
from pmoe.data.loading.dataset import Dataset, fingerprint_of, open_dataset
from pmoe.data.loading.selection import without
from pmoe.data.shards.manifest import NAME as MANIFEST_NAME
from pmoe.engine.checkpoints.checkpoint import Checkpoint, Damaged, find, shape_of
from pmoe.engine.config import resume
from pmoe.engine.config.keys import Keys, keys_of
from pmoe.engine.config.recipe import make_config, stored_config
from pmoe.engine.config.run_files import locate
from pmoe.engine.config.sections import Config
from pmoe.errors import UserError

if TYPE_CHECKING:
    from pmoe.engine.runtime.world import World

DISTRACTORS = ("data.intensity", "data.pattern_clusters", "data.pattern_spread", "data.distractor_overlap")
FOR_EVALUATION = (
    "data.shards",
    "data.test_samples",
    "moe.eval_capacity_factor",
    "train.batch_size",
    "train.accumulate",
)


class StoredRun(NamedTuple):
    path: Path
    saved: Checkpoint
    config: Config
    """With the overrides."""
    own_data: DataConfig
    """Without them."""

    def dataset(self, remedy: str, other_allowed: bool = False) -> Dataset:
        """The data that the run was trained on, normalised as it was. `remedy` says how to name its place.

        With `other_allowed`, data that an override names in place of that may be any that fits the model.
        """
        data, metadata = self.config.data, self.saved.metadata
        if fingerprint_of(data) == metadata.data_fingerprint:
            dataset = open_dataset(data, self.config.run.seed)
        elif other_allowed and _place(data.shards) != _place(self.own_data.shards):
            dataset = self._other_data()
        else:
            raise UserError(
                f"data.shards={data.shards} is not the data that {self.path} was trained on, so its test "
                f"images may have been training images; give the run's data as {remedy}"
            )
        return dataset.preprocessed_as(metadata.data)

    def _other_data(self) -> Dataset:
        data, trained = self.config.data, self.saved.metadata.data
        dataset = open_dataset(
            data.model_copy(update={"samples": None, "validation": 0}), self.config.run.seed
        )
        if dataset.info.classes != trained.classes:
            raise UserError(
                f"data.shards={data.shards} has other classes than the run's; give data with those"
            )
        if shape_of(dataset.info) != shape_of(trained) or dataset.info.pixel_range != trained.pixel_range:
            side = (trained.stored_size or (trained.height,))[0]
            options = [f"--size {side}", "--grey" if trained.channels == 1 else "no --grey"]
            if trained.pixel_range:
                options.append("--range {:g} {:g}".format(*trained.pixel_range))
            raise UserError(
                f"data.shards={data.shards} holds its images otherwise than the run's data; "
                f"prepare it with {', '.join(options)}"
            )
        return dataset

    def leave_out_trained(self, dataset: Dataset, split: str) -> str:
        """For other data than the run's, which may hold its training images. Says what was done."""
        trained = None
        # Not from a URL, whose credentials were not kept.
        if Path(self.own_data.shards).expanduser().exists():
            with suppress(UserError):
                own = open_dataset(self.own_data, self.config.run.seed)
                if own.fingerprint == self.saved.metadata.data_fingerprint:
                    trained = own.splits["train"].hashes()
        if trained is None or (hashes := dataset.split(split).hashes()) is None:
            return "whether the run was trained on any of its images cannot be checked"
        if (seen := np.isin(hashes, trained)).all():
            raise UserError(f"the run was trained on every {split} image of that data; give other images")
        dataset.splits[split] = without(dataset.splits[split], seen)
        return f"{seen.sum():,} images that the run was trained on are left out"


def _place(shards: Address) -> Path:
    return Path(shards.parent_of(MANIFEST_NAME)).expanduser().resolve()


def verified(path: Path, best: bool, world: "World | None" = None) -> Checkpoint:
    if world is None:
        saved = find(path, best)
    else:
        # Rank 0 chooses, and keeps it from a live job's rotation.
        found: list[Checkpoint] = []
        world.control.first(lambda: found.append(find(path, best)))
        chosen = world.control.first(lambda: found[0].path)
        saved = found[0] if found else Checkpoint(chosen)
    try:
        if world is None:
            saved.verify()
        else:
            world.control.each(lambda: saved.verify(world.rank, world.size))
    except Damaged as error:
        raise Damaged(f"{error}; give another checkpoint's folder in place of the run") from None
    return saved


def open_run(
    path: Path,
    best: bool = False,
    trust_code: bool = False,
    overrides: Keys | None = None,
    world: "World | None" = None,
) -> StoredRun:
    """A run's last or best checkpoint, or the one at `path`. With a `world`, all its ranks call it."""
    saved = verified(path, best, world)
    stored = saved.metadata.config
    shards = locate(stored["data.shards"], saved.metadata.working_directory)
    own = stored_config(path, stored | {"data.shards": shards, "parallel.expert_ranks": None}, trust_code)
    keys, overrides = keys_of(own), overrides or {}
    free = (*resume.free_keys(own), *FOR_EVALUATION, *(DISTRACTORS if own.data.task in DERIVED_TASKS else ()))
    if changed := [
        f"{key}={value} (it was {keys.get(key)})"
        for key, value in overrides.items()
        if (key in keys or key.startswith("model.options.")) and value != keys.get(key)
        if not resume.is_among(key, free)
    ]:
        raise UserError(
            f"{path} cannot be used with {', '.join(changed)}, as the result would not be that run's; "
            f"drop that. Evaluation takes {', '.join(FOR_EVALUATION[:4])} and the parallel keys"
        )
    config = make_config(keys, overrides)
    return StoredRun(path, saved, config, own.data)
