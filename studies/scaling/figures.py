"""The figures of a scaling study."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from pmoe.engine.monitoring.profiling import PHASES
from pmoe.studies.plots import panels, render
from pmoe.studies.tables import Row

CURVES = {
    "images_per_s": "images/s",
    "efficiency": "efficiency",
    "peak_mb": "peak memory of a rank, MB",
    "sent_mb": "sent by a rank in a step, MB",
}


def _curves(axes: Axes, rows: Sequence[Row], column: str, title: str) -> None:
    for series in dict.fromkeys(row["series"] for row in rows):
        mine = [row for row in rows if row["series"] == series]
        axes.plot([row["ranks"] for row in mine], [row[column] for row in mine], marker="o", label=series)
    ranks = sorted({row["ranks"] for row in rows})
    axes.set_xscale("log", base=2)
    axes.set_xticks(ranks, map(str, ranks))
    axes.set(xlabel="ranks", title=title, ylim=(0, 1.1 * max(row[column] for row in rows) or 1))
    axes.legend()


def measured(rows: Sequence[Row]) -> bytes:
    figure, all_axes = panels(2 * len(CURVES), across=len(CURVES))
    rows = [row | {"sent_mb": row["all_to_all_mb"] + row["gradients_mb"]} for row in rows]
    for mode, row_of_axes in (("strong", all_axes[: len(CURVES)]), ("weak", all_axes[len(CURVES) :])):
        for axes, (column, title) in zip(row_of_axes, CURVES.items(), strict=True):
            _curves(axes, [row for row in rows if row["mode"] == mode], column, f"{mode} scaling: {title}")
    return render(figure)


def by_phase(rows: Sequence[Row]) -> bytes:
    figure, (axes,) = panels(1, size=(9, 1.5 + 0.3 * len(rows)))
    labels = [f"{row['mode']}, {row['series']}, ranks: {row['ranks']}" for row in rows]
    left = np.zeros(len(rows))
    for phase in PHASES:
        widths = np.array([row[f"{phase}_ms"] for row in rows])
        axes.barh(labels, widths, left=left, label=phase.replace("_", " "))
        left = left + widths
    axes.invert_yaxis()
    axes.set(xlabel="ms", title="A profiled step, by phase")
    figure.legend(loc="outside right upper")
    return render(figure)


def projected(rows: Sequence[Row]) -> bytes:
    figure, (speed, efficiency) = panels(2, size=(5, 3.5))
    _curves(speed, rows, "images_per_s", "Projection, not measured: images/s")
    _curves(efficiency, rows, "efficiency", "Projection, not measured: efficiency")
    return render(figure)
