"""The style that all figures share. It needs no display."""

import io
import warnings
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler

# Okabe and Ito's colours, which the colour-blind can tell apart.
COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555", "#b8ad1c"]
MAX_LABELS = 40
STYLE: dict[Any, Any] = {
    "axes.prop_cycle": cycler(linestyle=["-", "--", ":"]) * cycler(color=COLOURS),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.formatter.useoffset": False,
    "axes.grid": True,
    "axes.titlesize": 10,
    "grid.alpha": 0.25,
    "errorbar.capsize": 3,
    "font.size": 9,
    "legend.frameon": False,
    "lines.markersize": 4,
    # Users name the classes and models, and a `$` there is not mathematics.
    "text.parse_math": False,
    "svg.fonttype": "none",
}


def panels(count: int, across: int = 3, size: tuple[float, float] = (4, 3)) -> tuple[Figure, list[Axes]]:
    """A figure of `count` panels, in rows of `across`. `size` is one panel's, in inches."""
    matplotlib.rcParams.update(STYLE)
    across = min(across, count)
    down = -(-count // across)
    figure = Figure((size[0] * across, size[1] * down), dpi=120, layout="constrained")
    return figure, [figure.add_subplot(down, across, place + 1) for place in range(count)]


def heat_map(
    axes: Axes, shares: np.ndarray, rows: Sequence[str], columns: Sequence[str], largest: float | None = None
) -> None:
    """Shares from 0 to 1, with their percentages where those fit."""
    largest = largest or np.nanmax(shares) or 1
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=largest, aspect="auto", interpolation="none")
    axes.grid(False)
    for axis, names in ((axes.yaxis, rows), (axes.xaxis, columns)):
        every = max(1, -(-len(names) // MAX_LABELS))
        axis.set_ticks(range(0, len(names), every), names[::every])
    if max(shares.shape) <= 12:
        for (row, column), share in np.ndenumerate(shares):
            colour = "white" if share > 0.6 * largest else "black"
            text = "" if np.isnan(share) else f"{100 * share:.0f}"
            axes.text(column, row, text, ha="center", va="center", color=colour, size=8)


def shortened(name: str, length: int) -> str:
    return name if len(name) <= length else f"{name[: length - 1]}…"


def render(figure: Figure, kind: str = "png") -> bytes:
    """The bytes of a `png` or `svg` file."""
    file = io.BytesIO()
    with warnings.catch_warnings():
        # An SVG keeps its text as text, and a browser has the glyphs that matplotlib's font lacks.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure.savefig(file, format=kind)
    return file.getvalue()
