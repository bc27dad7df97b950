"""What DeepSpeed runs: a task's loss and the routers', at the run's precision."""

import torch
from torch import Tensor, nn

from pmoe.engine.config.sections import TrainConfig
from pmoe.engine.parallel.compiling import keep_collectives_in_order, part_bytes, split_graph
from pmoe.engine.runtime.world import World
from pmoe.engine.training.task import Loss
from pmoe.errors import UserError
from pmoe.models.context import Padding, weighted
from pmoe.models.layer import allow_checkpointing_under_compile, moe_layers, summed_aux_loss


class Objective(nn.Module):
    """The mean loss over this rank's images; the gradients are then averaged over ranks."""

    def __init__(self, network: nn.Module, train: TrainConfig, world: World, padding: Padding | None) -> None:
        super().__init__()
        self.network, self.layers = network, list(moe_layers(network).values())
        self.device_type, self.bf16 = world.device.type, train.precision == "bf16"
        self.part_bytes = part_bytes(network) if world.size > 1 else 0
        self.mean_loss, self.weight_B = self._mean_loss, padding.weight_B if padding else None
        static = all(layer.config.static_shapes for layer in self.layers)
        by_default = self.device_type == "cuda" and static
        self.is_compiled = by_default if train.compile is None else train.compile
        if self.is_compiled:
            # A sweep's runs share this code, and would use up its recompilations and then run eagerly.
            torch.compiler.reset()
            allow_checkpointing_under_compile()
            keep_collectives_in_order()
            self.mean_loss = torch.compile(self._mean_loss, dynamic=False if static else None)

    def _mean_loss(self, loss: Loss, images: Tensor, targets: Tensor, seeds_B: Tensor) -> Tensor:
        if self.part_bytes:
            split_graph(self.part_bytes)
        with torch.autocast(self.device_type, torch.bfloat16, enabled=self.bf16):
            loss_B = loss(self.network, images, targets, seeds_B)
        if getattr(loss_B, "shape", None) != seeds_B.shape:
            raise UserError(
                "a task must give its loss as a tensor of one value an image; take no mean or sum over them"
            )
        mean = weighted(loss_B.float(), self.weight_B).mean()
        return _with_gradient_spoilt_unless_finite(mean + summed_aux_loss(self.layers))

    def forward(self, loss: Loss, images: Tensor, targets: Tensor, seeds_B: Tensor) -> Tensor:
        # A layer that this pass skips must add nothing of the one before.
        for layer in self.layers:
            layer.routing = None
        return self.mean_loss(loss, images, targets, seeds_B)


def _with_gradient_spoilt_unless_finite(loss: Tensor) -> Tensor:
    """Then one check of the gradient's norm covers the loss too."""
    return loss * torch.where(loss.isfinite(), 1.0, torch.nan)
