"""What one rank's forward pass computes, keeps and would send, from one pass on the meta device."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

from pmoe.models.context import ParallelModule
from pmoe.models.experts.base import Experts
from pmoe.models.layer import moe_layers
from pmoe.models.plan import Plan
from pmoe.models.precision import for_matmul

MATMULS = {"linear", "conv1d", "conv2d", "conv3d", "matmul", "mm", "bmm", "addmm", "baddbmm", "einsum"}


class Call(NamedTuple):
    """Of one layer's experts, on the meta device."""

    experts: Experts
    x_GSD: Tensor
    plan: Plan
    flops: int
    is_recomputed: bool


@dataclass
class Stage:
    """A stretch of dense work, and the call of experts that ends it. Sizes count trained values."""

    dense_flops: int = 0
    dense_size: int = 0
    expert_size: int = 0
    call: Call | None = None


@dataclass
class Workload:
    bf16: bool
    stages: list[Stage] = field(default_factory=lambda: [Stage()])
    dense_bytes: int = 0
    """Of the weights, trained or not."""
    expert_bytes: int = 0
    saved_bytes: int = 0
    """Kept for backward outside the experts."""
    batch_norms: int = 0

    @property
    def flops(self) -> int:
        """Backward is twice forward."""
        return 3 * sum(stage.dense_flops + (stage.call.flops if stage.call else 0) for stage in self.stages)


class _AsOnADevice(TorchFunctionMode):
    """Autocast ignores the meta device, and attention there keeps its whole matrix."""

    def __init__(self, fused_attention: bool) -> None:
        super().__init__()
        self.fused_attention = fused_attention

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        attends = function is F.scaled_dot_product_attention
        if attends or getattr(function, "__name__", "") in MATMULS:
            args = tree_map_only(Tensor, lambda x: for_matmul(x) if x.is_floating_point() else x, args)
        if attends and self.fused_attention and len(args) >= 3 and args[0].is_meta and args[0].ndim == 4:
            return torch.ops.aten._scaled_dot_product_flash_attention(*args[:3])[0]
        return function(*args, **kwargs or {})


class Saved:
    """The buffers that autograd keeps, each once, the weights aside."""

    def __init__(self, weights: Iterable[Tensor]) -> None:
        self.seen = {weight.untyped_storage() for weight in weights}
        self.bytes = self.tensors = 0

    def note(self, tensor: Tensor) -> None:
        self.tensors += 1
        if (storage := tensor.untyped_storage()) not in self.seen:
            self.seen.add(storage)
            self.bytes += storage.nbytes()


@contextmanager
def as_in_training(module: nn.Module, bf16: bool, fused_attention: bool = True) -> Iterator[Saved]:
    saved = Saved(module.parameters())
    with (
        torch.random.fork_rng(devices=[]),
        torch.enable_grad(),
        torch.autocast("cpu", torch.bfloat16, enabled=bf16),
        torch.autograd.graph.saved_tensors_hooks(saved.note, lambda nothing: nothing),
        _AsOnADevice(fused_attention),
    ):
        yield saved


def on_meta(x: Tensor) -> Tensor:
    return torch.empty_like(x, device="meta").requires_grad_(x.requires_grad)


def meta_copy(module: nn.Module) -> Any:
    tensors: dict[int, Any] = {id(buffer): on_meta(buffer) for buffer in module.buffers()}
    tensors |= {id(p): nn.Parameter(on_meta(p), p.requires_grad) for p in module.parameters()}
    return copy.deepcopy(module, tensors)


def _size(parameters: Iterable[nn.Parameter]) -> int:
    return sum(parameter.numel() for parameter in parameters if parameter.requires_grad)


def trace(
    model: nn.Module, forward: Callable[[nn.Module], object], bf16: bool, fused_attention: bool
) -> Workload:
    """`forward` runs the model on one rank's micro-batch. The model is spent, so give a `meta_copy`."""
    workload, counter = Workload(bf16), FlopCounterMode(display=False)
    for layer in moe_layers(model).values():
        layer.router.config = layer.router.config.balanced()
    owners = {module: meta_copy(module) for module in model.modules() if isinstance(module, Experts)}
    sharded = {parameter for owner in owners for parameter in owner.parameters()}
    unseen = set(model.parameters())
    before: dict[str, int] = {}

    def newly_used(parameters: Iterable[nn.Parameter]) -> int:
        new = unseen.intersection(parameters)
        unseen.difference_update(new)
        return _size(new)

    def enter(module: nn.Module, _: Any) -> None:
        normalises = isinstance(module, ParallelModule) and hasattr(module, "running_mean")
        workload.batch_norms += normalises and module.training
        if module in owners:
            before.update(flops=counter.get_total_flops(), bytes=saved.bytes, tensors=saved.tensors)
            workload.stages[-1].expert_size = newly_used(module.parameters())
        else:
            workload.stages[-1].dense_size += newly_used(module.parameters(recurse=False))

    def leave(experts: Any, inputs: Any, y: Tensor) -> None:
        stage, flops = workload.stages[-1], counter.get_total_flops() - before["flops"]
        stage.dense_flops = before["flops"] - workload.flops // 3
        # Inside a checkpoint, its own hooks take what autograd saves.
        is_recomputed = y.requires_grad and saved.tensors == before["tensors"]
        x_GSD, plan = tree_map_only(Tensor, on_meta, inputs)
        stage.call = Call(owners[experts], x_GSD, plan, flops, is_recomputed)
        saved.bytes = before["bytes"]
        workload.stages.append(Stage())

    for module in model.modules():
        module.register_forward_pre_hook(enter)
        if module in owners:
            module.register_forward_hook(leave)
    with counter, as_in_training(model, bf16, fused_attention) as saved:
        forward(model)
    workload.stages[-1].dense_flops = counter.get_total_flops() - workload.flops // 3
    workload.stages[0].dense_size += _size(unseen - sharded)
    workload.saved_bytes = saved.bytes
    workload.expert_bytes = sum(parameter.nbytes for parameter in sharded)
    workload.dense_bytes = sum(parameter.nbytes for parameter in model.parameters()) - workload.expert_bytes
    return workload
