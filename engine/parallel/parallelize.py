"""`pmoe.parallelize`: sharded experts and averaged gradients, for any model in any loop."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from pmoe.engine.parallel.compiling import keep_collectives_in_order
from pmoe.engine.parallel.groups import context_of_mesh, default_device_type, make_context
from pmoe.engine.parallel.late_gradients import schedule_weight_gradients
from pmoe.engine.parallel.optimizer_state import REPLACED
from pmoe.engine.parallel.planning.choice import fastest, inside_a_node, shared_factor
from pmoe.engine.parallel.planning.cost import Update
from pmoe.engine.parallel.planning.workload import on_meta
from pmoe.engine.parallel.reducer import ATTRIBUTE, ModelReducer
from pmoe.engine.parallel.state_dict import mark_as_sharded
from pmoe.errors import UserError
from pmoe.models.config import expert_group_sizes
from pmoe.models.context import set_context
from pmoe.models.experts.base import Experts, expert_state
from pmoe.models.layer import MoE, moe_layers
from pmoe.models.step import Clocked


def parallelize[ModelT: nn.Module](
    model: ModelT,
    expert_ranks: int | DeviceMesh | None = None,
    *,
    example: Any = None,
    bf16_gradients: bool | None = None,
    find_unused_parameters: bool = False,
    mesh: DeviceMesh | None = None,
    **fsdp: Any,
) -> ModelT:
    """Shards the experts over ranks, in place, and makes `backward` average all gradients. Returns the model.

    Call it on all ranks, in place of DDP, after `init_process_group` and with the model on its device. All
    ranks start from rank 0's weights. They must then call the model together, on batches of the same shape,
    each with the mean loss over its own images. A model on the meta device stays there, until your
    `to_empty`.

    Args:
        model: Any module. Its `pmoe.MoE` layers are sharded, and the rest is replicated.
        expert_ranks: How many consecutive ranks share one copy of the experts. Default: with an `example`,
            the fastest that fits in memory; without, the most that stay inside a node.
        example: One rank's batch, as the model's argument, or a tuple or dict of them. Only shapes are read.
        bf16_gradients: Whether fp32 gradients travel as bf16; they are added in fp32. Default: whenever the
            model runs under bf16 autocast.
        find_unused_parameters: Send gradients only after backward. On NCCL, with sharded experts, a model
            needs this if its passes use different parameters.
        mesh: For FSDP2: a mesh of all ranks, replicas by expert ranks. The experts are then also sharded over
            their replicas. Call `fully_shard` on the blocks and the model afterwards.
        **fsdp: With a mesh, the options of `fully_shard` for the experts, such as `mp_policy`.
    """
    if isinstance(expert_ranks, DeviceMesh):
        mesh, expert_ranks = expert_ranks, None
    layers = list(moe_layers(model).values())
    _check(model, layers)
    bf16 = default_device_type() == "cuda" if bf16_gradients is None else bf16_gradients
    choose = partial(_expert_ranks, model, example=example, bf16=bf16)
    if mesh is None:
        if fsdp:
            raise UserError(f"pmoe.parallelize takes {min(fsdp)} only with a mesh, for FSDP2; remove it")
        context = make_context(choose(expert_ranks))
    else:
        mesh = _expert_mesh(mesh, expert_ranks, choose)
        context = context_of_mesh(mesh)
    copy_from_rank_0(model)
    set_context(model, context)
    for layer in layers:
        if mesh is not None:
            _fully_shard(layer.experts, mesh, fsdp)
        if context.experts.size > 1:
            mark_as_sharded(layer.experts)
    setattr(model, ATTRIBUTE, ModelReducer(model, context, bf16_gradients, not find_unused_parameters))
    # FSDP2 reduces a block's gradients as soon as its inputs have theirs.
    if mesh is None:
        schedule_weight_gradients(model)
    if context.experts.size > 1:
        # If DDP is put around it all the same, nothing is lost before the layers refuse to run.
        names = [name for name, _ in expert_state(model)]
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, names)
    keep_collectives_in_order()
    return model


def _check(model: nn.Module, layers: list[MoE]) -> None:
    if not dist.is_initialized():
        raise UserError("pmoe.parallelize needs the ranks; call torch.distributed.init_process_group first")
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        raise UserError(
            "pmoe.parallelize takes the place of DistributedDataParallel; give it the plain model"
        )
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise UserError("pmoe.parallelize must come before fully_shard; call it first, with a DeviceMesh")
    if any(hasattr(m, ATTRIBUTE) for m in model.modules()) or any(
        layer.context.world.size > 1 for layer in layers
    ):
        raise UserError("this model is parallel already; call pmoe.parallelize once, on the whole model")


def _expert_ranks(model: nn.Module, asked: int | None, example: Any, bf16: bool) -> int:
    ranks, experts = dist.get_world_size(), shared_factor(model)
    if asked is None and example is None:
        return inside_a_node(model)
    if asked is None:
        inputs = tree_map_only(Tensor, on_meta, example)
        args, kwargs = ((), inputs) if isinstance(inputs, Mapping) else (inputs, {})
        args = args if isinstance(args, tuple) else (args,)
        device = torch.device(default_device_type())
        return fastest(model, lambda copy: copy.train()(*args, **kwargs), device, bf16, Update())
    # With no experts, the size only shapes a mesh.
    if asked not in (possible := expert_group_sizes(experts or ranks, ranks)):
        raise UserError(
            f"expert_ranks={asked} must divide the {ranks} ranks and the {experts} experts; "
            f"use one of {possible}"
        )
    return asked


def _expert_mesh(
    mesh: DeviceMesh, expert_ranks: int | None, choose: Callable[[int | None], int]
) -> DeviceMesh:
    """With two named axes. One with a single axis is folded."""
    if mesh.ndim > 2 or mesh.mesh.flatten().tolist() != list(range(dist.get_world_size())):
        raise UserError(
            "pmoe.parallelize needs a mesh of all ranks in order; use init_device_mesh(device, (replicas, "
            "expert_ranks))"
        )
    if mesh.ndim == 2 and expert_ranks not in (None, mesh.size(1)):
        raise UserError(f"expert_ranks={expert_ranks}, but the mesh has {mesh.size(1)}; give only the mesh")
    size = choose(mesh.size(1) if mesh.ndim == 2 else expert_ranks)
    if mesh.ndim == 2 and mesh.mesh_dim_names:
        return mesh
    return init_device_mesh(
        mesh.device_type, (mesh.size() // size, size), mesh_dim_names=("replicas", "experts")
    )


@torch.no_grad()
def copy_from_rank_0(model: nn.Module) -> None:
    """Weights, buffers, and what decides the noise and the first weights of a model on the meta device."""
    noisy = [module for module in model.modules() if isinstance(module, Clocked)]
    experts = [module for module in model.modules() if isinstance(module, Experts)]
    tensors = [*model.parameters(), *model.buffers()]
    shapes = [(tuple(tensor.shape), tensor.dtype, tensor.is_meta) for tensor in tensors]
    first: list[Any] = [shapes, [module.salt for module in noisy], [module.inits for module in experts]]
    dist.broadcast_object_list(first, 0)
    differs = torch.tensor(int(shapes != first[0]), device=default_device_type())
    dist.all_reduce(differs)
    if differs:
        raise UserError(
            "the ranks have built different models, or only some on the meta device; build them alike"
        )
    for module, salt in zip(noisy, first[1], strict=True):
        module.salt = salt
    for owner, inits in zip(experts, first[2], strict=True):
        owner.inits = inits
    for tensor in (tensor for tensor in tensors if not tensor.is_meta):
        sent = tensor.detach().to(tensor.device if tensor.is_cuda else default_device_type()).contiguous()
        dist.broadcast(sent, 0)
        tensor.copy_(sent)


def _fully_shard(experts: Experts, mesh: DeviceMesh, options: dict[str, Any]) -> None:
    """The `fully_shard` of a module around them then leaves them alone."""
    assert mesh.mesh_dim_names
    replicas, group = (mesh[name] for name in mesh.mesh_dim_names)
    for name, parameter in list(experts.named_parameters()):
        whole = DTensor.from_local(parameter.detach(), group, [Shard(0)], run_check=False)
        experts.register_parameter(name, nn.Parameter(whole, parameter.requires_grad))
        setattr(parameter, REPLACED, True)

    def along(parameter: nn.Parameter) -> Shard:
        """A rank may have fewer experts than replicas, so another dimension is cut where one can be."""
        return Shard(
            next((d for d in range(1, parameter.ndim) if parameter.shape[d] % replicas.size() == 0), 0)
        )

    experts.register_forward_hook(_own_copy)
    options = {"shard_placement_fn": along, **options}
    fully_shard(experts, mesh=replicas, **options)


def _own_copy(experts: nn.Module, inputs: Any, y: Tensor) -> Tensor:
    """FSDP2 hooks the output for backward, and a change in place would drop the hook of a view."""
    return y.clone()
