"""The DeepSpeed engine around a network with sharded experts. All use of its private API is here."""

import logging
import math
import warnings
from collections.abc import Iterable
from typing import Any

import deepspeed
import torch
from deepspeed.moe.layer import MoE as DeepSpeedMoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.utils import groups as deepspeed_groups
from torch import Tensor, nn
from torch.profiler import record_function

from pmoe.engine.checkpoints.tensor_shards import TensorShard, pieces, under
from pmoe.engine.config.sections import Config
from pmoe.engine.parallel.collectives import TorchGroup
from pmoe.engine.runtime.world import World
from pmoe.errors import UserError
from pmoe.models.context import ParallelContext
from pmoe.models.experts.base import expert_state
from pmoe.models.networks.build import Network

MAX_BUCKET = 50_000_000


class _Marker(DeepSpeedMoE):
    """The engine keeps experts apart only if it finds one of its own layers in the model."""

    def __init__(self, experts: int, expert_ranks: int) -> None:
        nn.Module.__init__(self)
        self.num_experts, self.ep_size, self.num_local_experts = (
            experts,
            expert_ranks,
            experts // expert_ranks,
        )
        self.expert_group_name = f"ep_size_{expert_ranks}"

    def set_deepspeed_parallelism(self, *_: Any) -> None:
        """The groups exist already."""


def start_deepspeed(device: torch.device) -> None:
    """Lets DeepSpeed use the process group that is there."""
    if (chosen := deepspeed.get_accelerator().device_name()) != device.type:
        raise UserError(
            f"DeepSpeed chose {chosen} when it was imported, but this rank is on {device.type}; "
            f"import it after joining the ranks, or set DS_ACCELERATOR={device.type}"
        )
    deepspeed.utils.logger.setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", ".*all_gather_into_tensor.*", FutureWarning)
    # Otherwise it spends a minute compiling an op that only its inference uses.
    deepspeed.ops.__compatible_ops__ = {}
    deepspeed.init_distributed(torch.distributed.get_backend(), auto_mpi_discovery=False, verbose=False)


