"""The DeepSpeed engine around a network with sharded experts. All use of its private API is here."""

import logging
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

from pmoe.engine.checkpoints.tensor_shards import TensorShard, shards_of, under
from pmoe.engine.config.layout import micro_batch
from pmoe.engine.config.sections import Config
from pmoe.engine.parallel.buckets import Reducer
from pmoe.engine.parallel.gradients import excess, gradient_norm, sharding_of
from pmoe.engine.training.objective import Objective
from pmoe.engine.training.optimizer import ParameterGroup, create_moments, make_optimizer
from pmoe.errors import UserError
from pmoe.models.context import ParallelContext
from pmoe.models.experts.base import expert_state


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
    """Runs an objective, and updates its network's weights.

    Gradients are averaged as in a user's own loop. At ZeRO 1 and 2 each rank keeps only its partition,
    and DeepSpeed clips and updates that.
    """

    def __init__(
        self,
        objective: Objective,
        groups: list[ParameterGroup],
        config: Config,
        context: ParallelContext,
    ) -> None:
        train, optim, zero = config.train, config.optim, config.parallel.zero
        self.network, self.train, self.optim = objective.network, train, optim
        self.micro_batch = micro_batch(config, context.world.size)
        self.context, self.zero, self.expert_ranks = context, zero, context.experts.size
        self.parameters = {name: p for name, p in self.network.named_parameters() if p.requires_grad}
        self.device = next(iter(self.parameters.values())).device
        self.sharded = dict(expert_state(self.network))
        self.sharding = sharding_of(self.network)
        start_deepspeed(self.device)
        if self.sharded:
            self._mark_experts(objective)
        apart = split_params_into_different_moe_groups_for_optimizer(groups)
        self.optimizer = make_optimizer([group for group in apart if group["params"]], optim)
        self.engine = deepspeed.initialize(
            model=objective, optimizer=self.optimizer, config=self._settings()
        )[0]
        self.engine.enable_backward_allreduce = False
        for hook in self.engine.optimizer._grad_acc_hooks if zero else ():
            hook.remove()
        self.reducer = Reducer(self.network, context, self._keep_own_part if zero else None)
        self.reducer.bf16 = train.precision == "bf16"
        self.hooks = [
            p.register_post_accumulate_grad_hook(self.reducer.ready) for p in self.parameters.values()
        ]
        self.skipped = torch.zeros((), device=self.device)
        """Steps that were not applied: the first whose gradient was not finite, and at ZeRO 0 all later."""
        # Under ZeRO these are of the flat partitions.
        self.moments = create_moments(self.optimizer, optim)

    def _mark_experts(self, objective: nn.Module) -> None:
        marker = _Marker(next(iter(self.sharded.values())).count, self.expert_ranks)
        # ZeRO refuses a model that has the marker, and no experts to train.
        if self.sharded.keys() & self.parameters.keys():
            objective.marker = marker
        deepspeed_groups._create_expert_and_data_parallel(self.expert_ranks)
        parameter: Any
        for name, parameter in self.network.named_parameters():
            if name in self.sharded:
                # Untagged, rank 0's experts would be broadcast to all.
                parameter.allreduce, parameter.group_name = False, marker.expert_group_name

    def _settings(self) -> dict[str, Any]:
        train = self.train
        return {
            "train_micro_batch_size_per_gpu": self.micro_batch,
            "gradient_accumulation_steps": train.accumulate,
            # At stage 0 `step` clips instead, as DeepSpeed would apply a gradient that is not finite.
            "gradient_clipping": self.optim.clip if self.zero else 0,
            "zero_allow_untested_optimizer": True,
            "zero_optimization": {"stage": self.zero},
            "timers": {"throughput": {"enabled": False}},
        }

    def moment_shards(self) -> list[TensorShard]:
        """This rank's part of the optimizer's state."""
        whole = shards_of(self.network, self.parameters, self.context.world.rank, self.context.world.size)
        result = []
        parameter: Any
        for shard, parameter in zip(whole, self.parameters.values(), strict=True):
            owner, span = parameter, slice(None)
            if self.zero:
                if (mapping := parameter._hp_mapping) is None:
                    continue
                (owner,) = self.optimizer.param_groups[mapping.param_group_index]["params"]
                there, me = mapping.hp_fragment_address, self.context.world.rank
                span = slice(there.start, there.start + there.numel)
                shard = shard._replace(
                    start=shard.start + mapping.lp_fragment_address.start, holders=range(me, me + 1)
                )
            for moment in self.moments:
                result += under(
                    moment, [shard._replace(values=self.optimizer.state[owner][moment].view(-1)[span])]
                )
        return result

    def set_steps_done(self, steps: int) -> None:
        train = self.train
        self.engine.global_steps, self.engine.global_samples = steps, steps * train.batch_size
        self.engine.micro_steps = steps * train.accumulate
        for state in self.optimizer.state.values():
            if "step" in state:
                state["step"].fill_(steps)

    def set_learning_rate(self, learning_rate: Tensor, phase: int) -> None:
        for group in self.optimizer.param_groups:
            scaled = learning_rate if group["lr_scale"] == 1 else learning_rate * group["lr_scale"]
            group["lr"] = scaled if phase in group["phases"] else 0

    def forward(self, *inputs: Any) -> Any:
        return self.engine(*inputs)

    def backward(self, loss: Tensor) -> None:
        # Stage 2 holds no whole gradient, even between micro-batches.
        self.reducer.enabled = self.zero == 2 or self.engine.is_gradient_accumulation_boundary()
        if self.zero and self.reducer.enabled:
            partitions = self.engine.optimizer.averaged_gradients
            for number, group in enumerate(self.optimizer.param_groups):
                partitions[number] = partitions.get(number) or [torch.zeros_like(group["params"][0])]
        self.engine.backward(loss)

    def _own_part(self, mapping: Any) -> Tensor:
        """Of one parameter's gradient, in this rank's partition."""
        (partition,) = self.engine.optimizer.averaged_gradients[mapping.param_group_index]
        return partition.narrow(0, mapping.hp_fragment_address.start, mapping.hp_fragment_address.numel)

    def _keep_own_part(self, parameter: Any, average: Tensor) -> None:
        if (mapping := parameter._hp_mapping) is not None:
            there = mapping.lp_fragment_address
            self._own_part(mapping).add_(average.reshape(-1).narrow(0, there.start, there.numel))

    def next_micro_batch(self) -> None:
        self.engine.step()

    def squared_gradient(self, parameters: Iterable[Any]) -> Tensor:
        """This rank's term of the squared gradient norm of some parameters, between backward and step."""
        total = torch.zeros((), device=self.device)
        for parameter in parameters:
            if not parameter.requires_grad:
                continue
            if not self.zero and parameter.grad is not None:
                copies = self.context.world.size // (
                    1 if getattr(parameter, "allreduce", True) else self.expert_ranks
                )
                total += parameter.grad.norm().square() / copies
            elif self.zero and parameter._hp_mapping is not None:
                total += self._own_part(parameter._hp_mapping).norm().square()
        return total

    @record_function("pmoe.optimizer")
    def step(self) -> Tensor:
        """Updates the weights unless the gradient is not finite, and gives its norm before clipping."""
        if self.zero:
            self.engine.step()
            self.skipped += self.engine.optimizer.overflow
            return torch.as_tensor(self.engine.get_global_grad_norm(), device=self.device)
        norm = gradient_norm(self.sharding)
        # A fused optimizer reads these on the device, as it does a GradScaler's, so the host never waits.
        optimizer: Any = self.optimizer
        optimizer.found_inf = (norm * 0 + self.skipped).ne_(0)
        optimizer.grad_scale = excess(norm, self.optim.clip) if self.optim.clip else None
        self.skipped += optimizer.found_inf
        # A fused optimizer can always be recorded, but torch asks for this flag, and warns if it is idle.
        for group in optimizer.param_groups if norm.is_cuda else ():
            group["capturable"] = torch.cuda.is_current_stream_capturing()
        self.engine.step()
        return norm

    def close(self) -> None:
        """Removes the hooks, which would keep the model alive."""
        for hook in self.hooks:
            hook.remove()
        self.engine.destroy()
