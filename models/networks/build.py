"""What the trainer expects of a network, and how one is built. B images, C channels, Y x X pixels."""

import pkgutil
from typing import NamedTuple

import torch
from torch import Tensor, nn

from pmoe.errors import UserError
from pmoe.models.config import NETWORKS, ModelConfig, MoEConfig
from pmoe.models.context import SINGLE_PROCESS, ParallelContext
from pmoe.models.layer import MoE
from pmoe.models.routers.base import Routing
from pmoe.models.step import Step


class Shape(NamedTuple):
    """What a network takes from the data."""

    channels: int
    height: int
    width: int
    classes: int


class Network(nn.Module):
    """Maps normalised images to logits. A subclass is built as `Class(model, moe, shape, ranks)`."""

    def run(self, images_BCYX: Tensor, step: Step | None) -> tuple[Tensor, list[Routing]]:
        """The logits, and the stats of each of `moe_layers()`, in order."""
        raise NotImplementedError

    def router_loss(self, images_BCYX: Tensor, labels_B: Tensor) -> Tensor:
        """What the routers minimise while they are trained alone."""
        raise UserError(
            "train.router_epochs needs a network that can fit its routers alone, as two_layer can"
        )

    def forward(self, images_BCYX: Tensor) -> Tensor:
        return self.run(images_BCYX, None)[0]

    def moe_layers(self) -> dict[str, MoE]:
        return {name: module for name, module in self.named_modules() if isinstance(module, MoE)}


def build(
    model: ModelConfig, moe: MoEConfig, shape: Shape, seed: int, ranks: ParallelContext = SINGLE_PROCESS
) -> Network:
    """A new network with this rank's experts. Its weights depend on the seed alone."""
    try:
        kind = pkgutil.resolve_name(NETWORKS.get(model.kind, model.kind))
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(f"model.kind={model.kind}: {error}; install it, or add it to PYTHONPATH") from error
    if not (isinstance(kind, type) and issubclass(kind, Network)):
        raise UserError(f"model.kind={model.kind} is not a subclass of pmoe.models.networks.build.Network")
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return kind(model, moe, shape, ranks)


def moe_blocks(moe: MoEConfig, depth: int, usual: range) -> list[int]:
    """Which of a network's blocks have experts."""
    if wrong := [block for block in moe.blocks or [] if not -depth <= block < depth]:
        raise UserError(f"moe.blocks names block {wrong[0]}; this network's are 0 to {depth - 1}")
    blocks = sorted({block % depth for block in (usual if moe.blocks is None else moe.blocks)})
    if moe.experts and not blocks:
        raise UserError("no block has experts; name some in moe.blocks, or set moe.experts=0")
    return blocks[-(moe.last or depth) :] if moe.experts else []


def patch_grid(key: str, side: int, height: int, width: int) -> tuple[int, int]:
    """Rows and columns of patches."""
    if height % side or width % side:
        sides = [n for n in range(1, min(height, width) + 1) if height % n == width % n == 0]
        raise UserError(f"{key}={side} does not tile {height}x{width}; use one of {sides}")
    return height // side, width // side
