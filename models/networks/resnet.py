"""ResNet-18 for small images, with a dense or per-image MoE head (Rokah et al. 2026).

B images, C channels, Y x X pixels, D features.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import resnet18

from pmoe.models.config import MoEConfig
from pmoe.models.experts.mlp import Mlp
from pmoe.models.layer import MoE
from pmoe.models.networks.build import Shape
from pmoe.models.networks.config import ResNetConfig
from pmoe.models.norm import BatchNorm

FEATURES = 512


class ResNet18(nn.Module):
    Config = ResNetConfig

    def __init__(self, config: ResNetConfig, moe: MoEConfig, shape: Shape) -> None:
        super().__init__()
        self.trunk = resnet18(norm_layer=partial(BatchNorm, eps=1e-5))
        self.trunk.conv1 = nn.Conv2d(shape.channels, 64, 3, padding=1, bias=False)
        self.trunk.maxpool = self.trunk.fc = nn.Identity()
        if moe.experts:
            hidden = moe.hidden or max(FEATURES // moe.experts, 1)
            self.head: nn.Module = MoE(
                FEATURES,
                hidden,
                config=moe,
                activation="relu",
                dropout=config.dropout,
                out_dim=shape.classes,
                patches=1,
            )
        else:
            self.head = Mlp(FEATURES, FEATURES, shape.classes, F.relu, config.dropout)

    def forward(self, images_BCYX: Tensor) -> Tensor:
        return self.head(self.trunk(images_BCYX.contiguous(memory_format=torch.channels_last)))
