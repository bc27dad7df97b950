"""What a training step computes and sends, counted on the meta device: at any size, with no hardware."""

import math
from typing import Any, NamedTuple

import torch
from torch.utils.flop_counter import FlopCounterMode

from pmoe.data.info import DataInfo
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.config.sections import Config
from pmoe.engine.parallel.dispatcher import AllToAllDispatcher
from pmoe.models.context import Dispatcher, ParallelContext
from pmoe.models.experts.base import expert_state
from pmoe.models.networks.build import build


class Costs(NamedTuple):
    """Of one rank's forward and backward pass."""

    flops: int
    """In matmuls, attention and convs, the last as if computed directly."""
    exchange_bytes: int
    dense_bytes: int
    """Of the gradients that all ranks reduce."""
    expert_bytes: int
    """Of the gradients that the holders of the same experts reduce."""


def count(config: Config, info: DataInfo, images: int, expert_ranks: int = 1) -> Costs:
    moe, shape = config.moe, shape_of(info)
    if moe.dropless:
        # Its shapes depend on the data; this is what it costs when balanced.
        moe = moe.model_copy(update={"dropless": False, "capacity_factor": 1.0})
    model = config.model.model_copy(update={"recompute": False})
    exchange = AllToAllDispatcher(expert_ranks, 0, group="") if expert_ranks > 1 else Dispatcher()
    sent = []

    def record(x_R: torch.Tensor, *_: Any, **__: Any) -> int:
        # Autocast ignores meta tensors, so the patches here are never bf16.
        halved = config.train.precision == "bf16" and x_R.is_floating_point()
        sent.append(x_R[1:].nbytes // (1 + halved))
        return 0

    record._get_raw = True  # type: ignore[attr-defined]
    with torch.device("meta"):
        network = build(model, moe, shape, config.run.seed, ParallelContext(exchange))
        x = torch.empty(images, *shape[:3])
    with FlopCounterMode(display=False, custom_mapping={torch.ops.pmoe.send: record}) as counter:
        logits, stats = network.run(x, None)
        (logits.sum() + sum(layer.loss for layer in stats)).backward()
    sharded = dict(expert_state(network))
    sizes = [(name in sharded, p.nbytes) for name, p in network.named_parameters() if p.requires_grad]
    dense, experts = (sum(size for kind, size in sizes if kind == wanted) for wanted in (False, True))
    return Costs(counter.get_total_flops(), sum(sent), dense, experts)


def flops_per_image(config: Config, info: DataInfo) -> int:
    """Forward and backward."""
    images = math.lcm(config.moe.group, 2)
    return count(config, info, images).flops // images
