"""ResNet-18 for small images, with a dense or per-image MoE head (Rokah et al. 2026).

B images, C channels, Y x X pixels, D features.
"""

from collections import OrderedDict
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models.resnet import BasicBlock, conv1x1

from pmoe.models.config import MoEConfig
from pmoe.models.experts.mlp import Mlp
from pmoe.models.layer import MoE
from pmoe.models.networks.build import Shape
from pmoe.models.networks.config import ResNetConfig
from pmoe.models.norm import BatchNorm

_norm = partial(BatchNorm, eps=1e-5)


def _stage(inputs: int, outputs: int) -> nn.Sequential:
    """It halves the map if it widens it."""
    stride = outputs // inputs
    shortcut = nn.Sequential(conv1x1(inputs, outputs, stride), _norm(outputs)) if stride > 1 else None
    stage = nn.Sequential(
        BasicBlock(inputs, outputs, stride, shortcut, norm_layer=_norm),
        BasicBlock(outputs, outputs, norm_layer=_norm),
    )
    for conv in (module for module in stage.modules() if isinstance(module, nn.Conv2d)):
        nn.init.kaiming_normal_(conv.weight, mode="fan_out", nonlinearity="relu")
    return stage


def _trunk(image_channels: int, channels: int) -> nn.Sequential:
    """torchvision's, under its names, but of any width, and with a 3x3 stem that keeps the image's size."""
    return nn.Sequential(
        OrderedDict(
            conv1=nn.Conv2d(image_channels, channels, 3, padding=1, bias=False),
            bn1=_norm(channels),
            relu=nn.ReLU(inplace=True),
            layer1=_stage(channels, channels),
            layer2=_stage(channels, 2 * channels),
            layer3=_stage(2 * channels, 4 * channels),
            layer4=_stage(4 * channels, 8 * channels),
            avgpool=nn.AdaptiveAvgPool2d(1),
            flatten=nn.Flatten(),
        )
    )


class ResNet18(nn.Module):
    Config = ResNetConfig

    def __init__(self, config: ResNetConfig, moe: MoEConfig, shape: Shape) -> None:
        super().__init__()
        self.trunk, features = _trunk(shape.channels, config.channels), 8 * config.channels
        if moe.experts:
            hidden = moe.hidden or max(features // moe.experts, 1)
            self.head: nn.Module = MoE(
                features,
                hidden,
                config=moe,
                activation="relu",
                dropout=config.dropout,
                out_dim=shape.classes,
                patches=1,
            )
        else:
            self.head = Mlp(features, features, shape.classes, F.relu, config.dropout)

    def forward(self, images_BCYX: Tensor) -> Tensor:
        return self.head(self.trunk(images_BCYX.contiguous(memory_format=torch.channels_last)))
