"""The shipped tasks. B images, K classes."""

import difflib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.engine.config.sections import TrainConfig
from pmoe.engine.training import scores
from pmoe.engine.training.task import Phase, Task
from pmoe.errors import UserError
from pmoe.models.layer import moe_layers
from pmoe.models.precision import full_precision
from pmoe.plugins import is_object

if TYPE_CHECKING:
    from pmoe.data.loading.dataset import Dataset


class Classification(Task):
    """One class an image, by cross-entropy. The model maps images to logits."""

    metric, higher_is_better = "accuracy", True
    collected: ClassVar[tuple[str, ...]] = ("true_label", "predicted_label", "top_probability")
    label_smoothing, sigmoid = 0.0, False
    weight_K: Tensor | None = None
    """Of each class in the training loss."""

    def __init__(self, train: TrainConfig | None = None) -> None:
        self.label_smoothing = train.label_smoothing if train else 0
        self.sigmoid = train is not None and train.loss == "sigmoid"

    def balancing_weights(self, labels: Tensor, classes: int) -> Tensor:
        """A class with no training image counts as the commonest, since label smoothing still weighs it."""
        count_K = torch.bincount(labels, minlength=classes)
        return 1 / count_K.where(count_K > 0, count_K.max())

    def loss(self, model: nn.Module, images: Tensor, targets: Tensor, seeds: Tensor) -> Tensor:
        return self._loss(logits_of(model, images), targets, self.weight_K, self.label_smoothing)

    def _loss(self, logits_BK: Tensor, targets: Tensor, weight_K: Tensor | None, smoothing: float) -> Tensor:
        if not self.sigmoid:
            return F.cross_entropy(logits_BK, targets, weight_K, label_smoothing=smoothing, reduction="none")
        classes = logits_BK.shape[1]
        if targets.ndim == 1:
            targets = (targets[:, None] == torch.arange(classes, device=targets.device)).float()
        smoothed_BK = targets + smoothing * (1 / classes - targets)
        loss_B = F.binary_cross_entropy_with_logits(logits_BK, smoothed_BK, reduction="none").sum(1)
        return loss_B if weight_K is None else loss_B * (targets * weight_K).sum(1)

    def metrics(self, model: nn.Module, images: Tensor, targets: Tensor, seeds: Tensor) -> dict[str, Tensor]:
        logits_BK = logits_of(model, images)
        predicted_B = logits_BK.argmax(1)
        values = {
            "accuracy": predicted_B == targets,
            "loss": self._loss(logits_BK, targets, None, 0),
        }
        if logits_BK.shape[1] > 5:
            values["top5_accuracy"] = (logits_BK.topk(5).indices == targets[:, None]).any(1)
        return values | {
            "true_label": targets,
            "predicted_label": predicted_B,
            "top_probability": probabilities(logits_BK, self.sigmoid).amax(1),
        }

    def summarise(self, classes: Sequence[str], collected: dict[str, Tensor]) -> dict[str, Any]:
        label_N, predicted_N = collected["true_label"], collected["predicted_label"]
        # A user's network may have more outputs than the data has classes.
        unnamed = range(len(classes), 1 + int(max(label_N.max(), predicted_N.max())))
        return scores.of_classes([*classes, *map(str, unnamed)], label_N, predicted_N)


