"""A pre-norm ViT with MoE blocks. Parameters have timm's names, so that its weights load.

B images, C channels, Y x X pixels, N patches, D width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pmoe.models.config import ModelConfig, MoEConfig
from pmoe.models.context import ParallelContext
from pmoe.models.experts.mlp import ACTIVATIONS, Mlp, MlpExperts, linear
from pmoe.models.layer import MoE
from pmoe.models.networks.build import Network, Shape, moe_blocks, patch_grid
from pmoe.models.routers.base import Routing
from pmoe.models.step import Dropout, Step


class Attention(nn.Module):
    def __init__(self, dim: int, heads: int) -> None:
        super().__init__()
        self.heads, self.qkv, self.proj = heads, linear(dim, 3 * dim), linear(dim, dim)

    def forward(self, x_BND: Tensor) -> Tensor:
        q, k, v = (
            part.transpose(1, 2) for part in self.qkv(x_BND).unflatten(2, (3, self.heads, -1)).unbind(2)
        )
        return self.proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


class ViTBlock(nn.Module):
    def __init__(self, dim: int, heads: int, mlp: nn.Module, eps: float, drop_path: float) -> None:
        super().__init__()
        self.norm1, self.attn = nn.LayerNorm(dim, eps), Attention(dim, heads)
        self.norm2, self.mlp = nn.LayerNorm(dim, eps), mlp
        self.drop_path1, self.drop_path2 = Dropout(drop_path, whole=True), Dropout(drop_path, whole=True)

    def forward(self, x_BND: Tensor, step: Step | None) -> tuple[Tensor, list[Routing]]:
        seeds_B = step.seeds_B if step else None
        x_BND = x_BND + self.drop_path1(self.attn(self.norm1(x_BND)), seeds_B)
        if isinstance(self.mlp, MoE):
            y_BND, *stats = self.mlp(self.norm2(x_BND), step)
        else:
            y_BND, stats = self.mlp(self.norm2(x_BND)), []
        return x_BND + self.drop_path2(y_BND, seeds_B), stats


class ViT(Network):
    def __init__(self, model: ModelConfig, moe: MoEConfig, shape: Shape, ranks: ParallelContext) -> None:
        super().__init__()
        depth, dim, heads = model.vit_shape
        self.grid = patch_grid("model.patch", model.patch, shape.height, shape.width)
        patches = self.grid[0] * self.grid[1] + model.has_class_token
        self.recompute, self.pool, self.norm_after_pool = model.recompute, model.pool, model.norm_after_pool
        activation = ACTIVATIONS[model.activation or "gelu"]
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(shape.channels, dim, model.patch, model.patch)})
        self.cls_token = nn.Parameter(torch.zeros(1, 1, dim)) if model.has_class_token else None
        self.pos_embed = nn.Parameter(torch.randn(1, patches, dim) * dim**-0.5)
        routed = moe_blocks(moe, depth, usual=range(1, depth, 2))
        self.blocks = nn.ModuleList()
        for index in range(depth):
            if index in routed:
                experts = MlpExperts(
                    moe.experts, dim, moe.hidden or 4 * dim, ranks=ranks, activation=activation
                )
                mlp: nn.Module = MoE(moe, experts, patches)
            else:
                mlp = Mlp(dim, 4 * dim, dim, activation)
            self.blocks.append(
                ViTBlock(dim, heads, mlp, model.norm_eps, model.drop_path * index / max(depth - 1, 1))
            )
        self.norm = nn.LayerNorm(dim, model.norm_eps)
        self.head = nn.Linear(dim, shape.classes)

    def run(self, images_BCYX: Tensor, step: Step | None) -> tuple[Tensor, list[Routing]]:
        if self.training and step is None:
            step = Step.random(images_BCYX.shape[0], images_BCYX.device)
        x_BND = self.patch_embed["proj"](images_BCYX).flatten(2).mT.contiguous()
        if self.cls_token is not None:
            x_BND = torch.cat([self.cls_token.expand(x_BND.shape[0], -1, -1), x_BND], 1)
        x_BND = x_BND + self.pos_embed
        stats = []
        for block in self.blocks:
            if self.recompute and self.training:
                # Stopping early could leave a transfer that no one waits for.
                x_BND, routed = checkpoint(block, x_BND, step, use_reentrant=False, early_stop=False)
            else:
                x_BND, routed = block(x_BND, step)
            stats += routed
        return self.head(self._pooled(x_BND)), stats

    def _pooled(self, x_BND: Tensor) -> Tensor:
        if self.pool == "token":
            return self.norm(x_BND[:, 0])
        if self.cls_token is not None:
            x_BND = x_BND[:, 1:]
        return self.norm(x_BND.mean(1)) if self.norm_after_pool else self.norm(x_BND).mean(1)
