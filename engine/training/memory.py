"""Refuses a network that cannot fit, before the kernel has to kill the process that builds it."""

import psutil
import torch

from pmoe.data.info import DataInfo
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.config.sections import Config
from pmoe.errors import UserError
from pmoe.models.config import NETWORKS
from pmoe.models.context import ParallelContext
from pmoe.models.networks.build import build

SIZES = ("moe.hidden", "moe.experts", "model.dim", "model.depth", "model.width", "model.neurons")


def refuse_too_large(config: Config, info: DataInfo, ranks: ParallelContext, device: torch.device) -> None:
    # A user's own network might not be built on the meta device.
    if config.model.kind not in NETWORKS:
        return
    with torch.device("meta"):
        network = build(config.model, config.moe, shape_of(info), config.run.seed, ranks)
    # Weights are made on the host. If they stay there, so do their gradients.
    needed = sum(parameter.nbytes for parameter in network.parameters()) * (2 if device.type == "cpu" else 1)
    if needed > (held := psutil.virtual_memory().total):
        keys = config.model.model_dump(exclude_defaults=True) | config.moe.model_dump(exclude_defaults=True)
        sizes = [f"{key}={keys[name]}" for key in SIZES if (name := key.partition(".")[2]) in keys]
        raise UserError(
            f"a rank's part of the network needs {needed / 1e9:,.0f} GB, and the node has {held / 1e9:,.0f}; "
            f"lower {' or '.join(sizes) or 'its size'}, or spread the experts over more nodes"
        )
