"""The optimizer and its groups of parameters."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from pmoe.engine.config.sections import OptimConfig
from pmoe.models.experts.base import expert_state

ParameterGroup = dict[str, Any]


def parameter_groups(
    network: nn.Module, phase_of: Mapping[nn.Parameter, tuple[int, ...]], weight_decay: float
) -> list[ParameterGroup]:
    """By weight decay, which is for matrices and kernels only, and by the phases that train them."""
    stacked = dict(expert_state(network))
    members: dict[tuple[float, tuple[int, ...]], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            is_matrix = parameter.ndim - (name in stacked) > 1 and not name.endswith(("_embed", "_token"))
            members.setdefault((weight_decay if is_matrix else 0, phase_of[parameter]), []).append(parameter)
    # DeepSpeed would merge groups of the same name.
    return [
        {"name": f"{decay} {phases}", "params": parameters, "weight_decay": decay, "phases": phases}
        for (decay, phases), parameters in members.items()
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
