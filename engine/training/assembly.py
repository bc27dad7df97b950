"""A run's network on this rank: built or given, sharded, and filled from a checkpoint or `train.init`."""

import copy
import dataclasses
import sys
from typing import NamedTuple

import torch
from torch import nn

from pmoe import noise
from pmoe.data.info import DataInfo, expecting
from pmoe.engine.checkpoints.checkpoint import Checkpoint, shape_of
from pmoe.engine.checkpoints.tensor_shards import shards_of, under
from pmoe.engine.checkpoints.warm_start import InitialWeights, open_source, warm_start, with_source_keys
from pmoe.engine.config.layout import micro_batch, own_rows
from pmoe.engine.config.sections import Config, ParallelConfig
from pmoe.engine.parallel.groups import make_context
from pmoe.engine.parallel.parallelize import copy_from_rank_0
from pmoe.engine.runtime.world import World
from pmoe.engine.training.fine_tuning import freeze
from pmoe.engine.training.layouts import choose_expert_ranks, fixed_expert_ranks
from pmoe.engine.training.memory import refuse_too_large
from pmoe.engine.training.task import Task
from pmoe.errors import UserError
from pmoe.models.context import Padding, ParallelContext
from pmoe.models.networks.build import create, place
from pmoe.models.networks.config import NETWORKS
from pmoe.models.step import Clocked


def _padding(config: Config, world: World) -> Padding | None:
    rows, own = micro_batch(config, world.size), own_rows(config, world.rank, world.size)
    real_share = config.train.batch_size / (config.train.accumulate * world.size * rows)
    if real_share == 1:
        return None
    return Padding((torch.arange(rows, device=world.device) < len(own)) / real_share, real_share)


def _placed(
    network: nn.Module, expert_ranks: int, parallel: ParallelConfig, padding: Padding | None = None
) -> ParallelContext:
    is_global = parallel.batch_norm == "global"
    context = dataclasses.replace(make_context(expert_ranks), sync_batch_norm=is_global, padding=padding)
    place(network, context)
    return context


def network_to_evaluate(config: Config, info: DataInfo, world: World) -> nn.Module:
    """All ranks must call it together."""
    network = create(config.model, config.moe, shape_of(info), config.run.seed)
    _placed(network, fixed_expert_ranks(network, config, world), config.parallel)
    return network


def _copy_of(model: nn.Module, config: Config) -> nn.Module:
    """The caller's own is left whole and unhooked, whatever becomes of the run."""
    network = copy.deepcopy(model).float()
    for number, module in enumerate(m for m in network.modules() if isinstance(m, Clocked)):
        module.salt = noise.fold(config.run.seed, number) >> 1
    copy_from_rank_0(network)
    return network


def _initial_weights(config: Config, info: DataInfo, world: World) -> InitialWeights:
    source = world.control.each(lambda: open_source(config, info, world.rank, world.size))
    if world.control.first_unlike_rank_0((source.notes, source.architecture, source.preprocessing)):
        raise UserError(f"ranks saw different versions of train.init={config.train.init}; give a checkpoint")
    return source


class Assembled(NamedTuple):
    network: nn.Module
    context: ParallelContext
    config: Config
    """With the keys that it took from `train.init`."""
    info: DataInfo
    """With the preprocessing that the network, or its saved or pretrained weights, expect."""


def assemble(
    config: Config,
    info: DataInfo,
    world: World,
    saved: Checkpoint | None,
    model: nn.Module | None,
    task: Task | None,
    quiet: bool,
) -> Assembled:
    source = _initial_weights(config, info, world) if config.train.init and not saved else None
    if source:
        config = with_source_keys(config, source)
    if model is None:
        refuse_too_large(config, info, world)
        network = create(config.model, config.moe, shape_of(info), config.run.seed)
    else:
        network = _copy_of(model, config)
    # One that is in training mode keeps the parts that were left in evaluation mode.
    freeze(network if network.training else network.train(), config.train)
    info = expecting(
        info, getattr(network, "preprocessing", {}) if NETWORKS.ships(config.model.kind) else {}, config.data
    )
    expert_ranks = choose_expert_ranks(network, config, info, world, task, quiet)
    context = _placed(network, expert_ranks, config.parallel, _padding(config, world))
    if saved:
        saved.fill(under("model", shards_of(network, network.state_dict())))
        info = saved.metadata.data
    elif source:
        info, note = warm_start(network, config, info, source)
        if world.rank == 0:
            print(note, file=sys.stderr)
    return Assembled(network.to(world.device), context, config, info)
