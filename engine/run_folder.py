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
from pmoe.engine import checkpoint
from pmoe.engine.checkpoint import Checkpoint, Damaged
from pmoe.engine.config import Config
from pmoe.engine.layout import expert_ranks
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
                (run / token).unlink()
        yield


def _lock(run: Path, stack: ExitStack) -> str:
    try:
        run.mkdir(parents=True, exist_ok=True)
        if not (run / LOCK).exists() and not checkpoint.listed(run) and any(run.iterdir()):
            raise UserError(f"run.dir={run} holds files but is not a pmoe run; choose a new or empty folder")
        fcntl.flock(stack.enter_context((run / LOCK).open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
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


def damage(found: Checkpoint, world: World) -> str | None:
    """What is wrong with a checkpoint's files, which the ranks check between them."""

    def check() -> str | None:
        try:
            found.verify(world.rank, world.size)
        except Damaged as error:
            return str(error)
        return None

    return next(filter(None, world.control.each(check)), None)


def last_good(run: Path, world: World) -> Checkpoint | None:
    """The newest sound checkpoint. Damaged ones after it are named and set aside."""
    damaged: dict[Path, str] = {}
    for path in reversed(world.control.first(lambda: checkpoint.listed(run))):
        found = Checkpoint(path)
        if fault := damage(found, world):
            damaged[path] = fault
        else:
            world.control.first(lambda: _set_aside(damaged))
            return found
    if damaged:
        raise UserError(
            f"no checkpoint in {run} is sound: {'; '.join(damaged.values())}. "
            "Restore one from a copy, or start again in another run.dir"
        )
    return None


def _set_aside(damaged: dict[Path, str]) -> None:
    for path, fault in damaged.items():
        aside = path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
        print(
            f"pmoe: {fault}; set aside as {aside.name}, and using the checkpoint before it", file=sys.stderr
        )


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
    (run / "config.yaml").write_text(resolved, "utf-8")
    (run / "env.json").write_text(json.dumps(env, indent=2) + "\n")
