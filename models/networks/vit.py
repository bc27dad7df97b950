"""A pre-norm ViT with MoE blocks. Parameters have timm's names, so that its weights load.

B images, C channels, Y x X pixels, N patches, D width.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from pmoe.models.config import MoEConfig
from pmoe.models.experts.mlp import ACTIVATIONS, Mlp, MlpExperts, linear
from pmoe.models.layer import MoE, allow_checkpointing_under_compile
from pmoe.models.networks.build import Shape, moe_blocks, patch_grid
from pmoe.models.networks.config import ViTConfig
from pmoe.models.step import Dropout


def sincos_positions(rows: int, columns: int, dim: int) -> Tensor:
    """`[N, D]`, as in big_vision: the sines and cosines of the column, and then those of the row."""
    frequencies = 10_000 ** -torch.linspace(0, 1, dim // 4, dtype=torch.float64)
    places = torch.arange(rows * columns)
    across, down = (places % columns)[:, None] * frequencies, (places // columns)[:, None] * frequencies
    return torch.cat([across.sin(), across.cos(), down.sin(), down.cos()], 1).float()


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

    def forward(self, x_BND: Tensor) -> Tensor:
        x_BND = x_BND + self.drop_path1(self.attn(self.norm1(x_BND)))
        return x_BND + self.drop_path2(self.mlp(self.norm2(x_BND)))


class ViT(nn.Module):
    Config = ViTConfig

    def __init__(self, config: ViTConfig, moe: MoEConfig, shape: Shape) -> None:
        super().__init__()
        depth, dim, heads = config.sizes
        self.patch, self.grid = (
            config.patch,
            patch_grid("model.patch", config.patch, shape.height, shape.width),
        )
        self.num_prefix_tokens = int(config.has_class_token)
        patches = self.grid[0] * self.grid[1] + self.num_prefix_tokens
        self.recompute, self.pool, self.norm_after_pool = (
            config.recompute,
            config.pool,
            config.norm_after_pool,
        )
        if self.recompute:
            allow_checkpointing_under_compile()
        activation = ACTIVATIONS[config.activation or "gelu"]
        self.patch_embed = nn.ModuleDict({"proj": nn.Conv2d(shape.channels, dim, config.patch, config.patch)})
        self.cls_token = nn.Parameter(torch.zeros(1, 1, dim)) if config.has_class_token else None
        self.pos_embed: Tensor
        if config.positions == "learned":
            self.pos_embed = nn.Parameter(torch.randn(1, patches, dim) * dim**-0.5)
        else:
            table_ND = F.pad(sincos_positions(*self.grid, dim), (0, 0, self.num_prefix_tokens, 0))
            self.register_buffer("pos_embed", table_ND[None], persistent=False)
        routed = moe_blocks(moe, depth, default=range(1, depth, 2))
        self.blocks = nn.ModuleList()
        for index in range(depth):
            if index in routed:
                rate = config.expert_dropout
                mlp: nn.Module = MoE(
                    dim, config=moe, activation=activation, dropout=rate, output_dropout=rate, patches=patches
                )
            else:
                mlp = Mlp(dim, 4 * dim, dim, activation)
            drop_path = config.drop_path * index / max(depth - 1, 1)
            self.blocks.append(ViTBlock(dim, heads, mlp, config.norm_eps, drop_path))
        self.norm = nn.LayerNorm(dim, config.norm_eps)
        self.head = nn.Linear(dim, shape.classes)
        self.pre_logits = nn.ModuleDict({"fc": linear(dim, dim)}) if config.pre_logits else None
        if config.init == "xavier":
            self._start_as_big_vision()
        if config.head_bias is not None:
            nn.init.constant_(self.head.bias, config.head_bias)

    def _start_as_big_vision(self) -> None:
        conv: Any = self.patch_embed["proj"]
        nn.init.normal_(conv.weight, std=conv.weight[0].numel() ** -0.5)
        for zeros in (conv.bias, self.head.weight, self.head.bias):
            nn.init.zeros_(zeros)
        for module in self.blocks.modules():
            if isinstance(module, Attention):
                # Queries, keys and values are three layers there.
                for weight in (*module.qkv.weight.detach().chunk(3), module.proj.weight):
                    nn.init.xavier_uniform_(weight)
            elif isinstance(module, Mlp):
                nn.init.xavier_uniform_(module.fc1.weight)
                nn.init.xavier_uniform_(module.fc2.weight)
            elif isinstance(module, MlpExperts):
                module.start_as_xavier()

    def forward(self, images_BCYX: Tensor) -> Tensor:
        x_BND = self._embedded(images_BCYX)
        if self.cls_token is not None:
            x_BND = torch.cat([self.cls_token.expand(x_BND.shape[0], -1, -1), x_BND], 1)
        x_BND = x_BND + self.pos_embed
        for block in self.blocks:
            if self.recompute and self.training:
                # Stopping early could leave a transfer that no one waits for.
                x_BND = checkpoint(block, x_BND, use_reentrant=False, early_stop=False)
            else:
                x_BND = block(x_BND)
        x_BD = self._pooled(x_BND)
        return self.head(x_BD if self.pre_logits is None else self.pre_logits["fc"](x_BD).tanh())

    def group_matcher(self, coarse: bool = False) -> dict[str, Any]:
        """Its layers for `optim.layer_decay`, in the form that timm's networks give them."""
        return {
            "stem": "^cls_token|pos_embed|patch_embed",
            "blocks": [(r"^blocks\.(\d+)", None), ("^norm", (99999,))],
        }

    def adapt_to_size(
        self, read: Callable[[str], Tensor | None], size: tuple[int, int]
    ) -> tuple[dict[str, Tensor], str]:
        """For `train.init`: what replaces weights that were trained on another image size, and a note."""
        grid = (size[0] // self.patch, size[1] // self.patch)
        if grid == self.grid or (table_1ND := read("pos_embed")) is None:
            return {}, ""
        tokens_ND, table_ND = table_1ND[0].tensor_split([-grid[0] * grid[1]])
        map_1DYX = F.interpolate(
            table_ND.T.unflatten(1, grid)[None], self.grid, mode="bicubic", antialias=True
        )
        note = "positions resampled from {}x{} to {}x{}".format(*grid, *self.grid)
        return {"pos_embed": torch.cat([tokens_ND, map_1DYX[0].flatten(1).T])[None]}, note

    def _embedded(self, images_BCYX: Tensor) -> Tensor:
        """The conv as a matmul, since cuDNN has no fast kernel for so few channels."""
        conv: Any = self.patch_embed["proj"]
        (rows, columns), side = self.grid, self.patch
        tiled = images_BCYX.unflatten(3, (columns, side)).unflatten(2, (rows, side))
        patches = tiled.permute(0, 2, 4, 1, 3, 5).flatten(3).flatten(1, 2)
        return F.linear(patches, conv.weight.flatten(1), conv.bias)

    def _pooled(self, x_BND: Tensor) -> Tensor:
        if self.pool == "token":
            return self.norm(x_BND[:, 0])
        if self.cls_token is not None:
            x_BND = x_BND[:, 1:]
        return self.norm(x_BND.mean(1)) if self.norm_after_pool else self.norm(x_BND).mean(1)