class Engine:
    """Runs `objective`, a module that holds `network`, and updates the network's weights."""

    def __init__(
        self, objective: nn.Module, network: Network, config: Config, world: World, ranks: ParallelContext
    ) -> None:
        self.network, self.config, self.world = network, config, world
        self.expert_ranks, self.zero = ranks.exchange.size, config.parallel.zero
        self.expert_peers = TorchGroup(world.groups(self.expert_ranks)[0])
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        self.sharded = dict(expert_state(network))
        start_deepspeed(world.device)
        if self.sharded:
            self._mark_experts(objective)
        self.optimizer = self._optimizer()
        self.engine = deepspeed.initialize(
            model=objective, optimizer=self.optimizer, config=self._settings()
        )[0]
        self.engine.allreduce_gradients = record_function("pmoe.gradient_reduction")(
            self.engine.allreduce_gradients
        )
        # Alone at stage 0, it would copy every gradient twice to reduce it with no one.
        self.engine.enable_backward_allreduce = world.size > 1 or self.zero > 0
        if world.size == self.expert_ranks:
            # Likewise for experts that no other rank holds; of their reduction only the mean is left.
            self.engine._reduce_expert_gradients = self._average_expert_gradients
        self._create_moments()

    def _average_expert_gradients(self, by_group: dict[str, list[Tensor]], _: int) -> None:
        for gradients in filter(None, by_group.values()):
            torch._foreach_div_(gradients, self.world.size)

    def _mark_experts(self, objective: nn.Module) -> None:
        marker = objective.marker = _Marker(next(iter(self.sharded.values())).count, self.expert_ranks)
        deepspeed_groups._create_expert_and_data_parallel(self.expert_ranks)
        parameter: Any
        for name, parameter in self.network.named_parameters():
            if name in self.sharded:
                # Untagged, rank 0's experts would be broadcast to all.
                parameter.allreduce, parameter.group_name = False, marker.expert_group_name

    def _optimizer(self) -> torch.optim.Optimizer:
        optim = self.config.optim
        routers = {p for layer in self.network.moe_layers().values() for p in layer.router.parameters()}
        by_kind: dict[tuple[float, bool], list[nn.Parameter]] = {}
        for name, parameter in self.parameters.items():
            is_matrix = parameter.ndim - (name in self.sharded) > 1 and not name.endswith(
                ("_embed", "_token")
            )
            apart = parameter in routers and self.config.train.router_epochs > 0
            by_kind.setdefault((optim.weight_decay * is_matrix, apart), []).append(parameter)
        # DeepSpeed would merge groups of the same name.
        named = [
            {"name": f"{decay} {apart}", "params": members, "weight_decay": decay, "routers": apart}
            for (decay, apart), members in by_kind.items()
        ]
        groups = [g for g in split_params_into_different_moe_groups_for_optimizer(named) if g["params"]]
        if optim.name == "adamw":
            return torch.optim.AdamW(groups, optim.lr, optim.betas, fused=True)
        return torch.optim.SGD(groups, optim.lr, optim.momentum, fused=True)

    def _settings(self) -> dict[str, Any]:
        train = self.config.train
        # The default buckets reserve 1.9 GB, whatever the model. ZeRO needs an even size.
        bucket = min(MAX_BUCKET, sum(p.numel() for p in self.parameters.values()) // 2 * 2 + 1024)
        return {
            "train_batch_size": train.batch_size,
            "gradient_accumulation_steps": train.accumulate,
            # At stage 0 `step` clips instead, as DeepSpeed would apply a gradient that is not finite.
            "gradient_clipping": self.config.optim.clip if self.zero else 0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {
                "stage": self.zero,
                "reduce_bucket_size": bucket,
                "allgather_bucket_size": bucket,
            },
            "timers": {"throughput": {"enabled": False}},
        }

    def _create_moments(self) -> None:
        """Torch makes them in the first step, which is too late to restore them."""
        adam = self.config.optim.name == "adamw"
        self.moments = (
            ["exp_avg", "exp_avg_sq"] if adam else ["momentum_buffer"] * (self.config.optim.momentum > 0)
        )
        # Under ZeRO these are the flat partitions.
        for group in self.optimizer.param_groups:
            for parameter in group["params"]:
                state = self.optimizer.state[parameter]
                state.update({moment: torch.zeros_like(parameter) for moment in self.moments})
                if adam:
                    state["step"] = torch.zeros((), device=parameter.device)

    def moment_shards(self) -> list[TensorShard]:
        """This rank's part of the optimizer's state."""
        whole = pieces(self.network, self.parameters, self.world.rank, self.world.size)
        result = []
        parameter: Any
        for piece, parameter in zip(whole, self.parameters.values(), strict=True):
            owner, span = parameter, slice(None)
            if self.zero:
                if (mapping := parameter._hp_mapping) is None:
                    continue
                (owner,) = self.optimizer.param_groups[mapping.param_group_index]["params"]
                there, me = mapping.hp_fragment_address, self.world.rank
                span = slice(there.start, there.start + there.numel)
                piece = piece._replace(
                    start=piece.start + mapping.lp_fragment_address.start, holders=range(me, me + 1)
                )
            for moment in self.moments:
                result += under(
                    moment, [piece._replace(values=self.optimizer.state[owner][moment].view(-1)[span])]
                )
        return result

    def set_steps_done(self, steps: int) -> None:
        train = self.config.train
        self.engine.global_steps, self.engine.global_samples = steps, steps * train.batch_size
        self.engine.micro_steps = steps * train.accumulate
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(steps)

    def set_rates(self, rate: float, router_rate: float) -> None:
        for group in self.optimizer.param_groups:
            group["lr"] = router_rate if group["routers"] else rate

    def forward(self, *inputs: Any) -> Any:
        return self.engine(*inputs)

    def backward(self, loss: Tensor) -> None:
        self.engine.backward(loss)

    def next_micro_batch(self) -> None:
        self.engine.step()

    def squared_gradient(self, parameters: Iterable[Any]) -> Tensor:
        """This rank's term of the squared gradient norm of some parameters, between backward and step."""
        total = torch.zeros((), device=self.world.device)
        for parameter in parameters:
            if not parameter.requires_grad:
                continue
            if not self.zero and parameter.grad is not None:
                copies = self.world.size // (
                    1 if getattr(parameter, "allreduce", True) else self.expert_ranks
                )
                total += parameter.grad.norm().square() / copies
            elif self.zero and parameter._hp_mapping is not None:
                total += (
                    parameter._hp_mapping.get_lp_grad_fragment(parameter._index_in_param_group)
                    .norm()
                    .square()
                )
        return total

    @record_function("pmoe.optimizer")
    def step(self) -> float:
        """Updates the weights unless the gradient is not finite, and gives its norm before clipping."""
        if self.zero:
            self.engine.step()
            return float(self.engine.get_global_grad_norm())
        dense: list[Tensor] = []
        experts: list[Tensor] = []
        for name, parameter in self.parameters.items():
            if parameter.grad is None:
                # As DeepSpeed's reduction does, so that an unused weight decays alike on every layout.
                parameter.grad = torch.zeros_like(parameter)
            (experts if name in self.sharded and self.expert_ranks > 1 else dense).append(parameter.grad)
        total = nn.utils.get_total_norm(dense, foreach=True)
        if experts:
            theirs = self.expert_peers.sum(nn.utils.get_total_norm(experts, foreach=True).square())
            total = (total.square() + theirs).sqrt()
        norm, clip = float(total), self.config.optim.clip
        if math.isfinite(norm):
            if 0 < clip < norm:
                nn.utils.clip_grads_with_norm_(self.parameters.values(), clip, total, foreach=True)
            self.engine.step()
        return norm

    def close(self) -> None:
        """Removes DeepSpeed's hooks, which would keep the model alive."""
        self.engine.destroy()
