"""The mean of the gradients over ranks, and their norm. Each rank's loss is the mean over its own images."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.profiler import record_function

from pmoe.engine.parallel.groups import torch_group
from pmoe.errors import UserError
from pmoe.models.context import SINGLE_PROCESS, Group
from pmoe.models.experts.base import Experts
from pmoe.models.weights import local

BUCKET_BYTES = 2**27


def split_parameters(model: nn.Module) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
    """The trainable ones that every rank holds, and the local experts'. Those of FSDP2 are in neither."""
    theirs = {id(p) for module in model.modules() if isinstance(module, Experts) for p in module.parameters()}
    plain = [p for p in model.parameters() if p.requires_grad and not hasattr(p, "placements")]
    return [p for p in plain if id(p) not in theirs], [p for p in plain if id(p) in theirs]


def _buckets(gradients: Iterable[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for gradient in sorted(gradients, key=lambda each: str(each.dtype)):
        if bucket and (size + gradient.nbytes > BUCKET_BYTES or gradient.dtype != bucket[0].dtype):
            yield bucket
            bucket, size = [], 0
        bucket.append(gradient)
        size += gradient.nbytes
    if bucket:
        yield bucket


@torch.no_grad()
@record_function("pmoe.gradient_reduction")
def reduce_gradients(parameters: Sequence[nn.Parameter], group: Group, divisor: int) -> None:
    """Each gradient becomes its sum over the group, divided. One that is missing counts as zero."""
    gradients = []
    for parameter in parameters:
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        gradients.append(parameter.grad)
    if gradients and divisor > 1:
        torch._foreach_div_(gradients, divisor)
    for bucket in _buckets(gradients) if group.size > 1 else ():
        flat = torch.cat([gradient.flatten() for gradient in bucket])
        dist.all_reduce(flat, group=torch_group(group))
        parts = flat.split([gradient.numel() for gradient in bucket])
        torch._foreach_copy_(bucket, [part.view(g.shape) for part, g in zip(parts, bucket, strict=True)])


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


@torch.no_grad()
def scale_to_norm(parameters: Iterable[nn.Parameter], max_norm: float, norm: Tensor) -> None:
    if gradients := [local(p.grad) for p in parameters if p.grad is not None]:
        torch._foreach_mul_(gradients, (max_norm / (norm + 1e-6)).clamp(max=1))


def clip_grad_norm_(model: nn.Module, max_norm: float) -> Tensor:
    """Scales the gradients, in place, to a norm of at most `max_norm` over all ranks' experts and the rest.

    Call it on all ranks, in place of torch's, which would see only this rank's experts. It takes the model,
    and not its parameters, and returns the norm before clipping.
    """
    if not isinstance(model, nn.Module):
        raise UserError("pmoe.clip_grad_norm_ must know the experts; give it the model, not its parameters")
    norm = gradient_norm(sharding := sharding_of(model))
    scale_to_norm(sharding, max_norm, norm)
    return norm
