"""The figures of one run. B images, N patches, E experts, C channels, Y x X pixels."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator
from torch import Tensor

from pmoe.engine.monitoring.metrics import Metrics
from pmoe.studies import plots
from pmoe.studies.overlays import SHOWN_EXPERTS, most_used, overlay, shown_pixels
from pmoe.studies.routing import ObservedRouting

SHOWN_IMAGES = 6
MAX_POINTS = 500
CURVES = {
    "train/loss": "training loss",
    "eval/{metric}": "{split} {metric}",
    "eval/loss": "{split} loss",
    "train/lr": "learning rate",
    "train/grad_norm": "gradient norm",
    "perf/images_per_s": "images a second",
}


def _draw(axes: Axes, lines: Sequence[Metrics], tag: str, label: str = "") -> None:
    points = np.array([(line["step"], line[tag]) for line in lines if tag in line]).reshape(-1, 2)
    if len(points) > MAX_POINTS:
        points = np.array([part.mean(0) for part in np.array_split(points, MAX_POINTS)])
    if len(points):
        axes.plot(*points.T, label=label, marker="o" if len(points) < 30 else "", linewidth=1.2)
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))


def curves(lines: Sequence[Metrics], split: str, metric: str) -> Figure:
    titles = {tag.format(metric=metric): title for tag, title in CURVES.items()}
    figure, panels = plots.panels(len(titles), size=(3.6, 2.4))
    for axes, (tag, title) in zip(panels, titles.items(), strict=True):
        _draw(axes, lines, tag)
        axes.set_title(title.format(split=split, metric=metric))
    return figure


def expert_use(lines: Sequence[Metrics], layer: str, experts: int) -> Figure:
    """Over the training steps."""
    figure, (use, entropy, lost, norms) = plots.panels(4, 4, (2.7, 2.6))
    for expert in range(experts):
        _draw(use, lines, f"moe/{layer}/use/{expert}", str(expert))
    _draw(entropy, lines, f"moe/{layer}/entropy")
    _draw(lost, lines, f"moe/{layer}/uncovered", "patches with no expert")
    _draw(lost, lines, f"moe/{layer}/dropped", "choices dropped")
    for part in ("router", "expert"):
        _draw(norms, lines, f"moe/{layer}/{part}_grad_norm", part)
    use.set(title="each expert's share", ylim=(0, 1.3 * use.get_ylim()[1]))
    entropy.set(title="routing entropy, nats")
    lost.set(title="share left out", ylim=(-0.02, 1.02))
    norms.set(title="gradient norm")
    for axes in (use, lost, norms):
        if 0 < len(axes.lines) <= SHOWN_EXPERTS:
            axes.legend(ncols=4 if axes is use else 1, fontsize=7, handlelength=1, columnspacing=1)
    return figure


def class_by_expert(routing: ObservedRouting, classes: Sequence[str]) -> Figure:
    shares_KE = routing.by_class(len(classes)).numpy()
    figure, (axes,) = plots.panels(1, size=(7, 1 + 0.26 * min(len(classes), plots.MAX_LABELS)))
    names = [plots.shortened(name, 32) for name in classes]
    plots.heat_map(axes, shares_KE, names, [*map(str, range(shares_KE.shape[1]))])
    axes.set(xlabel="expert", ylabel="class")
    return figure


def mean_map(routing: ObservedRouting) -> Figure:
    """The mean image, then where all experts look, then where each of the most used does."""
    images, share_EYX = routing.sample.images, routing.mean_map()
    maps = {"all experts": share_EYX.sum(0)} | {
        f"expert {e}": share_EYX[e] for e in most_used(routing.gate_BNE)
    }
    pixels_YX3 = shown_pixels(images.float().mean(0).to(images.dtype)).numpy()
    figure, panels = plots.panels(1 + len(maps), 1 + len(maps), (1.15, 1.3))
    for axes, title in zip(panels, ["mean image", *maps], strict=True):
        drawn = axes.imshow(pixels_YX3, interpolation="none")
        axes.set(title=title, xticks=[], yticks=[], frame_on=False)
        if title in maps:
            style: dict[str, Any] = {"cmap": "inferno", "vmin": 0, "alpha": 0.7, "interpolation": "none"}
            axes.imshow(maps[title].numpy(), extent=drawn.get_extent(), **style)
    return figure


def _in_turn(labels_B: Tensor) -> list[int]:
    """The first image of each class, then the second, so that none is picked for its looks."""
    turn_B = torch.tensor([int((labels_B[:row] == label).sum()) for row, label in enumerate(labels_B)])
    return (turn_B * (labels_B.max() + 1) + labels_B).argsort()[:SHOWN_IMAGES].tolist()


def patches_taken(routing: ObservedRouting, classes: Sequence[str]) -> Figure:
    """A row for each image, and a column for each of the most used experts."""
    images, labels_B, key_B4, _ = routing.sample
    experts, has_attributes = most_used(routing.gate_BNE), labels_B.ndim == 2
    rows = _in_turn(torch.zeros(len(images), dtype=torch.int64) if has_attributes else labels_B)
    across = 1 + len(experts)
    figure, panels = plots.panels(len(rows) * across, across, (1.15, 1.15))
    for place, row in enumerate(rows):
        pixels_YX3, gate_NE = shown_pixels(images[row]), routing.gate_BNE[row]
        own = panels[place * across : (place + 1) * across]
        own[0].imshow(pixels_YX3.numpy(), interpolation="none")
        own[0].set_ylabel("" if has_attributes else classes[int(labels_B[row])][:16], size=8)
        for axes, expert in zip(own[1:], experts, strict=True):
            axes.imshow(overlay(pixels_YX3, gate_NE, routing.grid, expert).numpy(), interpolation="none")
            axes.set_title("" if place else f"expert {expert}", size=9)
        for axes in own:
            axes.set(xticks=[], yticks=[], frame_on=False)
            if key_B4 is not None:
                top, left, bottom, right = (key_B4[row] - 0.5).tolist()
                size = (right - left, bottom - top)
                axes.add_patch(Rectangle((left, top), *size, fill=False, color="#3cf", clip_on=False))
    return figure
