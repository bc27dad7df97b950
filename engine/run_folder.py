"""Claiming a run folder, and deciding what a job resumes from."""

import fcntl
import json
import platform
import secrets
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import torch
import yaml

from pmoe.data.config import DataConfig
from pmoe.data.dataset import Dataset
from pmoe.engine import checkpoint
from pmoe.engine.checkpoint import MANIFEST, Best, Checkpoint, Damaged
from pmoe.engine.config import Config
from pmoe.engine.layout import expert_ranks
from pmoe.engine.metrics import cannot_write
from pmoe.engine.recipe import LENGTHS, keys_of
from pmoe.engine.world import World
from pmoe.errors import UserError

LOCK = ".pmoe-run"
"""Marks a folder as a run. The live job holds a lock on it, which dies with the job."""
SHARING_SECONDS = 10
FREE_SECTIONS = ("parallel.", "log.", "eval.", "checkpoint.")
FREE_KEYS = {"run.dir", "train.stop_at", "train.compile", "model.recompute", *LENGTHS} | {
    f"data.{key}" for key in DataConfig.FREE_ON_RESUME
}


@contextmanager
def claim(run: Path, world: World) -> Iterator[None]:
    """Holds the folder for this job, having proved that all ranks see it."""
    with ExitStack() as stack:
        token = world.control.first(lambda: _lock(run, stack))
        try:
            world.control.each(lambda: _await(run / token, world.rank))
        finally:
            if world.rank == 0:
                (run / token).unlink(missing_ok=True)
        yield


def _lock(run: Path, stack: ExitStack) -> str:
    try:
        run.mkdir(parents=True, exist_ok=True)
        # A copy made with `cp run/*` lacks the mark, and a new volume comes with lost+found.
        is_run = (run / LOCK).exists() or any((path / MANIFEST).exists() for path in checkpoint.listed(run))
        if not is_run and any(path.name != "lost+found" for path in run.iterdir()):
            raise UserError(f"run.dir={run} holds files but is not a pmoe run; choose a new or empty folder")
        fcntl.flock(stack.enter_context((run / LOCK).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
        for stale in run.glob(".shared-*"):
            stale.unlink()
        token = f".shared-{secrets.token_hex(8)}"
        (run / token).touch()
    except BlockingIOError as error:
        raise UserError(
            f"another job is running in run.dir={run}; end it, or choose another folder"
        ) from error
    except OSError as error:
        raise UserError(f"cannot use run.dir={run}: {error.strerror}; choose another folder") from error
    return token


def _await(token: Path, rank: int) -> None:
    deadline = time.monotonic() + SHARING_SECONDS
    while not token.exists():
        if time.monotonic() > deadline:
            raise UserError(
                f"rank {rank} on {platform.node()} does not see rank 0's run.dir={token.parent}; "
                "put it on a file system that all nodes share"
            )
        time.sleep(0.1)


def check_data(dataset: Dataset, world: World) -> None:
    """Each node may have its own copy, under the same path."""
    fingerprints = world.control.gather(dataset.fingerprint)
    if others := [rank for rank, each in enumerate(fingerprints) if each != fingerprints[0]]:
        raise UserError(
            f"rank {others[0]} finds other data at data.shards than rank 0; copy the same to all nodes"
        )


def damage(found: Checkpoint, world: World) -> str | None:
    """What is wrong with a checkpoint's files, which the ranks check between them."""

    def check() -> str | None:
        try:
            found.verify(world.rank, world.size)
        except Damaged as error:
            return str(error)
        return None

    return next(filter(None, world.control.each(check)), None)


def last_good(run: Path, world: World) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The newest sound checkpoint, and what is wrong with each one after it."""
    damaged: dict[Path, str] = {}
    for path in reversed(world.control.first(lambda: checkpoint.listed(run))):
        found = Checkpoint(path)
        if not (fault := damage(found, world)):
            return found, damaged
        damaged[path] = fault
    if damaged:
        raise UserError(
            f"no checkpoint in {run} is sound: {'; '.join(damaged.values())}. "
            "Restore one from a copy, or start again in another run.dir"
        )
    return None, damaged


def best_left(run: Path, saved: Checkpoint, world: World) -> tuple[Best | None, dict[Path, str]]:
    """The best checkpoint, or what is wrong with it. If it is lost, the next evaluation takes its place."""
    best = saved.manifest.best
    if best is None or best.step == saved.manifest.step:
        return best, {}
    path = checkpoint.folder_of(run, best.step)
    if not world.control.first(path.exists):
        return None, {}
    return (None, {path: fault}) if (fault := damage(Checkpoint(path), world)) else (best, {})


def set_aside(damaged: dict[Path, str]) -> None:
    for path, fault in damaged.items():
        aside = path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
        print(f"pmoe: {fault}; set aside as {aside.name}", file=sys.stderr)


def check_resume(saved: Checkpoint, config: Config, steps: int, data_fingerprint: str) -> None:
    """Refuses to go on from a checkpoint with anything that would have changed it."""
    run, manifest = config.run.dir, saved.manifest
    before, now = keys_of(saved.config), keys_of(config)
    # Only BatchNorm and a per-image head's losses see where the micro-batches are cut.
    free = FREE_KEYS | ({"train.accumulate"} if config.model.kind in ("vit", "two_layer") else set())
    changed = [
        f"{key}={now.get(key)} (it was {before.get(key)})"
        for key in before | now
        if before.get(key) != now.get(key)
        and (key == "parallel.batch_norm" or not (key in free or key.startswith(FREE_SECTIONS)))
    ]
    if steps < manifest.steps:
        changed.append(f"train.epochs or train.steps giving {steps} steps (it was {manifest.steps})")
    if not changed and data_fingerprint != manifest.data_fingerprint:
        changed.append(f"other data at data.shards={now['data.shards']} (it was {before['data.shards']})")
    if changed:
        raise UserError(
            f"cannot resume {run} with {', '.join(changed)}; change that back, or set another run.dir"
        )


def describe(run: Path, config: Config, world: World) -> None:
    """Writes `config.yaml` and `env.json`."""
    env = {
        "python": platform.python_version(),
        **{package: version(package) for package in ("pmoe", "torch", "deepspeed")},
        "platform": platform.platform(),
        "device": torch.cuda.get_device_name() if world.device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "ranks": world.size,
        "expert_ranks": expert_ranks(config, world.size, world.node_ranks),
    }
    resolved = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
    for name, text in (("config.yaml", resolved), ("env.json", json.dumps(env, indent=2) + "\n")):
        try:
            # By a rename, as this may be the very recipe that the job was started from.
            (run / ".new").write_text(text, "utf-8")
            (run / ".new").replace(run / name)
        except OSError as error:
            raise cannot_write(run / name, error) from error
