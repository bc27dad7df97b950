"""Figures that show a rare class, as scikit-learn defines them. N images, K classes or attributes."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def _share(part: Tensor, whole: Tensor) -> Tensor:
    """0 where there is nothing to take a share of."""
    return part.double() / whole.clamp(min=1)


def distinct(classes: Sequence[str]) -> list[str]:
    """Classes that share a name, as ImageNet's two cranes do, get their number too."""
    uses = Counter(classes)
    return [f"{name} ({label})" if uses[name] > 1 else name for label, name in enumerate(classes)]


def _by_name(classes: Sequence[str], **figures: Tensor) -> dict[str, float]:
    return {
        f"{figure}/{name}": value
        for figure, values_K in figures.items()
        for name, value in zip(distinct(classes), values_K.tolist(), strict=True)
    }


def of_classes(classes: Sequence[str], label_N: Tensor, predicted_N: Tensor) -> dict[str, Any]:
    """`confusion` has, for each class, how often it was taken for each, where that is not 0."""
    count, names = len(classes), distinct(classes)
    right_K, true_K, said_K = (
        torch.bincount(each, minlength=count)
        for each in (label_N[label_N == predicted_N], label_N, predicted_N)
    )
    recall_K = _share(right_K, true_K)
    confusion: dict[str, dict[str, int]] = {}
    cells, times = (label_N * count + predicted_N).unique(return_counts=True)
    for cell, how_often in zip(cells.tolist(), times.tolist(), strict=True):
        confusion.setdefault(names[cell // count], {})[names[cell % count]] = how_often
    return {
        "balanced_accuracy": recall_K[true_K > 0].mean().item(),
        **_by_name(classes, precision=_share(right_K, said_K), recall=recall_K),
        "confusion": confusion,
    }


def average_precision(score_N: Tensor, present_N: Tensor) -> Tensor:
    """The mean, over the images that have the attribute, of the precision at each one's score."""
    ascending_N, own = score_N.sort().values, score_N[present_N].sort().values
    at_least = len(ascending_N) - torch.searchsorted(ascending_N, own)
    return _share(len(own) - torch.searchsorted(own, own), at_least).sum() / max(len(own), 1)


def of_attributes(attributes: Sequence[str], present_NK: Tensor, logits_NK: Tensor) -> dict[str, Any]:
    """An attribute is predicted where its logit is above 0."""
    said_NK = logits_NK > 0
    found_K, rejected_K = (said_NK & present_NK).sum(0), (~said_NK & ~present_NK).sum(0)
    present_K, absent_K = present_NK.sum(0), (~present_NK).sum(0)
    recall_K = _share(found_K, present_K)
    sides_K = (present_K > 0).double() + (absent_K > 0)
    precision_K = torch.stack([*map(average_precision, logits_NK.T, present_NK.T)])
    return {
        "average_precision": precision_K.mean().item(),
        "balanced_accuracy": ((recall_K + _share(rejected_K, absent_K)) / sides_K).mean().item(),
        **_by_name(
            attributes,
            accuracy=_share(found_K + rejected_K, present_K + absent_K),
            average_precision=precision_K,
            precision=_share(found_K, said_NK.sum(0)),
            recall=recall_K,
        ),
    }
