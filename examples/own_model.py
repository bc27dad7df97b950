"""The MoE layer in a network of your own: an MLP-Mixer whose channel MLPs are experts.

B images, C channels, Y x X pixels, N patches, D width.
"""

from torch import Tensor, nn

from pmoe.models.config import ModelConfig, MoEConfig
from pmoe.models.context import ParallelContext
from pmoe.models.experts.mlp import MlpExperts
from pmoe.models.layer import MoE
from pmoe.models.networks.build import Network, Shape, patch_grid
from pmoe.models.routers.base import Routing
from pmoe.models.step import Step


class Mixer(Network):
    def __init__(self, model: ModelConfig, moe: MoEConfig, shape: Shape, ranks: ParallelContext) -> None:
        super().__init__()
        dim, blocks = model.options["dim"], range(model.options["blocks"])
        rows, columns = patch_grid("model.patch", model.patch, shape.height, shape.width)
        patches = rows * columns
        self.embed = nn.Conv2d(shape.channels, dim, model.patch, model.patch)
        self.mixes = nn.ModuleList(nn.Linear(patches, patches) for _ in blocks)
        # Given `ranks`, the experts keep only this rank's share, and the layer sends patches to the rest.
        self.layers = nn.ModuleList(
            MoE(moe, MlpExperts(moe.experts, dim, 2 * dim, ranks=ranks), patches) for _ in blocks
        )
        self.norm = nn.LayerNorm(dim, elementwise_affine=False)
        self.head = nn.Linear(dim, shape.classes)

    def run(self, images_BCYX: Tensor, step: Step | None) -> tuple[Tensor, list[Routing]]:
        x_BND, stats = self.embed(images_BCYX).flatten(2).mT, []
        for mix, layer in zip(self.mixes, self.layers, strict=True):
            x_BND = x_BND + mix(self.norm(x_BND).mT).mT
            y_BND, routed = layer(self.norm(x_BND), step)
            x_BND = x_BND + y_BND
            # The trainer adds each layer's loss, and logs its routing.
            stats.append(routed)
        return self.head(self.norm(x_BND).mean(1)), stats
