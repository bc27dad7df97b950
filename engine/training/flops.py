"""What a training step computes and sends, counted on the meta device: at any size, with no hardware."""

import math
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pmoe.data.info import DataInfo
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.config.sections import Config
from pmoe.engine.parallel.dispatcher import AllToAllDispatcher
from pmoe.engine.training.task import make_task
from pmoe.errors import UserError
from pmoe.models.context import Dispatcher, ParallelContext
from pmoe.models.experts.base import expert_state
from pmoe.models.layer import aux_loss
from pmoe.models.networks.build import build


class Costs(NamedTuple):
    """Of one rank's forward and backward pass."""

    flops: int
    """In matmuls, attention and convs, the last as if computed directly."""
    all_to_all_bytes: int
    dense_bytes: int
    """Of the gradients that all ranks reduce."""
    expert_bytes: int
    """Of the gradients that the holders of the same experts reduce."""


def count(config: Config, info: DataInfo, images: int, expert_ranks: int = 1) -> Costs:
    try:
        return _count(config, info, images, expert_ranks, "meta")
    except (RuntimeError, TypeError):
        # A user's own code may read values, which the meta device does not have.
        if expert_ranks > 1:
            raise UserError(
                "a projection needs a network that runs on the meta device; use --expert-ranks 1"
            ) from None
        with sdpa_kernel(SDPBackend.MATH):
            return _count(config, info, images, 1, "cpu")


def _count(config: Config, info: DataInfo, images: int, expert_ranks: int, device: str) -> Costs:
    # Keys that change no result, such as recomputation, add no useful work.
    model = config.model.model_copy(
        update={key: type(config.model).model_fields[key].default for key in config.model.free_on_resume}
    )
    dispatcher = AllToAllDispatcher(expert_ranks, 0, group="") if expert_ranks > 1 else Dispatcher()
    sent = []

    def record(x_R: torch.Tensor, *_: Any, **__: Any) -> int:
        # Autocast ignores meta tensors, so the patches here are never bf16.
        halved = config.train.precision == "bf16" and x_R.is_floating_point()
        sent.append(x_R[1:].nbytes // (1 + halved))
        return 0

    record._get_raw = True  # type: ignore[attr-defined]
    with torch.device(device if model.builds_on_meta else "cpu"):
        network = build(
            model, config.moe.balanced(), shape_of(info), config.run.seed, ParallelContext(dispatcher)
        )
    task, x = make_task(config, info), torch.zeros(images, *shape_of(info)[:3], device=device)
    zeros_B = torch.zeros(images, dtype=torch.int64, device=device)
    with FlopCounterMode(display=False, custom_mapping={torch.ops.pmoe.send: record}) as counter:
        loss_B = task.loss(network.to(device), x, task.targets(zeros_B), zeros_B)
        (loss_B.sum() + aux_loss(network)).backward()
    sharded = dict(expert_state(network))
    sizes = [(name in sharded, p.nbytes) for name, p in network.named_parameters() if p.requires_grad]
    dense, experts = (sum(size for kind, size in sizes if kind == wanted) for wanted in (False, True))
    return Costs(counter.get_total_flops(), sum(sent), dense, experts)


def flops_per_image(config: Config, info: DataInfo) -> int:
    """Forward and backward."""
    images = math.lcm(config.moe.images_per_group, 2)
    return count(config, info, images).flops // images
