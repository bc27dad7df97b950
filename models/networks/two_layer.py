"""The two-layer CNN and pMoE of Chowdhury et al. 2023.

B images, C channels, Y x X pixels, N patches, D width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.errors import UserError
from pmoe.models.config import ModelConfig, MoEConfig
from pmoe.models.context import ParallelContext
from pmoe.models.experts.conv import to_patches
from pmoe.models.experts.mlp import MlpExperts
from pmoe.models.layer import MoE
from pmoe.models.networks.build import Network, Shape, patch_grid
from pmoe.models.routers.base import Routing
from pmoe.models.step import Step


class TwoLayer(Network):
    """The logits are (0, f), so that cross-entropy is the paper's logistic loss with class 1 as y = +1."""

    def __init__(self, model: ModelConfig, moe: MoEConfig, shape: Shape, ranks: ParallelContext) -> None:
        super().__init__()
        if shape.classes != 2:
            raise UserError(f"model.kind=two_layer needs data with 2 classes, not {shape.classes}")
        if model.neurons % max(moe.experts, 1):
            raise UserError(
                f"moe.experts={moe.experts} must divide model.neurons={model.neurons}; change either"
            )
        rows, columns = patch_grid("model.patch", model.patch, shape.height, shape.width)
        self.patch, width = model.patch, shape.channels * model.patch**2
        self.moe = None
        if not moe.experts:
            self.w1 = nn.Parameter(torch.randn(width, model.neurons) * model.init_std)
            self.w2 = nn.Parameter(torch.randn(model.neurons, 1), requires_grad=False)
            return
        hidden = model.neurons // moe.experts
        experts = MlpExperts(moe.experts, width, hidden, 1, ranks=ranks, activation=F.relu, bias=False)
        experts.w1 = experts.normal(width, hidden, std=model.init_std)
        experts.w2 = nn.Parameter(experts.normal(hidden, 1, std=1), requires_grad=False)
        if model.output == "signs":
            experts.w2.copy_(torch.tensor([(-1) ** expert for expert in experts.held]).view(-1, 1, 1))
        self.moe = MoE(moe, experts, rows * columns)

    def run(self, images_BCYX: Tensor, step: Step | None) -> tuple[Tensor, list[Routing]]:
        x_BND = to_patches(images_BCYX, self.patch)
        if self.moe is None:
            y_BN1, stats = (x_BND @ self.w1).relu() @ self.w2, []
        else:
            y_BN1, *stats = self.moe(x_BND, step)
        return F.pad(y_BN1.mean(1), (1, 0)), stats

    def router_loss(self, images_BCYX: Tensor, labels_B: Tensor) -> Tensor:
        """The mean of -y <w_1 - w_2, the sum of the patches>; further experts alternate likewise."""
        if self.moe is None:
            raise UserError("train.router_epochs needs routers; set moe.experts=2")
        weight_ED = self.moe.router.weight
        direction_D = weight_ED[::2].sum(0) - weight_ED[1::2].sum(0)
        if labels_B.ndim == 2:
            # Mixup gives each class's probability.
            labels_B = labels_B[:, 1]
        return ((1 - 2 * labels_B) * (to_patches(images_BCYX, self.patch).sum(1) @ direction_D)).mean()
