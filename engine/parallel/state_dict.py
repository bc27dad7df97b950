"""State dicts in which a rank's experts are known for what they are: a part of a DTensor.

A plain tensor would pass for a replica, and a checkpoint would then keep one rank's experts for all.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate, Shard

from pmoe.engine.parallel.groups import default_device_type, mesh_of
from pmoe.errors import UserError
from pmoe.models.experts.base import ONE_RANKS_STATE, Experts
from pmoe.models.weights import fill


def as_dtensor(experts: Experts, tensor: Tensor) -> DTensor:
    device_type = tensor.device.type if not tensor.is_meta else default_device_type()
    mesh = mesh_of(experts.context, device_type)
    return DTensor.from_local(tensor, mesh, [Replicate(), Shard(0)], run_check=False)


def local_rows(experts: Experts, name: str, value: Tensor) -> Tensor:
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
    refuse_foreign_sharding(experts)
    for name in (prefix + name for name in experts.inits):
        if not isinstance(state[name], DTensor):
            state[name] = as_dtensor(experts, state[name])


def _before_load(experts: Experts, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name in (name for name in experts.inits if prefix + name in state):
        value = state[prefix + name]
        if not isinstance(getattr(experts, name), DTensor):
            state[prefix + name] = local_rows(experts, prefix + name, value)
        elif isinstance(value, DTensor):
            _refuse_another_ranks(experts, prefix + name, value)
        else:
            state[prefix + name] = torch.empty_like(getattr(experts, name))
            fill(state[prefix + name], local_rows(experts, prefix + name, value), are_local_experts=True)


def refuse_foreign_sharding(experts: Experts) -> None:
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
