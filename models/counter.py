"""How a layer counts optimizer steps in a loop that is not pmoe's."""

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from pmoe import noise
from pmoe.errors import UserError
from pmoe.models.context import ParallelModule
from pmoe.models.routers.base import Router
from pmoe.models.step import Step
from pmoe.models.weights import SelfInitialising

MAX_BATCHES_A_STEP = 1000
# In the order of their making, which is the same on all ranks.
_LAYERS: "weakref.WeakValueDictionary[int, StepCounter]" = weakref.WeakValueDictionary()
_NUMBERS = itertools.count()


class StepCounter(ParallelModule, SelfInitialising):
    """A layer's noise follows from its count of steps and from the image's row in the batch of all ranks.

    Only the optimizer's step moves the count, so activation checkpointing repeats every draw.
    """

    router: Router
    steps: Tensor

    def __init__(self, total_steps: float | None) -> None:
        super().__init__()
        self.total_steps = total_steps
        self.register_buffer("steps", torch.zeros((), dtype=torch.int64))
        self.awaits_step, self.batches, self.weight_version = False, 0, 0
        _LAYERS[next(_NUMBERS)] = self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"awaits_step": False, "batches": 0})
        _LAYERS[next(_NUMBERS)] = self

    def reset_parameters(self) -> None:
        self.steps.zero_()

    def leave_steps_to_trainer(self) -> None:
        """A run keeps one count for all layers, so theirs are no part of its weights."""
        self._non_persistent_buffers_set.add("steps")
        self.total_steps = self.total_steps or float("inf")

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """Weights load with the count or without it."""
        if (name := f"{prefix}steps") not in state and "steps" not in self._non_persistent_buffers_set:
            state[name] = torch.zeros((), dtype=torch.int64) if self.steps.is_meta else self.steps
        elif name in state and "steps" in self._non_persistent_buffers_set:
            self.steps.copy_(state.pop(name))
        super()._load_from_state_dict(state, prefix, *rest)

    def own_step(self, images: int) -> Step:
        if self.total_steps is None and self.router.config.follows_progress:
            raise UserError("this router's noise decays over the run; give its length as total_steps=N")
        rows_B = torch.arange(images, device=self.steps.device) + self.context.world.rank * images
        # Every draw scrambles its seed. Doing that here too would triple the time that Inductor takes to
        # compile.
        seeds_B = (rows_B * 0x2545F491 + self.steps * 0x4F1BBCDD) & noise.MASK
        number = self.steps.float()
        return Step(seeds_B, number, (number / (self.total_steps or float("inf"))).clamp(max=1))

    def begin_batch(self) -> None:
        """Notices an update that no optimizer announced."""
        if not torch.compiler.is_compiling() and not self.router.weight.is_inference():
            if self.batches and self.router.weight._version != self.weight_version:
                self.finish_step()
            self.batches += torch.is_grad_enabled()
            self.weight_version = self.router.weight._version
            config = self.router.config
            needs_steps = self.router.learns_in_steps or config.uniform_steps or config.follows_progress
            if self.batches > MAX_BATCHES_A_STEP and needs_steps:
                raise UserError(
                    "this router changes with the optimizer's steps, "
                    f"and has seen none in {MAX_BATCHES_A_STEP:,} "
                    "batches; call pmoe.finish_step(model) after each"
                )
        self.awaits_step = True

    @torch.no_grad()
    def finish_step(self) -> None:
        self.awaits_step, self.batches = False, 0
        mesh = getattr(self.router.weight, "device_mesh", None)
        if mesh is not None and mesh.size() > self.context.world.size and self.router.learns_in_steps:
            raise UserError(
                "under fully_shard alone each rank's router would balance only its own images; "
                "call pmoe.parallelize(model, mesh) first"
            )
        self.steps += 1
        self.router.after_step()


def finish_step(model: nn.Module) -> None:
    """Tells the MoE layers that the weights were updated, which moves their noise, warm-up and bias on.

    They notice a `torch.optim` step or an update in place by themselves. Call this on all ranks after any
    other kind, such as that of an optimizer which works on copies of the parameters.
    """
    for module in model.modules():
        if isinstance(module, StepCounter) and module.awaits_step:
            module.finish_step()


def _after_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if waiting := [layer for layer in _LAYERS.values() if layer.awaits_step]:
        updated = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for layer in waiting:
            trained = {id(parameter) for parameter in layer.parameters() if parameter.requires_grad}
            if trained & updated or not trained:
                layer.finish_step()


register_optimizer_step_post_hook(_after_optimizer_step)
