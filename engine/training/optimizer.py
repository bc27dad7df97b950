"""The optimizer and its groups of parameters."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from pmoe.engine.config.sections import OptimConfig
from pmoe.engine.training.fine_tuning import learning_rate_scales
from pmoe.models.experts.base import expert_state

ParameterGroup = dict[str, Any]


def parameter_groups(
    network: nn.Module, phase_of: Mapping[nn.Parameter, tuple[int, ...]], optim: OptimConfig
) -> list[ParameterGroup]:
    """By weight decay, which is for matrices and kernels only, by learning rate, and by phases."""
    stacked, scales = dict(expert_state(network)), learning_rate_scales(network, optim)
    # timm's networks name their own tables of positions and biases.
    exempt = ["*_embed", "*_token", *getattr(network, "no_weight_decay", list)()]
    members: dict[tuple[float, float, tuple[int, ...]], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            is_matrix = parameter.ndim - (name in stacked) > 1 and not any(
                fnmatchcase(name, each) for each in exempt
            )
            decay = optim.weight_decay if is_matrix else 0
            members.setdefault((decay, scales[parameter], phase_of[parameter]), []).append(parameter)
    # DeepSpeed would merge groups of the same name.
    return [
        {
            "name": f"{decay} {scale} {phases}",
            "params": parameters,
            "weight_decay": decay,
            "lr_scale": scale,
            "phases": phases,
        }
        for (decay, scale, phases), parameters in members.items()
    ]


def make_optimizer(groups: list[ParameterGroup], optim: OptimConfig) -> torch.optim.Optimizer:
    if optim.name == "adamw":
        return torch.optim.AdamW(groups, optim.lr, optim.betas, fused=True)
    return torch.optim.SGD(groups, optim.lr, optim.momentum, fused=True)


def moment_names(optim: OptimConfig) -> list[str]:
    if optim.name == "adamw":
        return ["exp_avg", "exp_avg_sq"]
    return ["momentum_buffer"] if optim.momentum else []


def create_moments(optimizer: torch.optim.Optimizer, optim: OptimConfig) -> list[str]:
    """Gives their names. Torch makes them in the first step, which is too late to restore them."""
    moments = moment_names(optim)
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            state = optimizer.state[parameter]
            state.update({moment: torch.zeros_like(parameter) for moment in moments})
            if optim.name == "adamw":
                state["step"] = torch.zeros((), device=parameter.device)
    return moments
