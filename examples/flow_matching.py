"""A task that is not classification: class-conditional flow matching (Lipman et al. 2023) on the digits.

PYTHONPATH=. pmoe train examples/flow_matching.yaml --ranks 2
python -m examples.flow_matching runs/flow_matching samples.png

B images, C channels, Y x X pixels, N patches, D width.
"""

import sys

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torchvision.utils import save_image

import pmoe
from pmoe import noise


class Block(nn.Module):
    def __init__(self, dim: int, moe: pmoe.MoEConfig) -> None:
        super().__init__()
        self.attention, self.mlp = nn.MultiheadAttention(dim, 4, batch_first=True), pmoe.MoE(dim, config=moe)
        self.norm, self.modulation = nn.LayerNorm(dim, elementwise_affine=False), nn.Linear(dim, 2 * dim)

    def forward(self, x_BND: Tensor, condition_B1D: Tensor) -> Tensor:
        scale, shift = self.modulation(condition_B1D).chunk(2, -1)
        y_BND = self.norm(x_BND) * (1 + scale) + shift
        x_BND = x_BND + self.attention(y_BND, y_BND, y_BND, need_weights=False)[0]
        return x_BND + self.mlp(self.norm(x_BND) * (1 + scale) + shift)


class Denoiser(nn.Module):
    """The clean image, from a noisy one, its time and its class."""

    class Config(pmoe.ModelConfig):
        dim: int = 64
        depth: int = 3
        patch: int = 7

    def __init__(self, config: Config, moe: pmoe.MoEConfig, shape: pmoe.Shape) -> None:
        super().__init__()
        dim, patch = config.dim, config.patch
        self.embed = nn.Conv2d(shape.channels, dim, patch, patch)
        self.pos_embed = nn.Parameter(torch.randn(1, shape.height * shape.width // patch**2, dim))
        self.time, self.label = nn.Linear(1, dim), nn.Embedding(shape.classes, dim)
        self.blocks = nn.ModuleList(Block(dim, moe) for _ in range(config.depth))
        self.head = nn.ConvTranspose2d(dim, shape.channels, patch, patch)

    def forward(self, x_BCYX: Tensor, time_B: Tensor, labels_B: Tensor) -> Tensor:
        condition_B1D = F.silu(self.time(4 * time_B[:, None]) + self.label(labels_B))[:, None]
        grid = self.embed(x_BCYX * time_B.view(-1, 1, 1, 1))
        x_BND = grid.flatten(2).mT + self.pos_embed
        for block in self.blocks:
            x_BND = block(x_BND, condition_B1D)
        return self.head(F.layer_norm(x_BND, x_BND.shape[2:]).mT.reshape(grid.shape))


class FlowMatching(pmoe.Task):
    """On the straight line from noise, at time 0, to the image, at time 1."""

    def loss(self, model: nn.Module, images: Tensor, targets: Tensor, seeds: Tensor) -> Tensor:
        time_B, start = noise.uniform(seeds, salt=1), noise.normal(seeds, salt=2, shape=images.shape[1:])
        noisy = torch.lerp(start, images, time_B.view(-1, 1, 1, 1))
        return (model(noisy, time_B, targets).float() - images).square().mean((1, 2, 3))


@torch.no_grad()
def sample(model: nn.Module, labels_B: Tensor, steps: int = 20) -> Tensor:
    """Pixels from 0 to 1, by Euler's method."""
    info = model.data_info
    x = torch.randn(len(labels_B), info.channels, info.height, info.width)
    for step in range(steps):
        x += (model(x, torch.full(labels_B.shape, step / steps), labels_B) - x) / (steps - step)
    return (x * info.std[0] + info.mean[0]).clamp(0, 1)


if __name__ == "__main__":
    save_image(sample(pmoe.load(sys.argv[1], trust_code=True), torch.arange(60) % 10), sys.argv[2], nrow=10)
