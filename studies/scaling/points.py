"""The points of a scaling study, and where their results are kept. Imports no torch."""

import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from pydantic_core import to_json

from pmoe.engine.config import layout
from pmoe.engine.config.keys import FIELDS, keys_of
from pmoe.engine.config.recipe import make_config, takes_moe
from pmoe.engine.config.sections import Config
from pmoe.errors import UserError
from pmoe.folders import Output
from pmoe.studies.tables import Row

VERSION = 1
DATA = "data_fingerprint"
NAMED_KEYS = {
    "model": (
        "kind width depth size dim heads patch pool norm_eps drop_path recompute dropout neurons init_std "
        "output options"
    ),
    "moe": (
        "router experts blocks last hidden patch kernel shared group capacity_factor capacity "
        "eval_capacity_factor gate renormalise k form priority dropless noise noise_decay bias_rate "
        "temperature input_norm input_dropout uniform_steps router_std losses"
    ),
    "task": "",
    "log": "every profile peak_tflops",
}
"""In these sections a point's name depends on these keys, in this order, and on others only where they are
set."""
LATER_KEYS = {
    "data": "balance crop_pct crop_mode interpolation mean std cutmix erase",
    "train": "cuda_graphs redraw freeze unfreeze class_weights loss",
    "optim": "lr_scales layer_decay min_lr timescale cooldown_steps",
}
"""The keys of other sections that version 0.1.0 lacked, on which a name depends only where they are set."""
NAMED_WORKERS = 2
"""In a name, an unset `data.workers` stands as its default in version 0.1.0."""
SCALING = Output(
    "scaling-study",
    lambda out: (
        (out / "points").is_dir() and any([*out.glob("points/*-ranks-*.json"), *out.glob("*-ranks.sbatch")])
    ),
)


def _named(config: Config) -> dict[str, Any]:
    tree = config.model_dump(mode="json")
    if config.data.workers is None:
        tree["data"]["workers"] = NAMED_WORKERS
    for section, names in LATER_KEYS.items():
        changed = getattr(config, section).model_dump(exclude_defaults=True)
        for name in set(names.split()) - changed.keys():
            del tree[section][name]
    for section, names in NAMED_KEYS.items():
        own = tree[section]
        defaults = {name: _default(f"{section}.{name}") for name in names.split() if name not in own}
        changed = getattr(config, section).model_dump(mode="json", exclude_defaults=True)
        tree[section] = {name: (defaults | own)[name] for name in names.split()} | changed
    return {section: keys for section, keys in tree.items() if keys}


def _default(key: str) -> Any:
    """As it is written, so 1.0 for a float."""
    field = FIELDS[key]
    return float(field.default) if field.annotation is float else field.default


class ScalingPoint(NamedTuple):
    mode: str
    """`strong` keeps the global batch, and `weak` each rank's."""
    series: str
    spread: int
    """The size of an expert group, where there are ranks enough."""
    ranks: int
    config: Config

    def file(self, out: Path) -> Path:
        """Named by all that was measured, so that a changed study never reads a stale result."""
        digest = hashlib.sha256(f"{VERSION} ".encode() + to_json(_named(self.config))).hexdigest()
        return out / "points" / f"{self.ranks}-ranks-{digest[:12]}.json"

    def result(self, out: Path) -> Row | None:
        if not self.file(out).exists():
            return None
        return {name: value for name, value in json.loads(self.file(out).read_text()).items() if name != DATA}


def plan(
    config: Config,
    ranks: Sequence[int],
    expert_ranks: Sequence[int] | None,
    experts: Sequence[int] | None,
    node_ranks: int,
    images: int = 2**24,
) -> list[ScalingPoint]:
    """Every series on every number of ranks. The recipe's batch size is that of the fewest ranks.

    No batch may be larger than the number of training `images`.
    """
    if not takes_moe(config.model.kind):
        raise UserError(
            f"a scaling study sets moe.experts; give model.kind={config.model.kind} the argument `moe`"
        )
    size, fewest = config.train.batch_size, min(ranks)
    _check_batch(config, ranks, experts, images)
    spreads: list[int | None] = [*expert_ranks] if expert_ranks else [config.parallel.expert_ranks]
    variants = [(0, None), *itertools.product([n for n in experts or [config.moe.experts] if n], spreads)]
    # One thread, or a single CPU rank would take all the cores and more ranks could add none.
    common = keys_of(config) | {"parallel.threads": config.parallel.threads or 1}
    points = []
    for mode, (count, spread), world in itertools.product(("strong", "weak"), variants, sorted(set(ranks))):
        largest = (spread or math.gcd(count, node_ranks)) if count else 1
        keys = common | {
            "moe.experts": count,
            "parallel.expert_ranks": math.gcd(largest, world),
            "train.batch_size": size if mode == "strong" else size // fewest * world,
        }
        point = make_config(keys)
        layout.check_expert_ranks(count, point.parallel.expert_ranks, world)
        series = (f"{count} experts over {spread}" if spread else f"{count} experts") if count else "dense"
        points.append(ScalingPoint(mode, series, largest, world, point))
    return points


def _check_batch(config: Config, ranks: Sequence[int], experts: Sequence[int] | None, images: int) -> None:
    """For all points at once, so that the size that it names works for all. Padding would blur a study."""
    size, most = config.train.batch_size, images // max(ranks) * min(ranks)
    routed = make_config(keys_of(config), {"moe.experts": max(experts)}) if experts else config
    unit = layout.batch_unit(routed) * math.lcm(*ranks)
    if size % unit == 0 and size <= most:
        return
    listed = ", ".join(map(str, ranks))
    cause = f"cannot be split over {listed} ranks" if size % unit else f"would grow past the {images} images"
    if works := min(max(size // unit, 1), most // unit) * unit:
        raise UserError(f"train.batch_size={size} {cause}; use train.batch_size={works}")
    raise UserError(f"train.batch_size={size} {cause}, as would any other; give fewer --ranks, or more data")


def refuse_other_data(points: Sequence[ScalingPoint], out: Path, fingerprint: str) -> None:
    for point in points:
        if point.file(out).exists() and json.loads(point.file(out).read_text()).get(DATA) not in (
            None,
            fingerprint,
        ):
            raise UserError(
                f"{out} was measured on other data than is now at data.shards={point.config.data.shards}; "
                "put that data back, or use another --out"
            )


def pending(points: Sequence[ScalingPoint], out: Path, ranks: int) -> list[ScalingPoint]:
    """Those still to measure on this many ranks. Points that are the same run count once."""
    files = {point.file(out): point for point in points if point.ranks == ranks}
    return [point for file, point in files.items() if not file.exists()]


def table(points: Sequence[ScalingPoint], out: Path) -> list[Row]:
    """The measured points. Efficiency is images/s for each rank, against the series' fewest ranks."""
    rows = []
    firsts: dict[tuple[str, str], float] = {}
    for point in points:
        if result := point.result(out):
            each = result["images_per_s"] / point.ranks
            firsts.setdefault((point.mode, point.series), each)
            row = {"mode": point.mode, "series": point.series, "ranks": point.ranks}
            row |= {
                "expert_ranks": point.config.parallel.expert_ranks,
                "batch": point.config.train.batch_size,
            }
            rows.append(row | {"efficiency": each / firsts[point.mode, point.series]} | result)
    return rows
