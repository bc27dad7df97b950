"""A study's figures. Error bars are one standard deviation over seeds."""

import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter

from pmoe.engine.monitoring.metrics import shown
from pmoe.studies import plots
from pmoe.studies.tables import Row

COSTS = {"samples": "training samples", "seconds": "training time, s", "flops": "training FLOPs"}
MAX_MAPS = 16


def _label(keys: Sequence[str], values: Sequence[Any]) -> str:
    return ", ".join(
        str(value) if key == "model" else f"{key.rpartition('.')[2]}={value}"
        for key, value in zip(keys, values, strict=True)
    )


def _scale(metric: str) -> int:
    return 100 if metric == "accuracy" else 1


def _bars(axes: Axes, places: Sequence[Any], rows: Sequence[Row], metric: str, **style: Any) -> Any:
    heights, errors = (
        [_scale(metric) * (row[name] or 0) for row in rows] for name in (metric, f"{metric}_std")
    )
    return axes.errorbar(places, heights, errors, marker="o", **style)


def against_costs(
    variants: Mapping[tuple[Any, ...], list[Row]], keys: Sequence[str], target: float, metric: str
) -> Figure:
    """With one training size, the first panel is against the variant instead."""
    figure, panels = plots.panels(len(COSTS), size=(4.2, 3.6))
    labels = [_label(keys, values) for values in variants]
    one_size = len({row["samples"] for curve in variants.values() for row in curve}) == 1
    for axes, (name, title) in zip(panels, COSTS.items(), strict=True):
        by_variant = one_size and name == "samples"
        lines = [
            _bars(axes, [place] if by_variant else [row[name] for row in curve], curve, metric)
            for place, curve in enumerate(variants.values())
        ]
        axes.axhline(_scale(metric) * target, color="grey", linestyle=":", linewidth=1)
        axes.set_ylabel(f"test {metric}, %" if _scale(metric) == 100 else f"test {metric}")
        if by_variant:
            axes.set_xticks(range(len(labels)), labels, rotation=30, ha="right")
        else:
            axes.set_xlabel(title)
    panels[-1].xaxis.set_major_formatter(EngFormatter())
    figure.legend(lines, labels, loc="outside right upper", ncols=1 + len(labels) // plots.MAX_LABELS)
    return figure


def success(summary: Sequence[Row], keys: Sequence[str], target: float, metric: str) -> Figure:
    """The share of seeds that reach the target, over the grid's first key and the training size."""
    axis, others = keys[1], [keys[0], *keys[2:]]
    values = list(dict.fromkeys(row[axis] for row in summary))
    sizes = sorted({row["samples"] for row in summary})
    maps: dict[str, np.ndarray] = {}
    for row in summary:
        title = _label(others, [row[key] for key in others])
        shares = maps.setdefault(title, np.full((len(sizes), len(values)), np.nan))
        shares[sizes.index(row["samples"]), values.index(row[axis])] = row["success"]
    figure, panels = plots.panels(len(maps))
    for axes, (title, shares) in zip(panels, maps.items(), strict=True):
        plots.heat_map(axes, shares, [*map(str, sizes)], [*map(str, values)], largest=1)
        axes.set(title=title, xlabel=axis, ylabel=COSTS["samples"])
        axes.invert_yaxis()
    figure.suptitle(f"Seeds that reach {shown(metric, target)}, %")
    return figure


def routing(shares: Sequence[Row], keys: Sequence[str]) -> Figure:
    """A map of the image for each of the first variants, at its largest training size, on one scale."""
    variants: dict[str, list[Row]] = {}
    for row in shares:
        variants.setdefault(_label(keys, [row[key] for key in keys]), []).append(row)
    maps = {}
    for label, rows in [*variants.items()][:MAX_MAPS]:
        samples = max(row["samples"] for row in rows)
        patches = sorted((r["row"], r["column"], r["share"]) for r in rows if r["samples"] == samples)
        down = patches[-1][0] + 1
        maps[f"{textwrap.fill(label, 36)}\n{samples:,} samples"] = np.array(
            [share for *_, share in patches]
        ).reshape(down, -1)
    figure, panels = plots.panels(len(maps), 4, (2.8, 3.1))
    largest = max(np.nanmax(each) for each in maps.values())
    for axes, (title, each) in zip(panels, maps.items(), strict=True):
        plots.heat_map(axes, each, [], [], largest)
        axes.set(title=title, aspect="equal")
    figure.suptitle("Each patch's share of the gate weight, %")
    return figure
