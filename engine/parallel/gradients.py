"""The norm of gradients of which each rank holds a part, and clipping by it."""

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from pmoe.errors import UserError
from pmoe.models.context import SINGLE_PROCESS, Group
from pmoe.models.experts.base import Experts
from pmoe.models.weights import local


def _squared_norm(tensors: list[Tensor]) -> Tensor:
    return nn.utils.get_total_norm(tensors, foreach=True).float().square()


def sharding_of(model: nn.Module) -> dict[nn.Parameter, Group]:
    """For each parameter, the ranks that hold its parts, unless FSDP2 does."""
    sharding = dict.fromkeys(model.parameters(), SINGLE_PROCESS.experts)
    for module in model.modules():
        if isinstance(module, Experts):
            sharding |= dict.fromkeys(module.parameters(), module.context.experts)
    return sharding


@torch.no_grad()
def gradient_norm(sharding: Mapping[nn.Parameter, Group]) -> Tensor:
    """Of the whole model, with every expert counted once. It is the same on all ranks."""
    whole: list[Tensor] = []
    experts: dict[Group, list[Tensor]] = {}
    fully_sharded: dict[int, list[Tensor]] = {}
    for parameter, group in sharding.items():
        gradient: Any = parameter.grad
        if gradient is None:
            continue
        if hasattr(gradient, "placements"):
            axes = [
                axis for axis, placement in enumerate(gradient.placements) if not placement.is_replicate()
            ]
            copies = dist.get_world_size() // math.prod(gradient.device_mesh.size(axis) for axis in axes)
            fully_sharded.setdefault(copies, []).append(gradient.to_local())
        elif group.size > 1:
            experts.setdefault(group, []).append(gradient)
        else:
            whole.append(gradient)
    total = _squared_norm(whole)
    for group, gradients in experts.items():
        total = total + group.sum(_squared_norm(gradients))
    if fully_sharded:
        part = torch.stack([_squared_norm(each) / copies for copies, each in fully_sharded.items()]).sum()
        dist.all_reduce(part)
        total = total + part
    return total.sqrt()


def excess(norm: Tensor, max_norm: float) -> Tensor:
    """What gradients of this norm are divided by, to clip them."""
    return ((norm + 1e-6) / max_norm).clamp(min=1)


@torch.no_grad()
def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scales the gradients, in place, to a norm of at most `max_norm` over all ranks' experts and the rest.

    Call it on all ranks, in place of torch's, which would see only this rank's experts. It takes the model,
    and not its parameters, and returns the norm before clipping.
    """
    if not isinstance(model, nn.Module):
        raise UserError("pmoe.clip_grad_norm_ must know the experts; give it the model, not its parameters")
    norm = gradient_norm(sharding := sharding_of(model))
    if gradients := [local(p.grad) for p in sharding if p.grad is not None]:
        torch._foreach_mul_(gradients, excess(norm, max_norm).reciprocal())
    return norm
