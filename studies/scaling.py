"""The points of a scaling study, and where their results are kept. Imports no torch."""

import hashlib
import itertools
import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from pmoe.engine import layout
from pmoe.engine.config import Config
from pmoe.engine.recipe import keys_of, make_config
from pmoe.errors import UserError
from pmoe.studies.tables import Row

VERSION = 1


class Point(NamedTuple):
    mode: str
    """`strong` keeps the global batch, and `weak` each rank's."""
    series: str
    spread: int
    """The size of an expert group, where there are ranks enough."""
    ranks: int
    config: Config

    def file(self, out: Path) -> Path:
        """Named by all that was measured, so that a changed study never reads a stale result."""
        digest = hashlib.sha256(f"{VERSION} {self.config.model_dump_json()}".encode()).hexdigest()
        return out / "points" / f"{self.ranks}-ranks-{digest[:12]}.json"

    def result(self, out: Path) -> Row | None:
        return json.loads(self.file(out).read_text()) if self.file(out).exists() else None


def plan(
    config: Config,
    ranks: Sequence[int],
    expert_ranks: Sequence[int] | None,
    experts: Sequence[int] | None,
    node_ranks: int,
) -> list[Point]:
    """Every series on every number of ranks. The recipe's batch size is that of the fewest ranks."""
    size, fewest = config.train.batch_size, min(ranks)
    if size % fewest:
        raise UserError(
            f"train.batch_size={size} cannot be split over {fewest} ranks; use a multiple of {fewest}"
        )
    spreads: list[int | None] = [*expert_ranks] if expert_ranks else [config.parallel.expert_ranks]
    variants = [(0, None), *itertools.product([n for n in experts or [config.moe.experts] if n], spreads)]
    # One thread, or a single CPU rank would take all the cores and more ranks could add none.
    common = keys_of(config) | {
        "data.shards": config.data.shards,
        "parallel.threads": config.parallel.threads or 1,
    }
    points = []
    for mode, (count, spread), world in itertools.product(("strong", "weak"), variants, sorted(set(ranks))):
        largest = (spread or math.gcd(count, node_ranks)) if count else 1
        keys = common | {
            "moe.experts": count,
            "parallel.expert_ranks": math.gcd(largest, world),
            "train.batch_size": size if mode == "strong" else size // fewest * world,
        }
        point = make_config(keys)
        layout.expert_ranks(point, world, node_ranks)
        layout.batch_rows(point, 0, world)
        series = f"{count} experts" + f" over {spread}" * bool(spread) if count else "dense"
        points.append(Point(mode, series, largest, world, point))
    return points


def pending(points: Sequence[Point], out: Path, ranks: int) -> list[Point]:
    """Those still to measure on this many ranks. Points that are the same run count once."""
    files = {point.file(out): point for point in points if point.ranks == ranks}
    return [point for file, point in files.items() if not file.exists()]


def table(points: Sequence[Point], out: Path) -> list[Row]:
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
