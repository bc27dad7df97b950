"""The WRN's 3x3 conv."""

from torch import nn


class Conv3x3(nn.Conv2d):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(inputs, outputs, 3, stride, padding=1)
