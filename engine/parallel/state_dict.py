"""State dicts in which a rank's experts are known for what they are: a part of a DTensor.

A plain tensor would pass for a replica, and a checkpoint would then keep one rank's experts for all.
"""

import re
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard
from torch.optim.optimizer import register_optimizer_step_pre_hook

from pmoe.engine.parallel.groups import default_device_type, mesh_of
from pmoe.errors import UserError
from pmoe.models.experts.base import ONE_RANKS_STATE, Experts, expert_state

_SHARDED: "weakref.WeakSet[Experts]" = weakref.WeakSet()
_HOOKED: "weakref.WeakSet[torch.optim.Optimizer]" = weakref.WeakSet()


def _as_dtensor(experts: Experts, tensor: Tensor) -> DTensor:
    device_type = tensor.device.type if not tensor.is_meta else default_device_type()
    mesh = mesh_of(experts.context, device_type)
    return DTensor.from_local(tensor, mesh, [Replicate(), Shard(0)], run_check=False)


def _local_rows(experts: Experts, name: str, value: Tensor) -> Tensor:
    """From all the experts, or from this rank's own part of them."""
    mine = experts.local_experts
    if isinstance(value, DTensor):
        _refuse_another_ranks(experts, name, value)
        return value.to_local()
    if value.shape[:1] != (experts.count,):
        raise UserError(
            f"{name} is {list(value.shape)}, and the layer has {experts.count} experts; "
            "load the pmoe.full_state_dict of a model with as many"
        )
    return value[mine.start : mine.stop].clone()


def _refuse_another_ranks(experts: Experts, name: str, value: DTensor) -> None:
    """A DTensor that was saved with `torch.save` keeps the place of the rank that saved it."""
    mesh, group = value.device_mesh, experts.context.experts
    place = (mesh.get_coordinate() or [None])[-1], mesh.size(-1), len(value)
    if place != (group.rank, group.size, experts.count):
        raise UserError(f"{name} holds the experts of another rank, {ONE_RANKS_STATE}")


def _after_state_dict(experts: Experts, state: dict[str, Any], prefix: str, _: Any) -> None:
    _refuse_foreign_sharding(experts)
    for name in (prefix + name for name in experts.inits):
        if not isinstance(state[name], DTensor):
            state[name] = _as_dtensor(experts, state[name])


def _before_load(experts: Experts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in (name for name in experts.inits if prefix + name in state):
        value = state[prefix + name]
        if not isinstance(getattr(experts, name), DTensor):
            state[prefix + name] = _local_rows(experts, prefix + name, value)
        elif isinstance(value, DTensor):
            _refuse_another_ranks(experts, prefix + name, value)


def _refuse_foreign_sharding(experts: Experts) -> None:
    """FSDP2 takes plain tensors for replicas, so it would mix different ranks' experts."""
    if any(isinstance(p, DTensor) and len(p) != experts.count for p in experts.parameters()):
        raise UserError(
            "fully_shard has taken this rank's experts for a copy of the other ranks'; "
            "build the model again, "
            "and give pmoe.parallelize a DeviceMesh in place of expert_ranks"
        )


def mark_as_sharded(experts: Experts) -> None:
    """From now on its state dict says so."""
    experts.register_state_dict_post_hook(_after_state_dict)
    experts.register_load_state_dict_pre_hook(_before_load)


def watch_optimizers_of(model: nn.Module) -> None:
    _SHARDED.update(experts for _, experts in expert_state(model) if experts.context.experts.size > 1)


def _expert_states(optimizer: torch.optim.Optimizer) -> Iterator[tuple[int, nn.Parameter, Experts]]:
    """The optimizer's local experts, each with its number in the optimizer's state dict."""
    owners = {id(p): experts for experts in _SHARDED for p in experts.parameters()}
    for number, parameter in enumerate(p for group in optimizer.param_groups for p in group["params"]):
        if (experts := owners.get(id(parameter))) is not None:
            _refuse_foreign_sharding(experts)
            if not isinstance(parameter, DTensor):
                yield number, parameter, experts


def _after_optimizer_state_dict(optimizer: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    for number, _, experts in _expert_states(optimizer):
        if number in saved["state"]:
            saved["state"][number] = {
                name: _as_dtensor(experts, value) if _is_by_expert(value) else value
                for name, value in saved["state"][number].items()
            }


def _is_by_expert(value: Any) -> bool:
    return isinstance(value, Tensor) and not isinstance(value, DTensor) and value.ndim > 0


def _after_optimizer_load(optimizer: torch.optim.Optimizer) -> None:
    for _, parameter, experts in _expert_states(optimizer):
        state = optimizer.state.get(parameter, {})
        for name, value in state.items():
            if isinstance(value, DTensor) or (_is_by_expert(value) and len(value) != len(parameter)):
                state[name] = _local_rows(experts, f"the optimizer's {name}", value)


def _before_optimizer_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """An optimizer has no state to save before its first step, so that is soon enough to meet it."""
    if _SHARDED and optimizer not in _HOOKED:
        _after_optimizer_load(optimizer)
        _HOOKED.add(optimizer)
        optimizer.register_state_dict_post_hook(_after_optimizer_state_dict)
        optimizer.register_load_state_dict_post_hook(_after_optimizer_load)


register_optimizer_step_pre_hook(_before_optimizer_step)


@torch.no_grad()
def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """The whole model's state, with all experts, under the names that one process would use.

    Call it on all ranks; each gets a copy on the CPU. It loads, with `load_state_dict`, into the same model
    on any number of ranks. For a model too large for one host, use `torch.distributed.checkpoint`.
    """
    state = {}
    for name, value in model.state_dict().items():
        whole = value.full_tensor() if isinstance(value, DTensor) else value
        # The wrappers of torch.compile and of activation checkpointing are no part of a name.
        name = re.sub(r"\b(_orig_mod|_checkpoint_wrapped_module)\.", "", name)
        state[name] = whole.to("cpu", copy=True) if isinstance(whole, Tensor) else whole
    return state
