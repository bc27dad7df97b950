"""A recipe as the cost model sees it, and the layout that a job takes."""

import sys
from collections.abc import Callable

import torch
from torch import nn

from pmoe.data.info import DataInfo
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.config.layout import check_expert_ranks, micro_batch
from pmoe.engine.config.sections import Config
from pmoe.engine.parallel.planning.choice import fastest, has_fused_attention, inside_a_node, shared_factor
from pmoe.engine.parallel.planning.cost import Update
from pmoe.engine.parallel.planning.workload import Workload, meta_copy, trace
from pmoe.engine.runtime.world import World
from pmoe.engine.training.fine_tuning import freeze
from pmoe.engine.training.flops import loss_on_zeros
from pmoe.engine.training.optimizer import moment_names
from pmoe.engine.training.task import Task, make_task
from pmoe.models.networks.build import build, create
from pmoe.models.ops.bf16 import multiply_bf16_in_fp32


def update_of(config: Config) -> Update:
    train = config.train
    return Update(len(moment_names(config.optim)), train.ema > 0, config.parallel.zero, train.accumulate)


def _forward(task: Task, info: DataInfo, images: int, device: str = "meta") -> Callable[[nn.Module], object]:
    return lambda network: loss_on_zeros(task, network, info, images, device)


def workload_of(config: Config, info: DataInfo, images: int, device_type: str) -> Workload:
    """For this many images in one rank's micro-batch."""
    how = config.train.precision == "bf16", has_fused_attention(device_type)
    recipe, task = (config.model, config.moe, shape_of(info), config.run.seed), make_task(config, info)
    with torch.device("meta" if config.model.builds_on_meta else "cpu"):
        network = freeze(create(*recipe), config.train)
    try:
        return trace(meta_copy(network), _forward(task, info, images), *how)
    except (RuntimeError, TypeError):
        # A user's own code may read values, which the meta device does not have.
        return trace(freeze(build(*recipe), config.train), _forward(task, info, images, "cpu"), *how)


def _asked_expert_ranks(config: Config, world: World) -> int | None:
    """None also if they do not divide the ranks, so that a job which has lost some goes on."""
    asked = config.parallel.expert_ranks
    return None if asked and world.size % asked else asked


def fixed_expert_ranks(network: nn.Module, config: Config, world: World) -> int:
    """Those that were asked for, or else the most inside a node. All ranks must call it together."""
    check_expert_ranks(experts := shared_factor(network), config.parallel.expert_ranks, world.size)
    return _asked_expert_ranks(config, world) or inside_a_node(network) if experts else 1


def choose_expert_ranks(
    network: nn.Module, config: Config, info: DataInfo, world: World, task: Task | None, quiet: bool
) -> int:
    """For training. All ranks must call it together."""
    # Already now, so that the measurement is of the matmuls that will run.
    if (bf16 := config.train.precision == "bf16") and world.device.type == "cpu":
        multiply_bf16_in_fp32()
    check_expert_ranks(experts := shared_factor(network), config.parallel.expert_ranks, world.size)
    asked = _asked_expert_ranks(config, world)
    if experts and asked != config.parallel.expert_ranks and world.rank == 0 and not quiet:
        print(
            f"layout: parallel.expert_ranks={config.parallel.expert_ranks} does not divide the "
            f"{world.size} ranks, so this job chooses another",
            file=sys.stderr,
        )
    # With local BatchNorm the layout changes the result, which must not depend on a measurement.
    if asked or config.parallel.batch_norm == "local":
        return fixed_expert_ranks(network, config, world)
    forward = _forward(task or make_task(config, info), info, micro_batch(config, world.size))
    return fastest(network, forward, world.device, bf16, update_of(config), quiet)
