"""What a sweep checks before its first run: that each can run, and that the stored ones are its own."""

import json
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from pmoe import folders
from pmoe.data.config import DataConfig
from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.checkpoints.checkpoint import Checkpoint, Damaged, find, sha256
from pmoe.engine.config import resume, run_files
from pmoe.engine.config.keys import flatten
from pmoe.engine.config.recipe import stored_config
from pmoe.engine.config.schedule import Schedule
from pmoe.engine.config.yaml_text import read_yaml
from pmoe.errors import UserError
from pmoe.studies.sweep.result import Result
from pmoe.studies.sweep.study import Point, Study

SOURCES = ".train-init.json"
FREE = tuple(key for key in resume.FREE if key not in ("data.shards", "eval."))
"""Stricter than a run's own resume: the evaluations are in the tables, and the address may be."""


def check_study(study: Study, results: Sequence[Result | None]) -> None:
    @cache
    def describe(data: DataConfig) -> tuple[str, dict[str, int]] | UserError:
        try:
            dataset = open_dataset(data, 0)
        except UserError as error:
            return error
        return dataset.fingerprint, dataset.counts

    stored = [_stored_fingerprint(point, result) for point, result in zip(study.points, results, strict=True)]
    fingerprints: dict[DataConfig, str] = {}
    for point, result, trained_on in zip(study.points, results, stored, strict=True):
        data = point.config.data
        try:
            if not isinstance(found := describe(data), UserError):
                fingerprints[data], counts = found
                Schedule(point.config, counts["train"])
                if study.options.best and "validation" not in counts:
                    raise UserError(
                        "study.best=true needs a validation split; drop it, or set "
                        f"data.validation={max(1, counts['train'] // 10)}"
                    )
            # Runs that are done can be tabulated without their data.
            elif result is None:
                raise found
        except UserError as error:
            raise UserError(f"{point.folder.name}: {error}") from None
        if trained_on and trained_on != fingerprints.setdefault(data, trained_on):
            raise UserError(
                f"{point.folder} was run on other data than is now at data.shards={data.shards}; "
                "put that data back, or use another --out"
            )
    _refuse_other_weights(study, any(stored))


def _refuse_other_weights(study: Study, has_runs: bool) -> None:
    """Keeps the checksums of each `train.init` that is on disk, as more seeds must start from the same."""
    file, now = study.out / SOURCES, {}
    for name in {point.config.train.init for point in study.points if point.config.train.init}:
        if run_files.listed(path := Path(name).expanduser()):
            path = find(path).path
        if files := [path] if path.is_file() else sorted(path.glob("*.safetensors")):
            now[name] = list(map(sha256, files))
    before = json.loads(file.read_bytes()) if has_runs and file.exists() else {}
    for name in (name for name in now if before.get(name, now[name]) != now[name]):
        raise UserError(
            f"the runs in {study.out} began from other weights than are now at train.init={name}; "
            "put those back, or use another --out"
        )
    if now:
        folders.write(file, json.dumps(before | now))


def _stored_fingerprint(point: Point, result: Result | None) -> str:
    """Of the data that the point's run was trained on, if there is one. Refuses one of another recipe."""
    saved = run_files.listed(point.folder)
    if not saved and not (point.folder / Result.FILE).exists():
        return ""
    stored = flatten(read_yaml(point.folder / run_files.RECIPE))
    if other := resume.other_code(stored, point.config):
        raise _other_recipe(point, [other])
    before = stored_config(point.folder, stored, trust_code=True)
    changed = resume.changes(before, resume.settle(point.config, before), FREE)
    fingerprint = result.data_fingerprint if result else ""
    for path in saved[-1:]:
        try:
            metadata = Checkpoint(path).metadata
        except Damaged:
            # The run itself will set it aside, and check the one before.
            continue
        if metadata.amendments:
            raise UserError(f"{point.folder} was amended, so it is no run of this study; remove it")
        fingerprint = metadata.data_fingerprint
    if changed:
        raise _other_recipe(point, changed)
    return fingerprint


def _other_recipe(point: Point, changed: list[resume.Amendment]) -> UserError:
    was = "; ".join(f"{each.key}={each.before}, not {each.after}" for each in changed)
    return UserError(f"{point.folder} was run with {was}. Change that back, or use another --out")
