"""The two-layer CNN and pMoE of Chowdhury et al. 2023.

B images, C channels, Y x X pixels, N patches, D width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.errors import UserError
from pmoe.models.config import MoEConfig
from pmoe.models.experts.base import Init
from pmoe.models.experts.conv import to_patches
from pmoe.models.experts.mlp import MlpExperts
from pmoe.models.layer import MoE
from pmoe.models.networks.build import Shape, patch_grid
from pmoe.models.networks.config import TwoLayerConfig


class TwoLayer(nn.Module):
    """The logits are (0, f), so that cross-entropy is the paper's logistic loss with class 1 as y = +1."""

    Config = TwoLayerConfig

    def __init__(self, config: TwoLayerConfig, moe: MoEConfig, shape: Shape) -> None:
        super().__init__()
        if shape.classes != 2:
            raise UserError(f"model.kind=two_layer needs data with 2 classes, not {shape.classes}")
        if config.neurons % max(moe.experts, 1):
            raise UserError(
                f"moe.experts={moe.experts} must divide model.neurons={config.neurons}; change either"
            )
        rows, columns = patch_grid("model.patch", config.patch, shape.height, shape.width)
        self.patch, width = config.patch, shape.channels * config.patch**2
        self.moe = None
        if not moe.experts:
            self.w1 = nn.Parameter(torch.randn(width, config.neurons) * config.init_std)
            self.w2 = nn.Parameter(torch.randn(config.neurons, 1), requires_grad=False)
            return
        hidden = config.neurons // moe.experts
        experts = MlpExperts(moe.experts, width, hidden, 1, activation=F.relu, bias=False)
        experts.add("w1", (width, hidden), Init.normal(config.init_std))
        # Drawn in either case, so that the routers' first weights do not depend on it.
        normal = Init.normal(1)
        experts.add("w2", (hidden, 1), Init(means=(1, -1)) if config.output == "signs" else normal)
        experts.w2.requires_grad_(False)
        self.moe = MoE(width, experts=experts, config=moe, patches=rows * columns)

    def forward(self, images_BCYX: Tensor) -> Tensor:
        x_BND = to_patches(images_BCYX, self.patch)
        y_BN1 = (x_BND @ self.w1).relu() @ self.w2 if self.moe is None else self.moe(x_BND)
        return F.pad(y_BN1.mean(1), (1, 0))

    def router_loss(self, images_BCYX: Tensor, labels_B: Tensor) -> Tensor:
        """For each image, -y <w_1 - w_2, the sum of the patches>; further experts alternate likewise."""
        assert self.moe is not None
        weight_ED = self.moe.router.weight
        direction_D = weight_ED[::2].sum(0) - weight_ED[1::2].sum(0)
        if labels_B.ndim == 2:
            # Mixup gives each class's probability.
            labels_B = labels_B[:, 1]
        return (1 - 2 * labels_B) * (to_patches(images_BCYX, self.patch).sum(1) @ direction_D)
