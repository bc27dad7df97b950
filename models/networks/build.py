"""Building the network that a recipe names, and what networks share."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import NamedTuple

import torch
from torch import nn

from pmoe.errors import UserError
from pmoe.models.config import MoEConfig
from pmoe.models.context import SINGLE_PROCESS, ParallelContext, set_context
from pmoe.models.experts.base import deferred_experts
from pmoe.models.layer import moe_layers
from pmoe.models.networks.config import NETWORKS, ModelConfig


class Shape(NamedTuple):
    """What a network takes from the data: its images' channels, height and width, and how many classes."""

    channels: int
    height: int
    width: int
    classes: int


def create(model: ModelConfig, moe: MoEConfig, shape: Shape, seed: int) -> nn.Module:
    """A new network, whose weights depend on the seed alone. `place` must follow."""
    options = {} if NETWORKS.takes(model.kind, "config") else model.options
    with torch.random.fork_rng(devices=[]), deferred_experts() if model.builds_on_meta else nullcontext():
        torch.default_generator.manual_seed(seed)
        return NETWORKS.create(model.kind, {"config": model, "moe": moe, "shape": shape}, options)


def place(network: nn.Module, context: ParallelContext = SINGLE_PROCESS) -> nn.Module:
    """Gives a run's network this rank's experts."""
    set_context(network, context)
    # Checkpoints and DeepSpeed take flat views, which channels-last weights do not have.
    for tensor in (*network.parameters(), *network.buffers()):
        tensor.data, tensor.grad = tensor.data.contiguous(), None
    for layer in moe_layers(network).values():
        layer.leave_steps_to_trainer()
        if next(layer.experts.parameters()).is_meta:
            layer.experts.to_empty(device=layer.router.weight.device)
    return network


def build(
    model: ModelConfig, moe: MoEConfig, shape: Shape, seed: int, context: ParallelContext = SINGLE_PROCESS
) -> nn.Module:
    return place(create(model, moe, shape, seed), context)


def moe_blocks(moe: MoEConfig, depth: int, default: Iterable[int]) -> list[int]:
    """Which of a network's blocks have experts."""
    if wrong := [block for block in moe.blocks or [] if not -depth <= block < depth]:
        raise UserError(f"moe.blocks names block {wrong[0]}; this network's are 0 to {depth - 1}")
    blocks = sorted({block % depth for block in (default if moe.blocks is None else moe.blocks)})
    if moe.experts and not blocks:
        raise UserError("no block has experts; name some in moe.blocks, or set moe.experts=0")
    return blocks[-(moe.last or depth) :] if moe.experts else []


def patch_grid(key: str, side: int, height: int, width: int) -> tuple[int, int]:
    """Rows and columns of patches."""
    if height % side or width % side:
        sides = [n for n in range(1, min(height, width) + 1) if height % n == width % n == 0]
        raise UserError(f"{key}={side} does not tile {height}x{width}; use one of {sides}")
    return height // side, width // side
