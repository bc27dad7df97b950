"""From a study's runs to its tables: means over seeds, and what it takes to reach the target."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from pmoe import folders
from pmoe.studies import plots
from pmoe.studies.sweep import curves
from pmoe.studies.sweep.result import ACCURACY, Result, Score
from pmoe.studies.sweep.study import Point, Study
from pmoe.studies.tables import Row, as_text, columns, write_csv

Variants = dict[tuple[Any, ...], list[Row]]
"""Rows by model and grid values."""


def _by(rows: Sequence[Row], keys: Sequence[str]) -> Variants:
    groups: Variants = {}
    for row in rows:
        groups.setdefault(tuple(row[key] for key in keys), []).append(row)
    return groups


def over_seeds(rows: Sequence[Row], keys: Sequence[str]) -> list[Row]:
    """Means and sample standard deviations. A mean is left empty unless every seed has a value."""
    summary = []
    for values, trials in _by(rows, [*keys, "samples"]).items():
        means: Row = dict(zip([*keys, "samples"], values, strict=True)) | {"seeds": len(trials)}
        for name in columns(trials):
            found = [trial.get(name) for trial in trials]
            if name not in (*means, "seed", "run") and None not in found:
                numbers = np.array(found, float).tolist()
                means[name] = statistics.mean(numbers)
                means[f"{name}_std"] = statistics.stdev(numbers) if len(numbers) > 1 else None
        summary.append(means)
    return summary


def _at_target(curve: Sequence[Row], target: float, score: Score, name: str, errors: int = 0) -> float | None:
    """A column where the mean score, improved by some standard errors, first reaches the target."""
    target *= score.sign
    heights = [
        score.sign * r[score.name] + errors * (r[f"{score.name}_std"] or 0) / math.sqrt(r["seeds"])
        for r in curve
    ]
    # A mean that is exactly the target may be rounded to just under it.
    place = next((place for place, height in enumerate(heights) if height >= target - 1e-9), None)
    if place is None:
        return None
    span = slice(max(place - 1, 0), place + 1)
    return float(np.interp(target, heights[span], [row[name] for row in curve[span]]))


def to_reach(curve: Sequence[Row], target: float, score: Score = ACCURACY) -> Row:
    """For one variant's means, in ascending training size: linear between sizes, and never beyond them."""
    samples = _at_target(curve, target, score, "samples")
    note = "at or below the smallest size" if samples == curve[0]["samples"] else "interpolated"
    return {
        "target": target,
        "samples": samples,
        "samples_low": _at_target(curve, target, score, "samples", 1),
        "samples_high": _at_target(curve, target, score, "samples", -1),
        "seconds": _at_target(curve, target, score, "seconds"),
        "flops": _at_target(curve, target, score, "flops"),
        "note": note if samples else f"not reached with {curve[-1]['samples']} samples",
    }


def _first_reached(result: Result, target: float) -> Row:
    first = next((each for each in result.evaluations if result.score.reaches(each.score, target)), None)
    return {f"reached_{name}": getattr(first, name, None) for name in ("epoch", "seconds", "flops")}


def _routing(done: Sequence[tuple[Point, Result]], keys: Sequence[str]) -> list[Row]:
    """Each patch's share of the gate weight, over the seeds. A head that routes whole images has no map."""
    shares = [
        point.variant | {"row": row, "column": column, "samples": result.row["samples"], "share": share}
        for point, result in done
        if np.size(result.routing) > 1
        for (row, column), share in np.ndenumerate(np.array(result.routing))
    ]
    return over_seeds(shares, [*keys, "row", "column"])


def write_summary(study: Study, done: Sequence[tuple[Point, Result]], inference: Sequence[Row]) -> str:
    """Writes the tables and figures of the runs that are done, and gives the main tables as text."""
    keys, out = list(study.points[0].variant), study.out
    rows = [point.variant | result.row for point, result in done]
    score, target = done[0][1].score, study.options.target
    if target is None:
        means = _by(over_seeds(rows, keys), keys).values()
        target = score.sign * min(max(score.sign * row[score.name] for row in curve) for curve in means)
    names = columns(rows)
    rows = [
        dict.fromkeys(names)
        | row
        | {"success": int(score.reaches(row[score.name], target)), **_first_reached(result, target)}
        | {"run": str(point.folder.relative_to(out))}
        for row, (point, result) in zip(rows, done, strict=True)
    ]
    summary = over_seeds(rows, keys)
    variants = {
        values: sorted(curve, key=lambda row: row["samples"]) for values, curve in _by(summary, keys).items()
    }
    targets = [
        dict(zip(keys, key, strict=True)) | to_reach(curve, target, score) for key, curve in variants.items()
    ]

    maps = _routing(done, keys)
    tables = {
        "results": rows,
        "summary": summary,
        "targets": targets,
        "routing": maps,
        "inference": inference,
    }
    for row in (*rows, *summary, *targets, *maps):
        row["split"] = "test"
    for row in rows:
        row["reached_split"] = "test" if row.get(f"validation_{score.name}") is None else "validation"
    # What an earlier command wrote, and this one does not, would pass for these runs'.
    for name in ("inference.csv", "success.png", "routing.csv", "routing.png"):
        (out / name).unlink(missing_ok=True)
    for name, table in tables.items():
        if table:
            write_csv(out / f"{name}.csv", table)
    folders.write(out / "curves.png", plots.render(curves.against_costs(variants, keys, target, score.name)))
    if len(keys) > 1:
        folders.write(out / "success.png", plots.render(curves.success(summary, keys, target, score.name)))
    if maps:
        folders.write(out / "routing.png", plots.render(curves.routing(maps, keys)))
    shown = [*keys, "samples", "seeds", "split", score.name, f"{score.name}_std", "seconds", "flops"]
    brief = [{name: row[name] for name in shown} for row in summary]
    return "\n\n".join(as_text(table) for table in (brief, targets, inference) if table)
