"""A study file, and the runs that it stands for. Imports no torch, so that mistakes are reported at once."""

import hashlib
import itertools
import json
import math
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, NamedTuple
from urllib.parse import quote

from pydantic import Field, NonNegativeInt, PositiveInt, ValidationError

from pmoe.address import Address
from pmoe.engine.config.keys import TEXT_KEYS, Keys, flatten
from pmoe.engine.config.layout import check_batch
from pmoe.engine.config.recipe import SHIPPED, make_config, parse_overrides, recipe_keys
from pmoe.engine.config.sections import TASKS, Config
from pmoe.engine.config.yaml_text import read_yaml
from pmoe.errors import UserError
from pmoe.section import Section, explain

STUDIES = SHIPPED / "studies"
MAX_POINTS = 10_000
MAX_NAME = 255
"""Of a folder, in bytes, on most file systems."""
MANAGED = {
    "run.dir": "use --out",
    "run.seed": "use study.seeds",
    "data.samples": "use study.samples",
    "train.stop_at": "stop the sweep with Ctrl-C, or shorten train.epochs",
}


class StudyConfig(Section):
    """The `study` section. The rest of the file is a recipe that all models share."""

    models: Annotated[dict[str, dict[str, Any] | None], Field(min_length=1)]
    """For each name, its own recipe keys, with an optional `base`."""
    grid: dict[str, Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """Recipe keys, each with the values to try."""
    samples: Annotated[list[PositiveInt | None], Field(min_length=1)] = [None]  # noqa: RUF012
    """Training sizes. Default: the recipe's."""
    seeds: PositiveInt = 1
    """Trials of each point, with seeds from 0."""
    target: float | None = None
    """The accuracy, or the task's own metric, to reach. Default: the best mean that every variant reaches."""
    best: bool = False
    """Test the best checkpoint on validation, not the last."""
    hessian: NonNegativeInt = 0
    """Add each run's top eigenvalue and trace, on this many images of each split."""
    hessian_batch_size: PositiveInt = 50
    """How many of those images at a time, which changes only the speed and the memory."""
    inference: NonNegativeInt = 0
    """Add a table of inference costs at this batch size."""


class Point(NamedTuple):
    """One run."""

    variant: Keys
    """`model`, and the value of each key of the grid."""
    config: Config

    @property
    def folder(self) -> Path:
        return Path(self.config.run.dir)


class Study(NamedTuple):
    options: StudyConfig
    points: list[Point]
    out: Path


def load_study(name: str, out: Path, overrides: Iterable[str] = ()) -> Study:
    """By path or shipped name. Every point's recipe is checked before any is run."""
    path = next((p for p in (Path(name), STUDIES / f"{name}.yaml") if p.is_file()), None)
    if path is None:
        shipped = ", ".join(sorted(study.stem for study in STUDIES.glob("*.yaml")))
        raise UserError(f"no study {name}; give a YAML file, or one of: {shipped}")
    tree = read_yaml(path)
    section = tree.pop("study", None)
    if not isinstance(section, dict):
        raise UserError(f"{path} needs a `study` section, such as `study: {{samples: [100, 200], seeds: 3}}`")
    given = parse_overrides(map(_as_grid, overrides))
    options = _options({"models": {path.stem: {}}} | section, given)
    seeds = [given.pop("run.seed")] if "run.seed" in given else range(options.seeds)
    counts = [len(options.models), len(options.samples), *map(len, options.grid.values())]
    if (count := options.seeds * math.prod(counts)) > MAX_POINTS:
        raise UserError(f"{path} has {count:,} runs, past the limit of {MAX_POINTS:,}; split the study")

    base, points = tree.pop("base", None), []
    for model, own in options.models.items():
        own = dict(own or {})
        recipe = own.pop("base", base)
        layers = [flatten(tree), flatten(own), given]
        for key in MANAGED.keys() & {key for layer in (*layers, options.grid) for key in layer}:
            raise UserError(f"a sweep sets {key} itself; {MANAGED[key]}")
        under = recipe_keys(str(recipe), path.parent) if recipe else {}
        for *values, samples, seed in itertools.product(*options.grid.values(), options.samples, seeds):
            cell = {key: _guarded(value) for key, value in zip(options.grid, values, strict=True)}
            folder = out / "runs" / _name(model, cell | {"samples": samples, "seed": seed})
            place: Keys = {"run.dir": str(folder), "run.seed": seed, "train.stop_at": None}
            if samples:
                place["data.samples"] = samples
            try:
                config = make_config(under, *layers, cell, place)
                check_batch(config)
            except UserError as error:
                raise UserError(f"{path}, model {model}: {error}") from error
            points.append(Point({"model": model} | {key: _plain(cell[key]) for key in cell}, config))
    _refuse_twins(points)
    _check_score(points, options.target)
    return Study(options, points, out)


def _as_grid(override: str) -> str:
    """A key that takes text would take a list such as `moe.router=[top_k,soft]` for one value."""
    key, _, text = override.partition("=")
    return f"study.grid.{override}" if key in TEXT_KEYS and text[:1] + text[-1:] == "[]" else override


def _options(section: dict[str, Any], given: Keys) -> StudyConfig:
    """Takes from `given` the overrides that are the study's, and leaves the recipe's."""
    if not isinstance(section.get("grid") or {}, dict):
        raise UserError("study.grid must give each key a list, as in `grid: {moe.capacity: [2, 4]}`")
    grid, chosen = flatten(section.get("grid") or {}), given.pop("study.models", None)
    for key in list(given):
        if key in grid or key.startswith("study.grid."):
            grid[key.removeprefix("study.grid.")] = given.pop(key)
        elif key == "data.samples" or key.startswith("study."):
            section[key.partition(".")[2]] = given.pop(key)
    lists = {"grid": {key: _listed(values) for key, values in grid.items()}}
    try:
        options = StudyConfig.model_validate(section | lists | {"samples": _listed(section.get("samples"))})
    except ValidationError as error:
        if unknown := section.keys() - StudyConfig.model_fields.keys():
            raise UserError(
                f"unknown key study.{min(unknown)}; use {', '.join(StudyConfig.model_fields)}"
            ) from None
        raise UserError(explain(error, "study.")) from None
    if chosen is None:
        return options
    names = [str(name) for name in _listed(chosen)]
    if not names or set(names) - options.models.keys():
        raise UserError(f"study.models={chosen} must be a list out of [{','.join(options.models)}]")
    return options.model_copy(update={"models": {name: options.models[name] for name in names}})


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _guarded(value: Any) -> Any:
    """A grid's values go into folder names and tables. YAML takes `1e-3` for text."""
    if isinstance(value, str) and re.fullmatch(r"\d+\.?\d*[eE][-+]?\d+", value):
        return float(value)
    return Address(value) if isinstance(value, str) else value


def _plain(value: Any) -> Any:
    """Fit to be a table's cell and a dictionary's key."""
    return value if isinstance(value, str | int | float) else json.dumps(value, default=str)


def _name(model: str, values: Keys) -> str:
    parts = [model, *(f"{key}={value}" for key, value in values.items() if value is not None)]
    name = ",".join(quote(part, safe="=") for part in parts)
    if len(name) <= MAX_NAME:
        return name
    return f"{name[: MAX_NAME - 17]}-{hashlib.sha256(name.encode()).hexdigest()[:16]}"


def _check_score(points: list[Point], target: float | None) -> None:
    names = {point.config.task.kind for point in points}
    tasks = [TASKS.load(name) for name in names if name not in TASKS.shipped]
    metrics = {getattr(task, "metric", "loss") for task in tasks} | (
        {"accuracy"} if len(tasks) < len(names) else set()
    )
    if len(metrics) > 1:
        raise UserError(
            f"the study's tasks are scored by {' and '.join(sorted(metrics))}; make a study for each"
        )
    if metrics == {"accuracy"} and target is not None and not 0 < target <= 1:
        raise UserError(f"study.target={target:g}: an accuracy is above 0 and at most 1; write 95% as 0.95")


def _refuse_twins(points: list[Point]) -> None:
    """Two labels on one recipe would pass for a comparison."""
    seen: dict[str, Point] = {}
    for point in points:
        first = seen.setdefault(point.config.model_dump_json(exclude={"run": {"dir"}}), point)
        if first is not point:
            raise UserError(
                f"the runs {first.folder.name} and {point.folder.name} have the same recipe; "
                "remove a repeated value or model, or the override that makes them equal"
            )
