"""Recognising any library's MLP by what it computes: each way to wire its linear layers is tried."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.models.experts.mlp import ACTIVATIONS, Gated
from pmoe.models.ops.fused_mlp import Activation

Affine = tuple[Tensor, Tensor]
"""A weight `[inputs, outputs]` and a bias."""


class Wiring(NamedTuple):
    """How an MLP's linear layers, in the order of their making, become an expert's two."""

    first: tuple[int, ...]
    """Those that are side by side in the expert's first."""
    second: int
    gated: bool = False
    gate_last: bool = False
    activation: Activation = F.gelu
    dropout: float = 0
    output_dropout: float = 0

    def weights(self, linears: Sequence[Any]) -> dict[str, Tensor]:
        w1, b1 = (
            torch.cat(parts, -1) for parts in zip(*(_affine(linears[i]) for i in self.first), strict=True)
        )
        if self.gate_last:
            w1, b1 = (value.roll(len(b1) // 2, -1) for value in (w1, b1))
        w2, b2 = _affine(linears[self.second])
        return {"w1": w1, "b1": b1, "w2": w2, "b2": b2}


class DenseForm(NamedTuple):
    """How the MLP that a layer stands for has its weights in a dense model's state dict."""

    linears: tuple[str, ...] = ("fc1", "fc2")
    """Their names inside the layer's."""
    wiring: Wiring = Wiring((0,), 1)


def is_linear(module: nn.Module) -> bool:
    if isinstance(module, nn.Conv2d):
        return module.kernel_size == module.stride == (1, 1) and module.groups == 1
    return isinstance(module, nn.Linear)


def linears_of(mlp: nn.Module) -> list[Any]:
    return list(filter(is_linear, mlp.modules()))


def _affine(linear: Any) -> Affine:
    weight = linear.weight.detach().flatten(1).T
    return weight, weight.new_zeros(weight.shape[1]) if linear.bias is None else linear.bias.detach()


def _wirings(mlp: nn.Module) -> Iterator[Wiring]:
    # The known ones first, as some of them have a fused form.
    leaves = [module for module in mlp.modules() if not [*module.children(), *module.parameters()]]
    own: list[Any] = [leaf for leaf in leaves if not isinstance(leaf, nn.Dropout | nn.Identity)]
    activations: list[Activation] = [*ACTIVATIONS.values(), torch.sigmoid, *own]
    for *first, second in itertools.permutations(range(len(linears_of(mlp)))):
        for activation in activations:
            for gated, gate_last in ((False, False), (True, False), (True, True)):
                yield Wiring(tuple(first), second, gated, gate_last, activation)


@torch.no_grad()
def recognise(mlp: nn.Module) -> Wiring | None:
    """On a copy with random weights, since the real ones may be zero or on the meta device."""
    linears = linears_of(mlp)
    if len(linears) not in (2, 3) or len([*mlp.parameters()]) != sum(len([*m.parameters()]) for m in linears):
        return None
    probe = copy.deepcopy(mlp).to_empty(device="cpu").double().eval()
    generator = torch.Generator().manual_seed(0)
    for parameter in probe.parameters():
        parameter.uniform_(-1, 1, generator=generator).mul_(3 * parameter[0].numel() ** -0.5)
    linears = linears_of(probe)
    called: list[nn.Module] = []
    for module in (*linears, *(m for m in probe.modules() if isinstance(m, nn.Dropout))):
        module.register_forward_hook(lambda own, *_: called.append(own))
    for width in dict.fromkeys(linear.weight.shape[1] for linear in linears):
        x = torch.randn(2, 2, 2, width, dtype=torch.float64, generator=generator, device="cpu")
        # Some activations differ only far out, as ReLU and ReLU6 do.
        x[1] *= 30
        called.clear()
        try:
            y = probe(x.movedim(-1, 1)).movedim(1, -1) if isinstance(linears[0], nn.Conv2d) else probe(x)
        except (RuntimeError, TypeError, ValueError):
            continue
        for wiring in _wirings(probe):
            # Layers whose sizes do not fit are not wired this way.
            with suppress(RuntimeError, TypeError):
                w1, b1, w2, b2 = wiring.weights(linears).values()
                activation = Gated(wiring.activation) if wiring.gated else wiring.activation
                if torch.allclose(activation(x @ w1 + b1) @ w2 + b2, y, rtol=1e-9, atol=1e-7):
                    return _with_dropout(wiring, called)
    return None


def _with_dropout(wiring: Wiring, called: list[nn.Module]) -> Wiring | None:
    """From the order in which the MLP called its layers. None if it drops anywhere else."""
    last = max(place for place, module in enumerate(called) if is_linear(module))
    before, after = (
        [m.p for m in part if isinstance(m, nn.Dropout) and m.p] for part in (called[:last], called[last:])
    )
    if len(before) > 1 or len(after) > 1 or (before and isinstance(called[0], nn.Dropout)):
        return None
    return wiring._replace(dropout=sum(before), output_dropout=sum(after))