class MultiLabel(Classification):
    """Any number of attributes an image, by the mean of their binary cross-entropies."""

    collected = ("present", "logits")

    def targets(self, labels: Tensor) -> Tensor:
        return labels.float()

    def balancing_weights(self, labels: Tensor, classes: int) -> Tensor:
        """They are on an attribute's presence, as torch's `pos_weight` is."""
        present_K = labels.sum(0)
        return (len(labels) - present_K).clamp(min=1) / present_K.clamp(min=1)

    def loss(self, model: nn.Module, images: Tensor, targets: Tensor, seeds: Tensor) -> Tensor:
        smoothed_BK = targets + self.label_smoothing * (0.5 - targets)
        return F.binary_cross_entropy_with_logits(
            logits_of(model, images), smoothed_BK, reduction="none", pos_weight=self.weight_K
        ).mean(1)

    def metrics(self, model: nn.Module, images: Tensor, targets: Tensor, seeds: Tensor) -> dict[str, Tensor]:
        logits_BK, present_BK = logits_of(model, images), targets > 0.5
        return {
            "accuracy": ((logits_BK > 0) == present_BK).double().mean(1),
            "loss": F.binary_cross_entropy_with_logits(logits_BK, targets, reduction="none").mean(1),
            "present": present_BK,
            "logits": logits_BK,
        }

    def summarise(self, classes: Sequence[str], collected: dict[str, Tensor]) -> dict[str, Any]:
        return scores.of_attributes(classes, collected["present"], collected["logits"])


def fit_to_data(task: Task, train: TrainConfig, dataset: "Dataset", device: torch.device) -> None:
    """Checks that a task suits the labels, and gives it the weights of their classes."""
    classes, weights = dataset.info.classes, train.class_weights
    if isinstance(task, Classification) and dataset.info.multi_label != isinstance(task, MultiLabel):
        raise UserError(
            f"the task {type(task).__name__} does not fit data.task={dataset.config.task}; "
            "use pmoe.MultiLabel with data.task=attributes, and pmoe.Classification with any other"
        )
    if (
        type(task) is Classification
        and is_object(dataset.config.shards)
        and dataset.padding("train", 1).labels.ndim > 1
    ):
        raise UserError("the dataset's targets are vectors; set data.task=attributes, or write a pmoe.Task")
    if type(task) is MultiLabel and train.router_epochs:
        raise UserError("train.router_epochs needs one class an image; set it to 0")
    if not weights:
        return
    if not isinstance(task, Classification):
        raise UserError(f"train.class_weights has no effect on the task {type(task).__name__}; remove it")
    labels = torch.from_numpy(dataset.split("train").labels())
    if isinstance(weights, str):
        weight_K = task.balancing_weights(labels, len(classes))
    elif unknown := sorted(weights.keys() - set(classes)):
        close = difflib.get_close_matches(unknown[0], classes, 5, 0)
        raise UserError(
            f"train.class_weights names {unknown[0]!r}, which is no class; use {', '.join(close)}"
        )
    else:
        weight_K = torch.tensor([weights.get(name, 1.0) for name in classes])
    # Torch divides by each batch's weights, which would depend on the layout.
    mean = 1 if isinstance(task, MultiLabel) else weight_K[labels].mean()
    task.weight_K = (weight_K / mean).to(device)


def probabilities(logits_BK: Tensor, sigmoid: bool) -> Tensor:
    return logits_BK.sigmoid() if sigmoid else logits_BK.softmax(1)


def logits_of(model: nn.Module, images: Tensor) -> Tensor:
    output = model(images)
    # transformers wraps them.
    logits = getattr(output, "logits", output)
    if not isinstance(logits, Tensor) or logits.ndim != 2:
        raise UserError(
            "to classify, the model must give logits as [images, classes]; for more, write a pmoe.Task"
        )
    return logits.float()


class RoutersFirst(Classification):
    """Separate training: the routers alone minimise the model's `router_loss`, and are then frozen."""

    def phases(self, model: nn.Module) -> list[Phase]:
        if not hasattr(model, "router_loss"):
            raise UserError(
                "train.router_epochs needs a network with a `router_loss(images, targets)`; set it to 0"
            )
        routers = dict.fromkeys(p for layer in moe_layers(model).values() for p in layer.router.parameters())
        if not routers:
            raise UserError("train.router_epochs needs routers; set moe.experts=2")
        rest = [parameter for parameter in model.parameters() if parameter not in routers]
        return [Phase(routers, self.router_loss), Phase(rest, self.loss)]

    def router_loss(self, model: Any, images: Tensor, targets: Tensor, seeds: Tensor) -> Tensor:
        with full_precision(images):
            return model.router_loss(images, targets)
