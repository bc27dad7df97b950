"""A training step's FLOPs, counted on the meta device: at any size, with no hardware."""

import math

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from pmoe.data.info import DataInfo
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.config.sections import Config
from pmoe.engine.training.fine_tuning import freeze
from pmoe.engine.training.task import Task, make_task
from pmoe.models.layer import aux_loss
from pmoe.models.networks.build import build


def loss_on_zeros(task: Task, network: nn.Module, info: DataInfo, images: int, device: str) -> Tensor:
    """A forward pass of which only the shapes matter."""
    x = torch.zeros(images, *shape_of(info)[:3], device=device)
    zeros_B = torch.zeros(images, dtype=torch.int64, device=device)
    labels = zeros_B[:, None].repeat(1, len(info.classes)) if info.multi_label else zeros_B
    return task.loss(network, x, task.targets(labels), zeros_B)


def flops_per_image(config: Config, info: DataInfo) -> int:
    """Of forward and backward: in matmuls, attention and convs, the last as if computed directly."""
    images = math.lcm(config.moe.images_per_group, 2)
    try:
        return _count(config, info, images, "meta") // images
    except (RuntimeError, TypeError):
        # A user's own code may read values, which the meta device does not have.
        with sdpa_kernel(SDPBackend.MATH):
            return _count(config, info, images, "cpu") // images


def _count(config: Config, info: DataInfo, images: int, device: str) -> int:
    # Keys that change no result, such as recomputation, add no useful work.
    model = config.model.model_copy(
        update={key: type(config.model).model_fields[key].default for key in config.model.free_on_resume}
    )
    with torch.device(device if model.builds_on_meta else "cpu"):
        network = freeze(build(model, config.moe.balanced(), shape_of(info), config.run.seed), config.train)
    task = make_task(config, info)
    with FlopCounterMode(display=False) as counter:
        loss_B = loss_on_zeros(task, network.to(device), info, images, device)
        (loss_B.sum() + aux_loss(network)).backward()
    return counter.get_total_flops()
