"""ResNet-18 for small images, with a dense or per-image MoE head (Rokah et al. 2026).

B images, C channels, Y x X pixels, D features.
"""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.models import resnet18

from pmoe.models.config import ModelConfig, MoEConfig
from pmoe.models.context import ParallelContext
from pmoe.models.experts.mlp import Mlp, MlpExperts
from pmoe.models.layer import MoE
from pmoe.models.networks.build import Network, Shape
from pmoe.models.norm import BatchNorm
from pmoe.models.routers.base import Routing
from pmoe.models.step import Step

FEATURES = 512


class ResNet18(Network):
    def __init__(self, model: ModelConfig, moe: MoEConfig, shape: Shape, ranks: ParallelContext) -> None:
        super().__init__()
        self.trunk = resnet18(norm_layer=partial(BatchNorm, peers=ranks.norm, eps=1e-5))
        self.trunk.conv1 = nn.Conv2d(shape.channels, 64, 3, padding=1, bias=False)
        self.trunk.maxpool = self.trunk.fc = nn.Identity()
        if moe.experts:
            hidden = moe.hidden or max(FEATURES // moe.experts, 1)
            experts = MlpExperts(
                moe.experts,
                FEATURES,
                hidden,
                shape.classes,
                ranks=ranks,
                activation=F.relu,
                dropout=model.dropout,
            )
            self.head: nn.Module = MoE(moe, experts, patches=1)
        else:
            self.head = Mlp(FEATURES, FEATURES, shape.classes, F.relu, model.dropout)

    def run(self, images_BCYX: Tensor, step: Step | None) -> tuple[Tensor, list[Routing]]:
        if self.training and step is None:
            step = Step.random(images_BCYX.shape[0], images_BCYX.device)
        x_BD = self.trunk(images_BCYX.contiguous(memory_format=torch.channels_last))
        if isinstance(self.head, MoE):
            logits, stats = self.head(x_BD[:, None], step)
            return logits[:, 0], [stats]
        return self.head(x_BD, step.seeds_B if step else None), []
