"""What is where in a run folder. Imports no torch."""

import json
from contextlib import suppress
from pathlib import Path

from pmoe.address import Address
from pmoe.folders import Output

RECIPE, ENV, MANIFEST = "config.yaml", "env.json", "checkpoint.json"


def listed(run: Path) -> list[Path]:
    """A run's complete checkpoints, oldest first."""
    paths = [path for path in run.glob("checkpoints/step-*") if path.name[5:].isdecimal()]
    return sorted(paths, key=step_of)


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("step-"))


def folder_of(run: Path, step: int) -> Path:
    return run / "checkpoints" / f"step-{step:08d}"


RUN = Output("run", lambda run: any((path / MANIFEST).exists() for path in listed(run)), option="run.dir=")


def working_directory(run: Path) -> str:
    """Of the job that wrote the run's `config.yaml`, if that is known."""
    with suppress(OSError, ValueError, KeyError):
        return json.loads((run / ENV).read_bytes())["working_directory"]
    return ""


def locate(shards: str, started_in: str) -> str:
    """A stored `data.shards`, which may be relative to another working directory than this one."""
    there = Path(started_in, shards)
    if shards == "digits" or Address(shards).scheme or Path(shards).exists() or not there.exists():
        return shards
    return str(there)
