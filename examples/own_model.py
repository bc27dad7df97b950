"""A network of your own under `pmoe train`: an MLP-Mixer whose channel MLPs are experts.

B images, C channels, Y x X pixels, N patches, D width.
"""

from torch import Tensor, nn

import pmoe


class Mixer(nn.Module):
    class Config(pmoe.ModelConfig):
        patch: int = 7
        """Patch side in pixels."""

    def __init__(self, config: Config, moe: pmoe.MoEConfig, shape: pmoe.Shape) -> None:
        super().__init__()
        dim, blocks = config.options["dim"], range(config.options["blocks"])
        patches = (shape.height // config.patch) * (shape.width // config.patch)
        self.embed = nn.Conv2d(shape.channels, dim, config.patch, config.patch)
        self.mixes = nn.ModuleList(nn.Linear(patches, patches) for _ in blocks)
        self.layers = nn.ModuleList(pmoe.MoE(dim, 2 * dim, config=moe, patches=patches) for _ in blocks)
        self.norm = nn.LayerNorm(dim, elementwise_affine=False)
        self.head = nn.Linear(dim, shape.classes)

    def forward(self, images_BCYX: Tensor) -> Tensor:
        x_BND = self.embed(images_BCYX).flatten(2).mT
        for mix, layer in zip(self.mixes, self.layers, strict=True):
            x_BND = x_BND + mix(self.norm(x_BND).mT).mT
            x_BND = x_BND + layer(self.norm(x_BND))
        return self.head(self.norm(x_BND).mean(1))
