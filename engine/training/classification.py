"""The shipped tasks. B images, K classes."""

from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.engine.config.sections import TrainConfig
from pmoe.engine.training.task import Phase, Task
from pmoe.errors import UserError
from pmoe.models.layer import moe_layers
from pmoe.models.precision import full_precision


class Classification(Task):
    """One class an image, by cross-entropy. The model maps images to logits."""

    metric, higher_is_better = "accuracy", True
    label_smoothing = 0.0

    def __init__(self, train: TrainConfig | None = None) -> None:
        self.label_smoothing = train.label_smoothing if train else 0

    def loss(self, model: nn.Module, images: Tensor, targets: Tensor, seeds: Tensor) -> Tensor:
        logits_BK = logits_of(model, images)
        return F.cross_entropy(logits_BK, targets, label_smoothing=self.label_smoothing, reduction="none")

    def metrics(self, model: nn.Module, images: Tensor, targets: Tensor, seeds: Tensor) -> dict[str, Tensor]:
        logits_BK = logits_of(model, images)
        return {
            "accuracy": logits_BK.argmax(1) == targets,
            "loss": F.cross_entropy(logits_BK, targets, reduction="none"),
        }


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
