"""Whole training steps of the same ViT by other means. Each is spared fetching and augmentation."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.moe import sharded_moe
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel

import pmoe
from benchmarks.layer import Case, deepspeed_moe, without_graph_breaks
from benchmarks.work import Work, joined
from pmoe.engine.config.sections import Config
from pmoe.engine.parallel.buckets import bucket_values
from pmoe.engine.parallel.collectives import TorchGroup
from pmoe.models.config import MoEConfig
from pmoe.models.networks.build import Shape, build


class Tuning(NamedTuple):
    """Of DeepSpeed-MoE. With ZeRO, `overlap_comm` is on."""

    expert_ranks: int
    bf16_wire: bool = False
    zero: int = 0
    compiled: bool = False
    bf16_weights: bool = False
    """DeepSpeed's own bf16 mode in place of autocast: weights and activations are all bf16."""

    def __str__(self) -> str:
        wire, zero = ", bf16 wire" if self.bf16_wire else "", f", ZeRO {self.zero}" if self.zero else ""
        return f"DeepSpeed, experts over {self.expert_ranks}{wire}{zero}"


def _task_loss(config: Config, shape: Shape, bf16_weights: bool = False) -> Callable[[nn.Module], Tensor]:
    """On a batch that is ready on the device."""
    device, count = joined().device, config.train.batch_size // joined().size
    images = torch.randn(count, *shape[:3], device=device, dtype=torch.bfloat16 if bf16_weights else None)
    autocasts = config.train.precision == "bf16" and not bf16_weights
    labels = torch.randint(shape.classes, (count,), device=device)

    def loss(network: nn.Module) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16, enabled=autocasts):
            return F.cross_entropy(network(images).float(), labels)

    return loss


class _PeerMlp(nn.Module):
    def __init__(self, case: Case, expert_ranks: int) -> None:
        super().__init__()
        self.moe = deepspeed_moe(case, expert_ranks)

    def forward(self, x: Tensor) -> Tensor:
        y, self.loss, _ = self.moe(x)
        return y


def _all_to_all(bf16: bool, group: dist.ProcessGroup, x: Tensor) -> Tensor:
    """Posting receives first gains on gloo alone, so the peer gets that too."""
    if group.size() == 1:
        return x
    x_R = x.reshape(group.size(), -1).to(torch.bfloat16 if bf16 else x.dtype)
    return TorchGroup.of(group).all_to_all(x_R).wait().view_as(x).to(x.dtype)


def deepspeed_step(config: Config, shape: Shape, case: Case, tuning: Tuning) -> Work:
    """DeepSpeed's layer under DeepSpeed's engine."""
    device, network, layers = joined().device, build(config.model, MoEConfig(experts=0), shape, 0), []
    for block in list(network.get_submodule("blocks").children())[1::2]:
        block.mlp = layer = _PeerMlp(case, tuning.expert_ranks)
        layers.append(layer)
    groups = split_params_into_different_moe_groups_for_optimizer(
        {"name": "all", "params": list(network.to(device).parameters())}
    )
    optimizer = torch.optim.AdamW(groups, config.optim.lr, fused=True)
    settings: dict[str, Any] = {
        "train_batch_size": config.train.batch_size,
        "gradient_clipping": config.optim.clip,
        "bf16": {"enabled": tuning.bf16_weights},
    }
    if tuning.bf16_wire:
        settings["communication_data_type"] = "bf16"
    if tuning.zero:
        overlap = {"overlap_comm": True, "reduce_bucket_size": 2 * bucket_values()}
        settings["zero_optimization"] = {"stage": tuning.zero, **overlap}
    engine = deepspeed.initialize(model=network, optimizer=optimizer, config=settings)[0]
    if tuning.compiled:
        # Blocks share their graphs. The whole network's would unroll every expert of every layer.
        for block in network.get_submodule("blocks").children():
            block.compile(dynamic=False)
    task_loss = _task_loss(config, shape, tuning.bf16_weights)

    def work() -> None:
        transport = patch.object(sharded_moe._AllToAll, "apply", partial(_all_to_all, tuning.bf16_wire))
        with without_graph_breaks(), transport if device.type == "cpu" else nullcontext():
            # Not through the engine, which turns off an autocast that surrounds it.
            loss = task_loss(network) + 0.01 * sum(layer.loss for layer in layers)
        engine.backward(loss)
        engine.step()

    return work


def ddp(network: nn.Module) -> nn.Module:
    """With bf16 gradients, in buckets that are small enough to overlap."""
    megabytes = 25 if joined().device.type == "cuda" else 2
    wrapped = DistributedDataParallel(network, bucket_cap_mb=megabytes, gradient_as_bucket_view=True)
    wrapped.register_comm_hook(None, bf16_compress_hook)
    return wrapped


def plain_loop_step(
    config: Config, shape: Shape, wrap: Callable[[nn.Module], nn.Module] | None = None
) -> Work:
    """pmoe's network in a plain loop. With nothing to `wrap` it, each rank trains alone."""
    device, task_loss = joined().device, _task_loss(config, shape)
    network = build(config.model, config.moe, shape, 0).to(device)
    model = wrap(network) if wrap else network
    if device.type == "cuda":
        model.compile()
    optimizer = torch.optim.AdamW(network.parameters(), config.optim.lr, fused=True)

    def work() -> None:
        (task_loss(model) + pmoe.aux_loss(network)).backward()
        pmoe.clip_grad_norm_(network, config.optim.clip)
        optimizer.step()
        optimizer.zero_grad()

    return work
