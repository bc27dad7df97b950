"""Networks as a user would write them, named in recipes by import path."""

from torch import nn

import pmoe


class Head(nn.Module):
    """The ResNet's per-image head on a trunk that costs nothing."""

    def __init__(self, moe, shape):
        super().__init__()
        self.trunk = nn.Linear(shape.channels * shape.height * shape.width, 16)
        self.head = pmoe.MoE(16, 8, config=moe, out_dim=shape.classes, activation="relu", dropout=0.3)

    def forward(self, images):
        return self.head(self.trunk(images.flatten(1)))


class TenClasses(Head):
    def __init__(self, moe, shape):
        assert shape.classes == 10
        super().__init__(moe, shape)
