"""The wide residual network, and WRN-pMoE (Chowdhury et al. 2023). B images, C channels, Y x X the map."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.errors import UserError
from pmoe.models.config import ExpertChoiceConfig, MoEConfig
from pmoe.models.experts.conv import ConvExperts, to_patches
from pmoe.models.layer import MoE
from pmoe.models.networks.build import Shape, moe_blocks, patch_grid
from pmoe.models.networks.config import WRNConfig
from pmoe.models.norm import BatchNorm
from pmoe.models.ops.winograd import Conv3x3


class PatchMoE(MoE):
    """The MoE layer from one feature map to another."""

    def __init__(self, moe: MoEConfig, channels: int, size: tuple[int, int]) -> None:
        moe = moe.with_defaults(router_std=1e-4)
        if isinstance(moe, ExpertChoiceConfig):
            moe = moe.with_defaults(gate="patches", capacity_factor=1.0)
        if channels % moe.experts:
            raise UserError(
                f"moe.experts={moe.experts} must divide {channels} channels; change it or model.width"
            )
        rows, columns = patch_grid("moe.patch", moe.patch, *size)
        outputs = channels // moe.experts
        experts = ConvExperts(moe.experts, channels, outputs, size, moe.patch, moe.kernel)
        super().__init__(experts.width, experts=experts, config=moe, patches=rows * columns)

    def forward(self, x_BCYX: Tensor) -> Tensor:
        y = self.route_patches(to_patches(x_BCYX, self.config.patch))
        return y.unflatten(1, x_BCYX.shape[2:]).permute(0, 3, 1, 2)


class WRNBlock(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, stride: int, shortcut: nn.Module | None, moe: MoE | None
    ) -> None:
        super().__init__()
        self.norm1 = BatchNorm(inputs)
        self.conv1 = Conv3x3(inputs, outputs, stride)
        self.shortcut, self.moe = shortcut, moe
        if moe is None:
            self.norm2 = BatchNorm(outputs)
            self.conv2 = Conv3x3(outputs, outputs, 1)

    def forward(self, x_BCYX: Tensor) -> Tensor:
        y = self.conv1(F.relu_(self.norm1(x_BCYX)))
        y = self.conv2(F.relu_(self.norm2(y))) if self.moe is None else self.moe(y)
        return y if self.shortcut is None else y + self.shortcut(x_BCYX)


class WRN(nn.Module):
    Config = WRNConfig

    def __init__(self, config: WRNConfig, moe: MoEConfig, shape: Shape) -> None:
        super().__init__()
        each = ((config.depth or 10) - 4) // 6
        depth = 3 * each
        routed = moe_blocks(moe, depth, default=range(depth - 1, depth))
        self.stem = nn.Conv2d(shape.channels, 16, 3, padding=1)
        self.blocks = nn.ModuleList()
        inputs, size = 16, (shape.height, shape.width)
        for index in range(depth):
            stage, position = divmod(index, each)
            outputs, stride = 16 * config.width * 2**stage, 2 if stage and not position else 1
            size = (-(-size[0] // stride), -(-size[1] // stride))
            layer = PatchMoE(moe, outputs, size) if index in routed else None
            shortcut: nn.Module | None = nn.Identity() if position else nn.Conv2d(inputs, outputs, 1, stride)
            if layer is not None and index == depth - 1:
                # As in the paper, the classifier sees only what was routed.
                shortcut = None
            self.blocks.append(WRNBlock(inputs, outputs, stride, shortcut, layer))
            inputs = outputs
        self.norm = BatchNorm(inputs)
        self.head = nn.Linear(inputs, shape.classes)
        if config.init == "xavier":
            self._start_as_xavier()

    def _start_as_xavier(self) -> None:
        for module in self.modules():
            if isinstance(module, ConvExperts):
                module.start_as_xavier()
            elif isinstance(module, nn.Conv2d) or module is self.head:
                nn.init.xavier_uniform_(module.weight)
                nn.init.zeros_(module.get_parameter("bias"))

    def forward(self, images_BCYX: Tensor) -> Tensor:
        # Twice, as a one-channel image has no layout for the stem to follow.
        x = self.stem(images_BCYX.contiguous(memory_format=torch.channels_last))
        x = x.contiguous(memory_format=torch.channels_last)
        for block in self.blocks:
            x = block(x)
        return self.head(F.adaptive_avg_pool2d(F.relu_(self.norm(x)), 1).flatten(1))
