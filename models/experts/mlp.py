"""Two-layer experts whose gated outputs are summed.

E experts, L of them on this rank, G routing groups, S patches a group, C slots an expert and group,
M = G x C, T = G x S, D input width, H hidden width, O output width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.models.context import SINGLE_PROCESS, ParallelContext
from pmoe.models.experts.base import Experts
from pmoe.models.ops.fused_mlp import DERIVATIVES, Activation, FusedMlp
from pmoe.models.plan import Plan, Slots
from pmoe.models.precision import for_matmul
from pmoe.models.step import Dropout


def gelu_tanh(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


ACTIVATIONS: dict[str, Activation] = {
    "gelu": F.gelu,
    "gelu_tanh": gelu_tanh,
    "quick_gelu": quick_gelu,
    "relu": F.relu,
    "silu": F.silu,
}


def linear(inputs: int, outputs: int) -> nn.Linear:
    """A dense layer that starts as an expert's does."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    nn.init.zeros_(layer.bias)
    return layer


class Mlp(nn.Module):
    """One expert as a plain module: the dense baseline, and the shared expert."""

    def __init__(
        self, width: int, hidden: int, outputs: int, activation: Activation = F.gelu, dropout: float = 0
    ) -> None:
        super().__init__()
        self.fc1, self.fc2 = linear(width, hidden), linear(hidden, outputs)
        self.activation, self.dropout = activation, Dropout(dropout)

    def forward(self, x: Tensor, seeds_B: Tensor | None = None) -> Tensor:
        return self.fc2(self.dropout(self.activation(self.fc1(x)), seeds_B))


def _affine(x_LMD: Tensor, weight_LDH: Tensor, bias_LH: Tensor | None) -> Tensor:
    y_LMH = torch.bmm(x_LMD, weight_LDH)
    return y_LMH if bias_LH is None else y_LMH.add_(for_matmul(bias_LH)[:, None])


class MlpExperts(Experts):
    """Weights are stored as `[L, inputs, outputs]`: the transpose of `nn.Linear`'s."""

    additive = True

    def __init__(
        self,
        count: int,
        width: int,
        hidden: int,
        outputs: int | None = None,
        *,
        ranks: ParallelContext = SINGLE_PROCESS,
        activation: Activation = F.gelu,
        dropout: float = 0,
        bias: bool = True,
    ) -> None:
        super().__init__(count, width, ranks)
        self.hidden, self.outputs = hidden, outputs or width
        self.w1 = self.normal(width, hidden, std=width**-0.5)
        self.w2 = self.normal(hidden, self.outputs, std=hidden**-0.5)
        self.b1 = nn.Parameter(torch.zeros(len(self.held), hidden)) if bias else None
        self.b2 = nn.Parameter(torch.zeros(len(self.held), self.outputs)) if bias else None
        self.activation, self.dropout, self.needs_seeds = activation, Dropout(dropout), dropout > 0

    def plain(self) -> Mlp:
        return Mlp(self.width, self.hidden, self.outputs, self.activation, self.dropout.rate)

    def dispatch(self, x_GSD: Tensor, plan: Plan) -> list[Tensor]:
        if isinstance(plan, Slots) and plan.seeds_EGC is not None:
            return [plan.dispatch(x_GSD), plan.seeds_EGC]
        return [plan.dispatch(x_GSD)]

    def forward(self, patches: int, x_LGCD: Tensor, seeds_LGC: Tensor | None = None) -> Tensor:
        hidden_LMH = self.activation(_affine(x_LGCD.flatten(1, 2), self.w1, self.b1))
        hidden_LMH = self.dropout(hidden_LMH, None if seeds_LGC is None else seeds_LGC.flatten(1))
        return _affine(hidden_LMH, self.w2, self.b2).unflatten(1, x_LGCD.shape[1:3])

    def combine(self, y: Tensor, plan: Plan, patches: int) -> Tensor:
        return plan.combine(y, patches)

    def serve(self, x_GSD: Tensor, plan: Plan) -> Tensor:
        # Evaluation with gradients is how Hessians are taken, and the fused op has no second derivative.
        plain = torch.compiler.is_exporting() or (torch.is_grad_enabled() and not self.training)
        if plain or not isinstance(plan, Slots) or self.dropout.active or self.activation not in DERIVATIVES:
            return super().serve(x_GSD, plan)
        patches, gate_LGC = x_GSD.shape[1], plan.gate_EGC.to(x_GSD.dtype)
        weights = [None if value is None else for_matmul(value) for value in (self.w1, self.b1, self.w2)]
        y_TO = FusedMlp.apply(
            x_GSD.flatten(0, 1), gate_LGC.flatten(1), *weights, self.activation, *plan.permutation(patches)
        )
        if self.b2 is not None:
            y_TO = torch.addmm(y_TO, plan.per_patch(gate_LGC, patches).flatten(1).T, self.b2)
        return y_TO.unflatten(0, (-1, patches))
