"""Optimizers of sharded experts: their state says that it is sharded, and some are refused."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pmoe.engine.parallel.state_dict import as_dtensor, local_rows, refuse_foreign_sharding
from pmoe.errors import UserError
from pmoe.models.experts.base import Experts, expert_state

REPLACED = "_pmoe_replaced"
"""Marks a parameter that a model no longer uses."""
_SHARDED: "weakref.WeakSet[Experts]" = weakref.WeakSet()
_HOOKED: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def watch_optimizers_of(model: nn.Module) -> None:
    _SHARDED.update(experts for _, experts in expert_state(model) if experts.context.experts.size > 1)


def _expert_states(optimizer: torch.optim.Optimizer) -> Iterator[tuple[int, nn.Parameter, Experts]]:
    """The optimizer's local experts, each with its number in the optimizer's state dict."""
    owners = {id(p): experts for experts in _SHARDED for p in experts.parameters()}
    for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        if (experts := owners.get(id(parameter))) is not None:
            refuse_foreign_sharding(experts)
            if not isinstance(parameter, DTensor):
                yield number, parameter, experts


def _after_optimizer_state_dict(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for number, _, experts in _expert_states(optimizer):
        if number in saved["state"]:
            saved["state"][number] = {
                name: as_dtensor(experts, value) if _is_by_expert(value) else value
                for name, value in saved["state"][number].items()
            }


def _is_by_expert(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, DTensor) and value.ndim > 0


def _after_optimizer_load(optimizer: torch.optim.Optimizer) -> None:
    for _, parameter, experts in _expert_states(optimizer):
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            if isinstance(value, DTensor) or (_is_by_expert(value) and len(value) != len(parameter)):
                state[name] = local_rows(experts, f"the optimizer's {name}", value)


def _before_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Few optimizers have state to save before their first step, so that is soon enough to meet one."""
    # A wrapper such as Lookahead has no hooks, and the optimizer inside it comes here too.
    if optimizer in _HOOKED or not hasattr(optimizer, "_optimizer_state_dict_post_hooks"):
        return
    if any(hasattr(p, REPLACED) for group in optimizer.param_groups for p in group["params"]):
        raise UserError(
            "FSDP2 has replaced the experts that this optimizer holds; make it after pmoe.parallelize"
        )
    if list(_expert_states(optimizer)):
        # By name, as importing it takes long.
        if any(base.__name__ == "ZeroRedundancyOptimizer" for base in type(optimizer).__mro__):
            raise UserError(
                "ZeroRedundancyOptimizer would copy one rank's experts over the others'; "
                "give the experts an optimizer of their own, or use FSDP2"
            )
        _after_optimizer_load(optimizer)
        optimizer.register_state_dict_post_hook(_after_optimizer_state_dict)
        optimizer.register_load_state_dict_post_hook(_after_optimizer_load)
    _HOOKED.add(optimizer)


register_optimizer_step_pre_hook(_before_optimizer_step)
