"""BatchNorm and dropout for timm's networks, in forms whose results no layout changes."""

from typing import Any

import torch
from timm.layers import BatchNormAct2d, DropPath, Linear
from torch import Tensor, nn

from pmoe.errors import UserError
from pmoe.models.norm import BatchNorm
from pmoe.models.step import Dropout, Step, share_clock
from pmoe.models.weights import keeping_modes


class GlobalBatchNorm(BatchNorm):
    """Takes over a BatchNorm of any dimension, with the activation that timm may have put inside it."""

    def __init__(self, original: Any) -> None:
        super().__init__(original.num_features, original.eps)
        self.momentum, self.running_mean, self.running_var = (
            original.momentum,
            original.running_mean,
            original.running_var,
        )
        for name in ("weight", "bias"):
            if original.affine:
                setattr(self, name, getattr(original, name))
            else:
                self.register_buffer(name, self._parameters.pop(name).detach(), persistent=False)  # type: ignore[union-attr]
        self.drop, self.act = (getattr(original, name, nn.Identity()) for name in ("drop", "act"))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 4:
            return self.act(self.drop(super().forward(x)))
        return super().forward(x.reshape(*x.shape[:2], -1, 1)).view_as(x)


class ImageDropout(Dropout):
    """With the name under which timm's layers read the rate."""

    @property
    def p(self) -> float:
        return self.rate


class _DroppingClassifier(nn.Linear):
    dropout: Dropout

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(self.dropout(x))


def _replacement(module: Any) -> nn.Module | None:
    if type(module) in (nn.BatchNorm1d, nn.BatchNorm2d, BatchNormAct2d) and module.track_running_stats:
        return GlobalBatchNorm(module)
    if type(module) is nn.Dropout and module.p:
        return ImageDropout(module.p)
    if type(module) is DropPath and module.drop_prob and module.scale_by_keep:
        return ImageDropout(module.drop_prob, whole=True)
    return None


def replace_layers(model: Any) -> None:
    for name, module in list(model.named_modules()):
        # The fused kernel would draw the attention's dropout itself.
        if getattr(getattr(module, "attn_drop", None), "p", 0) and hasattr(module, "fused_attn"):
            module.fused_attn = False
        if replacement := _replacement(module):
            model.set_submodule(name, replacement)


def check_layers(model: Any, kind: str, images: Tensor) -> None:
    """Refuses a dense network in which something would still depend on which rank has an image."""
    for name, module in model.named_modules():
        if getattr(module, "running_var", None) is not None and not isinstance(module, BatchNorm):
            raise UserError(
                f"model.kind={kind} has a {type(module).__name__} at {name}, whose statistics pmoe cannot "
                "take over all ranks; choose a network with BatchNorm, GroupNorm or LayerNorm"
            )
    if not _draws_at_random(model, images):
        return
    # ResNets and EfficientNets call the dropout before their classifier as a function.
    if getattr(model, "drop_rate", 0) and type(classifier := model.get_classifier()) in (nn.Linear, Linear):
        classifier.__class__, classifier.dropout = _DroppingClassifier, Dropout(model.drop_rate)
        model.drop_rate = 0.0
    if _draws_at_random(model, images):
        raise UserError(
            f"model.kind={kind} draws random numbers in training that would differ from one layout to "
            "another; remove the model.options that ask for them, such as drop_block_rate or patch_drop_rate"
        )


@torch.no_grad()
def _draws_at_random(model: nn.Module, images: Tensor) -> bool:
    clock, zero = share_clock(model), torch.zeros(())
    clock.step = Step(torch.arange(len(images)), zero, zero)
    with keeping_modes(model), torch.random.fork_rng(devices=[]):
        for module in model.modules():
            module.training = not isinstance(module, BatchNorm)
        before = torch.get_rng_state()
        model(images)
        clock.step = None
        return not torch.equal(before, torch.get_rng_state())
