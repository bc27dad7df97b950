"""Refuses a network that cannot fit, before the kernel has to kill the process that builds it."""

import math

import psutil
import torch

from pmoe.data.info import DataInfo
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.config.keys import flatten
from pmoe.engine.config.sections import Config
from pmoe.engine.runtime.world import World
from pmoe.errors import UserError
from pmoe.models.experts.base import expert_state
from pmoe.models.networks.build import create


def refuse_too_large(config: Config, info: DataInfo, world: World) -> None:
    if not config.model.builds_on_meta:
        return
    with torch.device("meta"):
        network = create(config.model, config.moe, shape_of(info), config.run.seed)
    ranks = config.parallel.expert_ranks or math.gcd(config.moe.experts, world.size)
    sharded = dict(expert_state(network))
    weights = sum(p.nbytes / (ranks if name in sharded else 1) for name, p in network.named_parameters())
    # Weights are made on the host. If they stay there, so do their gradients.
    needed = weights * (2 if world.device.type == "cpu" else 1)
    if needed > (total := psutil.virtual_memory().total):
        keys = flatten(
            config.model_dump(exclude_defaults=True, include={"model": True, "moe": {"hidden", "experts"}})
        )
        sizes = sorted(
            (key for key, value in keys.items() if type(value) is int), key=keys.__getitem__, reverse=True
        )
        raise UserError(
            f"a rank's part of the network needs {needed / 1e9:,.0f} GB, "
            f"and the node has {total / 1e9:,.0f}; "
            f"lower {' or '.join(f'{key}={keys[key]}' for key in sizes) or 'its size'}, "
            "or spread the experts over more nodes"
        )
