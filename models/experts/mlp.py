"""Two-layer experts whose gated outputs are summed.

E experts, L of them on this rank, G routing groups, S patches a group, C slots an expert and group,
M = G x C, T = G x S, D input width, H hidden width, O output width.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe import noise
from pmoe.models.experts.base import Experts, Init
from pmoe.models.ops.exporting import is_exporting
from pmoe.models.ops.fused_mlp import DERIVATIVES, Activation, EarlyGradient, FusedMlp
from pmoe.models.plan import Plan, Slots, split_evenly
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


class Gated(nn.Module):
    """The activation of the first half of the features, times the second half: SwiGLU, with `silu`."""

    def __init__(self, activation: Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        gate, value = x.chunk(2, -1)
        return self.activation(gate) * value


def _first_outputs(hidden: int, activation: Activation) -> int:
    return 2 * hidden if isinstance(activation, Gated) else hidden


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
        self.fc1, self.fc2 = linear(width, _first_outputs(hidden, activation)), linear(hidden, outputs)
        self.activation, self.dropout = activation, Dropout(dropout)

    def forward(self, x: Tensor, seeds_B: Tensor | None = None) -> Tensor:
        return self.fc2(self.dropout(self.activation(self.fc1(x)), seeds_B))


def _affine(x_LMD: Tensor, weight_LDH: Tensor, bias_LH: Tensor | None) -> Tensor:
    y_LMH = torch.bmm(x_LMD, weight_LDH)
    return y_LMH if bias_LH is None else y_LMH.add_(bias_LH[:, None])


class MlpExperts(Experts):
    """Weights are stored as `[L, inputs, outputs]`: the transpose of `nn.Linear`'s."""

    additive = True
    w1: Tensor
    w2: Tensor

    def __init__(
        self,
        count: int,
        width: int,
        hidden: int,
        outputs: int | None = None,
        *,
        activation: Activation = F.gelu,
        dropout: float = 0,
        bias: bool = True,
    ) -> None:
        super().__init__(count, width)
        self.hidden, self.outputs = hidden, outputs or width
        self.add("w1", (width, _first_outputs(hidden, activation)), Init.normal(width**-0.5))
        self.add("w2", (hidden, self.outputs), Init.normal(hidden**-0.5))
        if bias:
            self.add("b1", (_first_outputs(hidden, activation),), Init())
            self.add("b2", (self.outputs,), Init())
        else:
            self.b1 = self.b2 = None
        self.activation, self.dropout, self.needs_seeds = activation, Dropout(dropout), dropout > 0

    def extra_repr(self) -> str:
        return f"{len(self.local_experts)} of {self.count}, {self.width} -> {self.hidden} -> {self.outputs}"

    def start_as_xavier(self) -> None:
        """With the variance of Xavier's weights."""
        for name in ("w1", "w2"):
            shape, init = self.inits[name]
            self.inits[name] = shape, init._replace(std=(2 / sum(shape)) ** 0.5)
        self.reset_parameters()

    def plain(self) -> Mlp:
        return Mlp(self.width, self.hidden, self.outputs, self.activation, self.dropout.rate)

    @torch.no_grad()
    def redraw(self, share: float) -> None:
        """Drop-Upcycling (Nakamura et al. 2025), which sets copies apart.

        Each expert draws a share of its hidden units anew, with the mean and std of the weights that go.
        """
        if not (count := round(share * self.hidden)) or self.w1.is_meta:
            return
        for row, expert in enumerate(self.local_experts):
            generator = torch.Generator().manual_seed(noise.fold(self.inits["w1"][1].salt, expert, count))
            units = torch.randperm(self.hidden, generator=generator, device="cpu")[:count]
            first = [self.w1[row].T, *([] if self.b1 is None else [self.b1[row]])]
            for by_unit in (*(part for each in first for part in each.split(self.hidden)), self.w2[row]):
                old = by_unit[units]
                new = torch.randn(old.shape, generator=generator, device="cpu").to(old)
                by_unit[units] = old.mean() + new * old.std(correction=0)

    def _weights(self, like: Tensor) -> list[Any]:
        return [
            w if w is None else self.usable(w).to(like.dtype) for w in (self.w1, self.b1, self.w2, self.b2)
        ]

    def dispatch(self, x_GSD: Tensor, plan: Plan) -> list[Tensor]:
        return [plan.dispatch(x_GSD)] if plan.seeds_EGC is None else [plan.dispatch(x_GSD), plan.seeds_EGC]

    def compute(self, patches: int, *inputs: Tensor) -> Tensor:
        return self._compute(self._weights(inputs[0]), patches, *inputs)

    def compute_in_parts(self, parts: int, like: Tensor) -> list[Callable[..., Tensor]]:
        splits = [[None] * parts if w is None else split_evenly(w, parts) for w in self._weights(like)]
        return [partial(self._compute, weights) for weights in zip(*splits, strict=True)]

    def _compute(self, weights: Sequence[Any], patches: int, x_LGCD: Tensor, *seeds_LGC: Tensor) -> Tensor:
        w1, b1, w2, b2 = weights
        hidden_LMH = self.activation(_affine(x_LGCD.flatten(1, 2), w1, b1))
        if seeds_LGC:
            hidden_LMH = self.dropout(hidden_LMH, seeds_LGC[0].flatten(1))
        return _affine(hidden_LMH, w2, b2).unflatten(1, x_LGCD.shape[1:3])

    def combine(self, y: Tensor, plan: Plan, patches: int) -> Tensor:
        return plan.combine(y, patches)

    def serve(self, x_GSD: Tensor, plan: Plan) -> Tensor:
        # Evaluation with gradients is how Hessians are taken, and the fused op has no second derivative.
        plain = is_exporting() or (torch.is_grad_enabled() and not self.training)
        fusable = not isinstance(self.activation, nn.Module) and self.activation in DERIVATIVES
        if plain or not fusable or not isinstance(plan, Slots) or self.dropout.active:
            return super().serve(x_GSD, plan)
        patches, gate_LGC = x_GSD.shape[1], plan.gate_EGC.to(x_GSD.dtype)
        (w1, b1, w2, b2), permutation = self._weights(x_GSD), plan.permutation(patches)
        inputs = x_GSD.flatten(0, 1), gate_LGC.flatten(1), w1, b1
        if self.is_awaited and w2.requires_grad and not torch.compiler.is_compiling():
            hidden: list[Tensor] = []
            y_TO = FusedMlp.apply(*inputs, w2.detach(), self.activation, hidden, *permutation)
            constants = gate_LGC.flatten(1).detach(), permutation.row_M, w1.detach(), *hidden
            y_TO = EarlyGradient.apply(y_TO, self.usable(self.w2), *constants)
        else:
            y_TO = FusedMlp.apply(*inputs, w2, self.activation, None, *permutation)
        if b2 is not None:
            y_TO = torch.addmm(y_TO, plan.per_patch(gate_LGC, patches).flatten(1).T, b2)
        return y_TO.unflatten(0, (-1, patches))
