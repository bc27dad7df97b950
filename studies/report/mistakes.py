"""Where a classifier goes wrong on the whole test split. N images, K classes or attributes."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from torch import Tensor

from pmoe.engine.monitoring.metrics import shown
from pmoe.engine.training.evaluate import Evaluated
from pmoe.engine.training.scores import distinct
from pmoe.studies import plots
from pmoe.studies.overlays import shown_pixels
from pmoe.studies.tables import Row

SHOWN_MISTAKES = 24
SHOWN_CLASSES = 30


class Mistake(NamedTuple):
    image: int
    """Its index in the split."""
    truth: str
    said: str
    probability: float


def overall(result: Evaluated) -> list[Row]:
    numbers = {name: value for name, value in result.figures.items() if isinstance(value, float)}
    row: Row = {"test images": f"{result.figures['count']:,}"}
    return [
        row
        | {name.replace("_", " "): shown(name, value) for name, value in numbers.items() if "/" not in name}
    ]


def by_class(result: Evaluated, classes: Sequence[str]) -> list[Row]:
    """The lowest recall first. Those with no test image are last."""
    figures, collected, names = result.figures, result.collected, distinct(classes)
    if "present" in collected:
        title, counts = "attribute", collected["present"].sum(0)
    else:
        title, counts = "class", torch.bincount(collected["true_label"], minlength=len(names))
    images = dict(zip(names, counts.tolist(), strict=False))
    columns = [
        name
        for name in ("recall", "precision", "average_precision", "accuracy")
        if f"{name}/{names[0]}" in figures
    ]
    return [
        {title: name, "images": f"{images[name]:,}"}
        | {
            column.replace("_", " "): f"{figures[f'{column}/{name}']:.1%}"
            for column in columns
            if images[name]
        }
        for name in sorted(names, key=lambda name: (not images[name], figures[f"recall/{name}"]))
    ]


def confusion(result: Evaluated, classes: Sequence[str]) -> Figure:
    """Of many classes, those that take part in the most mistakes."""
    label_N, predicted_N = result.collected["true_label"], result.collected["predicted_label"]
    wrong_N = label_N != predicted_N
    mistakes_K = torch.bincount(torch.cat([label_N[wrong_N], predicted_N[wrong_N]]), minlength=len(classes))
    chosen = mistakes_K[: len(classes)].argsort(descending=True, stable=True)[:SHOWN_CLASSES].sort().values
    true_NK, said_NK = ((each[:, None] == chosen).double() for each in (label_N, predicted_N))
    shares_KK = (true_NK.T @ said_NK / true_NK.sum(0)[:, None]).numpy()
    names, side = (
        [plots.shortened(classes[label], 20) for label in chosen.tolist()],
        2.5 + 0.2 * max(len(chosen), 10),
    )
    figure, (axes,) = plots.panels(1, size=(side + 0.8, side))
    plots.heat_map(axes, shares_KK, names, names, largest=1)
    figure.colorbar(axes.images[0], format=lambda share, _: f"{share:.0%}")
    axes.tick_params("x", rotation=90)
    axes.set(xlabel="predicted", ylabel="true class")
    return figure


def worst(result: Evaluated, classes: Sequence[str]) -> list[Mistake]:
    """The wrong answers that the model was surest of, with an image at most once."""
    collected = result.collected
    if "present" in collected:
        present_NK, logits_NK = collected["present"], collected["logits"]
        against_N, which_N = logits_NK.where(~present_NK, -logits_NK).max(1)
        sure_N, wrong_N = against_N.double().sigmoid(), against_N > 0

        def names(image: int) -> tuple[str, str]:
            name = classes[int(which_N[image])]
            return (name, f"not {name}") if present_NK[image, which_N[image]] else (f"not {name}", name)

    else:
        sure_N, wrong_N = (
            collected["top_probability"],
            collected["true_label"] != collected["predicted_label"],
        )

        def names(image: int) -> tuple[str, str]:
            label, said = int(collected["true_label"][image]), int(collected["predicted_label"][image])
            return classes[label], classes[said] if said < len(classes) else str(said)

    order = (sure_N * wrong_N).argsort(descending=True, stable=True)[
        : min(SHOWN_MISTAKES, int(wrong_N.sum()))
    ]
    return [Mistake(image, *names(image), float(sure_N[image])) for image in order.tolist()]


def pictures(mistakes: Sequence[Mistake], images: Tensor) -> Figure:
    figure, panels = plots.panels(len(mistakes), 6, (1.8, 2.05))
    for axes, mistake, image in zip(panels, mistakes, images, strict=True):
        axes.imshow(np.asarray(shown_pixels(image)), interpolation="none")
        truth, said = plots.shortened(mistake.truth, 26), plots.shortened(mistake.said, 22)
        axes.set_title(f"{truth}\n→ {said} {mistake.probability:.0%}", size=8)
        axes.set_axis_off()
    return figure
