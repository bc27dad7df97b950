"""Mixture-of-experts layers for any PyTorch model, with sharded experts, and a trainer built on them."""

import importlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import nn

    from pmoe.engine.config.sections import LoggerConfig as LoggerConfig
    from pmoe.engine.config.sections import TaskConfig as TaskConfig
    from pmoe.engine.monitoring.logger import Logger as Logger
    from pmoe.engine.monitoring.logger import RunInfo as RunInfo
    from pmoe.engine.parallel.gradients import clip_grad_norm_ as clip_grad_norm_
    from pmoe.engine.parallel.parallelize import parallelize as parallelize
    from pmoe.engine.parallel.reducer import no_sync as no_sync
    from pmoe.engine.parallel.state_dict import full_state_dict as full_state_dict
    from pmoe.engine.training.classification import Classification as Classification
    from pmoe.engine.training.classification import MultiLabel as MultiLabel
    from pmoe.engine.training.task import Phase as Phase
    from pmoe.engine.training.task import Task as Task
    from pmoe.errors import Stopped as Stopped
    from pmoe.errors import UserError as UserError
    from pmoe.launch.script import train as train
    from pmoe.models.config import MoEConfig as MoEConfig
    from pmoe.models.counter import finish_step as finish_step
    from pmoe.models.layer import MoE as MoE
    from pmoe.models.layer import aux_loss as aux_loss
    from pmoe.models.networks.build import Shape as Shape
    from pmoe.models.networks.config import ModelConfig as ModelConfig
    from pmoe.models.norm import BatchNorm as BatchNorm
    from pmoe.models.plan import Blend as Blend
    from pmoe.models.plan import Slots as Slots
    from pmoe.models.routers.base import Router as Router
    from pmoe.models.routers.expert_choice import ExpertChoice as ExpertChoice
    from pmoe.models.routers.mixture import Mixture as Mixture
    from pmoe.models.routers.soft import Soft as Soft
    from pmoe.models.routers.top_k import TopK as TopK
    from pmoe.models.step import Dropout as Dropout
    from pmoe.models.upcycling import upcycle as upcycle

# Gradients and all-to-alls are in flight together, which without this can deadlock. NCCL reads it only once.
os.environ.setdefault("NCCL_LAUNCH_ORDER_IMPLICIT", "1")

# Each is imported when it is first used, so that the command line starts without torch.
_NAMES = {
    "engine.config.sections": ("TaskConfig", "LoggerConfig"),
    "engine.monitoring.logger": ("Logger", "RunInfo"),
    "engine.parallel.gradients": ("clip_grad_norm_",),
    "engine.parallel.parallelize": ("parallelize",),
    "engine.parallel.reducer": ("no_sync",),
    "engine.parallel.state_dict": ("full_state_dict",),
    "engine.training.classification": ("Classification", "MultiLabel"),
    "engine.training.task": ("Task", "Phase"),
    "errors": ("UserError", "Stopped"),
    "launch.script": ("train",),
    "models.config": ("MoEConfig",),
    "models.counter": ("finish_step",),
    "models.layer": ("MoE", "aux_loss"),
    "models.networks.build": ("Shape",),
    "models.networks.config": ("ModelConfig",),
    "models.norm": ("BatchNorm",),
    "models.plan": ("Slots", "Blend"),
    "models.routers.base": ("Router",),
    "models.routers.expert_choice": ("ExpertChoice",),
    "models.routers.mixture": ("Mixture",),
    "models.routers.soft": ("Soft",),
    "models.routers.top_k": ("TopK",),
    "models.step": ("Dropout",),
    "models.upcycling": ("upcycle",),
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names}
__all__ = ["load", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'pmoe' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"pmoe.{_MODULES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def load(
    path: str | Path, *, best: bool = False, trust_code: bool = False, model: "nn.Module | None" = None
) -> "nn.Module":
    """The network of a run or an export: on the CPU, in fp32 and in evaluation mode.

    A classifier maps normalised images `[B, C, H, W]` to logits. Its `data_info` has the size, mean, std and
    classes.

    Args:
        path: An export, a run folder, or one checkpoint's.
        best: Take a run's best checkpoint on validation.
        trust_code: Import the network, router or task that it names, if they are not pmoe's.
        model: Load the weights into this module, where it is, and import nothing.
    """
    from pmoe.engine.checkpoints.export import open_network

    network, description = open_network(Path(path).expanduser(), best, trust_code, model)
    network.data_info = description.data  # type: ignore[assignment]
    return network
