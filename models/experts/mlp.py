"""Two-layer experts whose gated outputs are summed.

E experts, L of them on this rank, G routing groups, S patches a group, C slots an expert and group,
M = G x C, T = G x S, D input width, H hidden width, O output width.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.models.experts.base import Experts
from pmoe.models.plan import Plan, Slots
from pmoe.models.precision import for_matmul
from pmoe.models.ranks import ONE_RANK, Ranks
from pmoe.models.rows import Rows
from pmoe.models.step import Dropout

Activation = Callable[[Tensor], Tensor]


def linear(inputs: int, outputs: int) -> nn.Linear:
    """A dense layer that starts as an expert's does."""
    layer = nn.Linear(inputs, outputs)
    nn.init.normal_(layer.weight, std=inputs**-0.5)
    nn.init.zeros_(layer.bias)
    return layer


class Mlp(nn.Module):
    """One expert as a plain module: the dense twin, and the shared expert."""

    def __init__(
        self, width: int, hidden: int, outputs: int, activation: Activation = F.gelu, dropout: float = 0
    ) -> None:
        super().__init__()
        self.fc1, self.fc2 = linear(width, hidden), linear(hidden, outputs)
        self.activation, self.dropout = activation, Dropout(dropout)

    def forward(self, x: Tensor, keys_B: Tensor | None = None) -> Tensor:
        return self.fc2(self.dropout(self.activation(self.fc1(x)), keys_B))


class _GatheredMatmul(torch.autograd.Function):
    """Gathers again in backward: the slots are the largest tensor that the layer would otherwise keep."""

    @staticmethod
    def forward(
        ctx: Any, x_TD: Tensor, weight_LDH: Tensor, row: Tensor, by_row: Tensor, start: Tensor
    ) -> Tensor:
        ctx.save_for_backward(x_TD, weight_LDH, row, by_row, start)
        return torch.bmm(x_TD.index_select(0, row).unflatten(0, (len(weight_LDH), -1)), weight_LDH)

    @staticmethod
    def backward(ctx: Any, grad_LMH: Tensor) -> tuple[Tensor | None, ...]:
        x_TD, weight_LDH, *indices = ctx.saved_tensors
        rows, grad_x, grad_weight = Rows(*indices), None, None
        if ctx.needs_input_grad[1]:
            grad_weight = torch.bmm(rows.spread(x_TD).unflatten(0, (len(weight_LDH), -1)).mT, grad_LMH)
        if ctx.needs_input_grad[0]:
            grad_x = rows.collect(torch.bmm(grad_LMH, weight_LDH.mT).flatten(0, 1))
        return grad_x, grad_weight, None, None, None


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
        ranks: Ranks = ONE_RANK,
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
        self.activation, self.dropout, self.needs_keys = activation, Dropout(dropout), dropout > 0

    def plain(self) -> Mlp:
        return Mlp(self.width, self.hidden, self.outputs, self.activation, self.dropout.rate)

    def _activate(self, pre_LMH: Tensor, keys_LGC: Tensor | None) -> Tensor:
        if self.b1 is not None:
            pre_LMH = pre_LMH.add_(for_matmul(self.b1)[:, None])
        return self.dropout(self.activation(pre_LMH), None if keys_LGC is None else keys_LGC.flatten(1))

    def _project(self, hidden_LMH: Tensor) -> Tensor:
        y_LMO = torch.bmm(hidden_LMH, self.w2)
        return y_LMO if self.b2 is None else y_LMO.add_(for_matmul(self.b2)[:, None])

    def dispatch(self, x_GSD: Tensor, plan: Plan) -> list[Tensor]:
        if isinstance(plan, Slots) and plan.keys_EGC is not None:
            return [plan.dispatch(x_GSD), plan.keys_EGC]
        return [plan.dispatch(x_GSD)]

    def forward(self, patches: int, x_LGCD: Tensor, keys_LGC: Tensor | None = None) -> Tensor:
        hidden_LMH = self._activate(torch.bmm(x_LGCD.flatten(1, 2), self.w1), keys_LGC)
        return self._project(hidden_LMH).unflatten(1, x_LGCD.shape[1:3])

    def combine(self, y: Tensor, plan: Plan, patches: int) -> Tensor:
        return plan.combine(y, patches)

    def serve(self, x_GSD: Tensor, plan: Plan) -> Tensor:
        if not isinstance(plan, Slots) or torch.compiler.is_exporting():
            return super().serve(x_GSD, plan)
        patches = x_GSD.shape[1]
        rows = plan.rows(patches)
        pre_LMH = _GatheredMatmul.apply(x_GSD.flatten(0, 1), for_matmul(self.w1), *rows)
        hidden_LMH = self._activate(pre_LMH, plan.keys_EGC)
        gate_LGC = plan.gate_EGC.to(hidden_LMH.dtype)
        gate_LM1 = gate_LGC.flatten(1)[..., None]
        # The second layer is linear, so the gate may scale whichever side of it is narrower.
        if self.outputs <= self.hidden:
            y_TO = rows.collect((self._project(hidden_LMH) * gate_LM1).flatten(0, 1))
        else:
            y_TO = rows.collect(torch.bmm(hidden_LMH * gate_LM1, self.w2).flatten(0, 1))
            if self.b2 is not None:
                y_TO = y_TO + plan.per_patch(gate_LGC, patches).flatten(1).T @ self.b2
        return y_TO.unflatten(0, (-1, patches))
