"""WRN-pMoE as its authors compute it, in plain PyTorch: each expert runs on a whole, masked map.

B images, C channels, Y x X the map, E experts, N patches.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F


def _unit(inputs: int, outputs: int, kernel: int = 3, stride: int = 1) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2)
    return nn.Sequential(nn.BatchNorm2d(inputs, 1e-3), nn.ReLU(inplace=True), conv)


class MaskedLayer(nn.Module):
    def __init__(self, channels: int, experts: int, patch: int, kernel: int) -> None:
        super().__init__()
        self.routers = nn.Conv2d(channels, experts, patch, patch, bias=False)
        nn.init.normal_(self.routers.weight, std=1e-4)
        self.experts = nn.ModuleList(_unit(channels, channels // experts, kernel) for _ in range(experts))

    def forward(self, z_BCYX: Tensor) -> Tensor:
        scores = self.routers(z_BCYX)
        scores_BEN = scores.flatten(2)
        chosen = scores_BEN.topk(scores_BEN.shape[2] // len(self.experts)).indices
        gates_BEN = scores_BEN.softmax(2) * torch.zeros_like(scores_BEN).scatter(2, chosen, 1)
        masks_BEYX = F.interpolate(gates_BEN.view_as(scores), z_BCYX.shape[2:]).to(z_BCYX.dtype)
        return torch.cat(
            [expert(z_BCYX * masks_BEYX[:, e, None]) for e, expert in enumerate(self.experts)], 1
        )


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.convs = nn.Sequential(_unit(inputs, outputs, stride=stride), _unit(outputs, outputs))
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x_BCYX: Tensor) -> Tensor:
        return self.convs(x_BCYX) + self.shortcut(x_BCYX)


def masked_wrn(width: int, classes: int, experts: int, patch: int, kernel: int) -> nn.Module:
    first, second, third = (16 * width * 2**stage for stage in range(3))
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1),
        _Block(16, first, 1),
        _Block(first, second, 2),
        _unit(second, third, stride=2),
        MaskedLayer(third, experts, patch, kernel),
        nn.BatchNorm2d(third, 1e-3),
        nn.ReLU(inplace=True),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(third, classes),
    )
