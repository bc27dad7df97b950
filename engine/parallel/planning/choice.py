"""Choosing the layout of a job that has started."""

import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from pmoe.engine.parallel.groups import node_ranks
from pmoe.engine.parallel.planning.cost import Cost, Update, best, costs
from pmoe.engine.parallel.planning.hardware import Hardware, measure
from pmoe.engine.parallel.planning.workload import meta_copy, trace
from pmoe.models.layer import moe_layers


def shared_factor(model: nn.Module) -> int:
    """What the numbers of experts of all layers have in common; 0 with no layer."""
    return math.gcd(*(layer.experts.count for layer in moe_layers(model).values()))


def inside_a_node(model: nn.Module) -> int:
    """The most expert ranks that send no patch to another node. All ranks must call it together."""
    return math.gcd(shared_factor(model) or 1, node_ranks())


def has_fused_attention(device_type: str) -> bool:
    return device_type == "cuda" or torch.backends.cuda.flash_sdp_enabled()


def fastest(
    model: nn.Module,
    forward: Callable[[nn.Module], object],
    device: torch.device,
    bf16: bool,
    update: Update,
    quiet: bool = False,
) -> int:
    """The expert ranks with the shortest step that fit in memory. All ranks must call it together.

    `forward` runs a copy of the model on one rank's micro-batch, on the meta device.
    """
    ranks, fallback = dist.get_world_size(), inside_a_node(model)
    if math.gcd(shared_factor(model) or 1, ranks) == 1:
        return 1
    hardware, chosen = measure(device, bf16), [fallback]
    if dist.get_rank() == 0:
        try:
            workload = trace(meta_copy(model), forward, bf16, has_fused_attention(device.type))
            layouts = costs(workload, ranks, node_ranks(), hardware, update)
        except Exception as error:
            # A user's code may read values, which that device lacks. Any other fault shows in the real pass.
            why = f"the most inside a node, as the model does not run on the meta device ({_brief(error)})"
        else:
            # A layer that this pass skipped must be divided too.
            layouts = [cost for cost in layouts if shared_factor(model) % cost.expert_ranks == 0]
            chosen, why = [best(layouts).expert_ranks], _reason(layouts, hardware, ranks > node_ranks())
        if not quiet:
            print(f"layout: expert_ranks={chosen[0]}, {why}", file=sys.stderr, flush=True)
    sent: list[Any] = chosen
    dist.broadcast_object_list(sent, 0)
    return sent[0]


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).partition(chr(10))[0][:80]}"


def _reason(layouts: list[Cost], hardware: Hardware, has_nodes: bool) -> str:
    chosen = best(layouts)
    others = [
        f"with {cost.expert_ranks} a step is {cost.step_ms / chosen.step_ms:.2f}x as long"
        if cost.fits
        else f"{cost.expert_ranks} needs {cost.state_gb + cost.activations_gb:,.1f} GB"
        for cost in layouts
        if cost is not chosen
    ]
    link = f" at {hardware.link_gbit:.3g} Gbit/s between nodes" if has_nodes else ""
    what = "the fastest that fits" if chosen.fits else "the smallest, though it may not fit"
    return f"{what} in {hardware.memory_gb:,.0f} GB a rank{link}; by estimate, {', '.join(others)}"
