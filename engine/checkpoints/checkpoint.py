"""The checkpoint format, and reading it. See docs/checkpoints.md."""

import hashlib
import json
import os
import time
import weakref
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache, cached_property
from pathlib import Path

import torch
from pydantic import BaseModel, ValidationError
from safetensors import safe_open
from torch import Tensor, nn

from pmoe import folders
from pmoe.data.info import DataInfo
from pmoe.engine.checkpoints.tensor_shards import TensorShard, shards_of, under
from pmoe.engine.config.keys import Keys
from pmoe.engine.config.recipe import stored_config
from pmoe.engine.config.resume import History
from pmoe.engine.config.run_files import MANIFEST, folder_of, listed
from pmoe.engine.config.sections import Config
from pmoe.errors import UserError
from pmoe.models.networks.build import Shape, build

VERSION = 1
SUMS = "SHA256SUMS"
FIND_TRIES = 200


class Damaged(UserError):
    """A checkpoint's files are not those that were written."""


class Best(BaseModel):
    step: int
    accuracy: float
    """The value of the task's own metric, whatever that is called."""


class Metadata(History):
    """All that a checkpoint holds beside tensors."""

    step: int
    steps: int
    """The length of the schedule."""
    config: Keys
    data: DataInfo
    data_fingerprint: str
    best: Best | None
    classifies: bool = True
    """Whether the network gives the logits of one class an image."""
    working_directory: str = ""
    """Of the job, for a relative `data.shards`."""


class Stored(BaseModel):
    shape: tuple[int, ...]
    runs: list[tuple[str, int, int]]
    """File, start and stop in the flattened tensor."""


class CheckpointIndex(Metadata):
    version: int
    tensors: dict[str, Stored]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def shape_of(info: DataInfo) -> Shape:
    return Shape(info.channels, info.height, info.width, len(info.classes))


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self.path = path

    def pin(self) -> bool:
        """Keeps a live job from deleting it while this object lives. False if that has just happened."""
        try:
            descriptor = os.open(self.path / SUMS, os.O_RDONLY)
        except FileNotFoundError:
            return self.path.exists()
        weakref.finalize(self, os.close, descriptor)
        # A file system with no locks has no job that relies on them.
        with suppress(OSError):
            return folders.try_lock(descriptor, shared=True) and self.path.exists()
        return True

    @cached_property
    def sums(self) -> dict[str, str]:
        try:
            lines = (self.path / SUMS).read_text().splitlines()
        except (FileNotFoundError, UnicodeError) as error:
            raise Damaged(f"{self.path / SUMS} is missing or damaged") from error
        return {line[66:]: line[:64] for line in lines}

    @cached_property
    def metadata(self) -> CheckpointIndex:
        self._verify(MANIFEST)
        try:
            fields = json.loads((self.path / MANIFEST).read_bytes())
            if fields["version"] > VERSION:
                raise UserError(
                    f"{self.path} has format version {fields['version']}; upgrade pmoe to open it"
                )
            return CheckpointIndex.model_validate(fields)
        except (ValidationError, ValueError, KeyError, TypeError) as error:
            raise Damaged(f"{self.path / MANIFEST} is not a checkpoint's manifest") from error

    def config(self, trust_code: bool = False) -> Config:
        return stored_config(self.path, self.metadata.config, trust_code)

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks this rank's share of the files."""
        files = {file for stored in self.metadata.tensors.values() for file, _, _ in stored.runs}
        for file in sorted(files)[rank::ranks]:
            self._verify(file)

    def _verify(self, name: str) -> None:
        path = self.path / name
        if path.parent != self.path or not path.is_file():
            raise Damaged(f"{path} is missing")
        if sha256(path) != self.sums.get(name):
            raise Damaged(f"{path} does not match its checksum")

    @torch.no_grad()
    def fill(self, wanted: Iterable[TensorShard]) -> None:
        """Reads into each shard just the values that it covers."""
        with ExitStack() as stack:
            files = {}
            for shard in wanted:
                stored = self.metadata.tensors.get(shard.name)
                if stored is None or stored.shape != shard.shape:
                    found = "nothing" if stored is None else list(stored.shape)
                    raise UserError(
                        f"the model needs {shard.name} as {list(shard.shape)}, but {self.path} has {found}"
                    )
                missing = len(shard.values)
                for file, start, stop in stored.runs:
                    low, high = max(start, shard.start), min(stop, shard.start + len(shard.values))
                    if low < high:
                        if file not in files:
                            files[file] = stack.enter_context(safe_open(self.path / file, "pt"))
                        values = files[file].get_slice(shard.name)[low - start : high - start]
                        shard.values[low - shard.start : high - shard.start] = values
                        missing -= high - low
                if missing:
                    raise Damaged(f"{self.path} lacks part of {shard.name}")

    @property
    def weights_prefix(self) -> str:
        """Of the weights to use: the moving average, if the run kept one."""
        return "ema" if self.metadata.config["train.ema"] else "model"

    def fill_weights(self, network: nn.Module) -> nn.Module:
        """Gives a run's network, with any of its experts, the weights to use. Call `verify` first."""
        self.fill(under(self.weights_prefix, shards_of(network, network.state_dict())))
        return network.eval()

    def weights(self) -> dict[str, Tensor]:
        """The weights to use, whole, with no need of their network. Call `verify` first."""
        prefix, weights = f"{self.weights_prefix}/", {}
        with ExitStack() as stack:
            opened = cache(lambda file: stack.enter_context(safe_open(self.path / file, "pt")))
            for name, stored in self.metadata.tensors.items():
                if name.startswith(prefix):
                    runs = sorted(stored.runs, key=lambda run: run[1])
                    values = torch.cat([opened(file).get_tensor(name) for file, _, _ in runs])
                    weights[name.removeprefix(prefix)] = values.view(stored.shape)
        return weights

    def network(self, config: Config | None = None) -> nn.Module:
        """The whole network, in evaluation mode. Call `verify` first."""
        config = config or self.config()
        return self.fill_weights(
            build(config.model, config.moe, shape_of(self.metadata.data), config.run.seed)
        )


def find(path: Path, best: bool = False) -> Checkpoint:
    """The checkpoint at `path`, or the last or best one of the run there, pinned."""
    for _ in range(FIND_TRIES):
        if found := _find(path, best):
            return found
        time.sleep(0.01)
    raise UserError(f"the job in {path} deletes its checkpoints too quickly; raise its checkpoint.keep")


def _find(path: Path, best: bool) -> Checkpoint | None:
    """None if a live job deleted it meanwhile."""
    is_checkpoint = (path / SUMS).exists() or (path / MANIFEST).exists()
    # Listed twice, as one listing can miss both the checkpoint that comes and the one that goes.
    if not (paths := [path] if is_checkpoint else listed(path) or listed(path)):
        raise UserError(f"{path} holds no checkpoint; give a run folder, as run.dir names it")
    if not (last := Checkpoint(paths[-1])).pin():
        return None
    if not best:
        return last
    if last.metadata.best is None:
        raise UserError(
            f"{path} has no best checkpoint, as that is chosen on a validation split; "
            "drop --best to use the last one, or train with data.validation"
        )
    if is_checkpoint:
        raise UserError(f"{path} is one checkpoint, so --best has no choice; drop it, or give the run folder")
    if (chosen := Checkpoint(folder_of(path, last.metadata.best.step))).pin():
        return chosen
    if chosen.path.exists() or listed(path)[-1] != last.path:
        return None
    raise UserError(f"the best checkpoint, {chosen.path}, was removed or set aside as damaged; drop --best")
