"""Networks as a user would write them, named in recipes by import path."""

from torch import nn
from torch.nn import functional as F

from pmoe.models.experts.mlp import MlpExperts
from pmoe.models.layer import MoE
from pmoe.models.networks.build import Network


class Head(Network):
    """The ResNet's per-image head on a trunk that costs nothing."""

    def __init__(self, model, moe, shape, ranks):
        super().__init__()
        self.trunk = nn.Linear(shape.channels * shape.height * shape.width, 16)
        experts = MlpExperts(moe.experts, 16, 8, shape.classes, ranks=ranks, activation=F.relu, dropout=0.3)
        self.head = MoE(moe, experts, patches=1)

    def run(self, images, step):
        logits, stats = self.head(self.trunk(images.flatten(1))[:, None], step)
        return logits[:, 0], [stats]


class TenClasses(Head):
    def __init__(self, model, moe, shape, ranks):
        assert shape.classes == 10
        super().__init__(model, moe, shape, ranks)
