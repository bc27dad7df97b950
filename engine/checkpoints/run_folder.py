"""Claiming a run folder on all ranks, and finding what a job resumes from."""

import json
import platform
import secrets
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import torch

from pmoe import folders
from pmoe.data.loading.dataset import Dataset
from pmoe.engine.checkpoints.checkpoint import Best, Checkpoint, Damaged
from pmoe.engine.checkpoints.saver import sync
from pmoe.engine.config import resume
from pmoe.engine.config.resume import History
from pmoe.engine.config.run_files import ENV, RECIPE, RUN, folder_of, listed
from pmoe.engine.config.sections import Config
from pmoe.engine.runtime.world import World
from pmoe.errors import UserError

SHARING_SECONDS = 10


@contextmanager
def claim(run: Path, world: World) -> Iterator[None]:
    """Holds the folder for this job, having proved that checkpoints can be saved in it by all ranks."""
    with ExitStack() as stack:
        world.control.first(lambda: stack.enter_context(folders.claim(run, RUN)))
        with scratch(run, world):
            pass
        yield


@contextmanager
def scratch(run: Path, world: World) -> Iterator[Path]:
    """A new folder that all ranks see, in a claimed run folder. Those of killed jobs go with it."""
    try:
        folder = run / world.control.first(lambda: _rehearse_a_save(run))
        world.control.each(lambda: _await(folder, world.rank))
        yield folder
    finally:
        for path in run.glob(".shared-*") if world.rank == 0 else ():
            shutil.rmtree(path, ignore_errors=True)


def _rehearse_a_save(run: Path) -> str:
    """Gives the name of a new folder, for the other ranks to look for."""
    token = f".shared-{secrets.token_hex(8)}"
    try:
        (partial := run / f"{token}-partial").mkdir()
        (partial / "file").touch()
        sync(partial)
        partial.rename(run / token)
    except OSError as error:
        raise UserError(
            f"run.dir={run} is on a file system that cannot sync or rename a folder ({error.strerror}), "
            "which every checkpoint needs; choose another, or mount gcsfuse with --rename-dir-limit=10000"
        ) from error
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
    if other := world.control.first_unlike_rank_0(dataset.fingerprint):
        raise UserError(
            f"rank {other} finds other data at data.shards than rank 0; copy the same to all nodes"
        )


def damage(found: Checkpoint, world: World) -> str | None:
    """What is wrong with a checkpoint's files, which the ranks check between them."""

    def check() -> str | None:
        try:
            found.verify(world.rank, world.size)
        except Damaged as error:
            return str(error)
        return None

    return world.control.lowest(world.control.each(check))


def last_good(run: Path, world: World) -> tuple[Checkpoint | None, dict[Path, str]]:
    """The newest valid checkpoint, and what is wrong with each one after it."""
    damaged: dict[Path, str] = {}
    for path in reversed(world.control.first(lambda: listed(run))):
        found = Checkpoint(path)
        if not (fault := damage(found, world)):
            return found, damaged
        damaged[path] = fault
    if damaged:
        raise UserError(
            f"no checkpoint in {run} is valid: {'; '.join(damaged.values())}. "
            "Restore one from a copy, or start again in another run.dir"
        )
    return None, damaged


def best_left(run: Path, saved: Checkpoint, world: World) -> tuple[Best | None, dict[Path, str]]:
    """The best checkpoint, or what is wrong with it. If it is lost, the next evaluation takes its place."""
    best = saved.metadata.best
    if best is None or best.step == saved.metadata.step:
        return best, {}
    path = folder_of(run, best.step)
    if not world.control.first(path.exists):
        return None, {}
    return (None, {path: fault}) if (fault := damage(Checkpoint(path), world)) else (best, {})


def set_aside(damaged: dict[Path, str]) -> None:
    for path, fault in damaged.items():
        aside = path.rename(path.with_name(f"damaged-{path.name}-{time.time_ns()}"))
        print(f"pmoe: {fault}; set aside as {aside.name}", file=sys.stderr)


def check_resume(saved: Checkpoint, config: Config, dataset: Dataset, amend: bool) -> History:
    """Refuses to go on from a checkpoint with anything that would have changed it. Gives the run's past."""
    metadata, began = saved.metadata, resume.earlier_config(saved.path, saved.metadata.config, config)
    same_task = not resume.changes(began, began.model_copy(update={"data": config.data}), resume.FREE)
    moved = "" if began.data.shards == config.data.shards else f" (it was {began.data.shards})"
    if same_task and dataset.fingerprint != metadata.data_fingerprint:
        raise UserError(
            f"cannot resume {config.run.dir} with other data at data.shards={config.data.shards}{moved}; "
            f"give the data that it began with, or set another run.dir"
        )
    amended = resume.amendments(began, metadata.step, config, dataset.counts["train"], amend)
    ended = [metadata.step] if metadata.step == metadata.steps else []
    return History(finished=sorted({*metadata.finished, *ended}), amendments=metadata.amendments + amended)


def describe(
    run: Path, config: Config, history: History, split: str, world: World, expert_ranks: int
) -> None:
    """Writes `config.yaml` and `env.json`."""
    env = {
        "python": platform.python_version(),
        **{package: version(package) for package in ("pmoe", "torch", "deepspeed")},
        "platform": platform.platform(),
        "device": torch.cuda.get_device_name() if world.device.type == "cuda" else "cpu",
        "threads": torch.get_num_threads(),
        "ranks": world.size,
        "expert_ranks": expert_ranks,
        "working_directory": str(Path.cwd()),
        "eval_split": split,
    }
    folders.write(run / RECIPE, resume.recipe_text(config, history))
    folders.write(run / ENV, json.dumps(env, indent=2) + "\n")
