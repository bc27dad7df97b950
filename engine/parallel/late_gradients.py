"""Dense layers' weight gradients, computed while backward waits for an all-to-all. Lancet, Jiang et al. 2024.

Backward needs only the gradient of a layer's input to go on. So the weights' get a node of their own, and
since autograd runs the ready node with the highest sequence number, that number says when.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.models.layer import MoE, moe_layers
from pmoe.models.precision import for_matmul

_last_wait: list[int] = []
"""The sequence number at which backward has started the latest MoE layer's transfers, and would wait."""


def mark_wait(ticket: Tensor) -> None:
    """For a dispatcher, between the last transfer that it starts and the waits for its results."""
    if not torch.compiler.is_compiling() and ticket.requires_grad:
        # A node that is made and dropped leaves its number free.
        node: Any = ticket.view_as(ticket).grad_fn
        _last_wait[:] = [node._sequence_nr()]


class _WeightGradient(torch.autograd.Function):
    """Gives a stand-in for the layer's output, by which the output's gradient arrives."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor | None, inputs: list[Tensor]) -> Tensor:
        # In a list autograd does not see the input, whose own gradient would otherwise wait for this node.
        (x,) = inputs
        ctx.save_for_backward(x)
        return x.new_empty(()).expand(*x.shape[:-1], len(weight))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        grad, x = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
        return grad.T @ x, grad.sum(0) if ctx.needs_input_grad[1] else None, None


class _InputGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, stand_in: Tensor) -> Tensor:
        ctx.save_for_backward(weight)
        # Not a view, or the caller could not change it in place.
        return F.linear(x, weight, bias).detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (weight,) = ctx.saved_tensors
        return grad @ weight if ctx.needs_input_grad[0] else None, None, None, grad


class LateLinear(nn.Linear):
    """`nn.Linear`, whose weights get their gradients during the all-to-all of the MoE layer before it."""

    def forward(self, x: Tensor) -> Tensor:
        trains = self.training and torch.is_grad_enabled() and self.weight.requires_grad
        if torch.compiler.is_compiling() or not trains:
            return super().forward(x)
        x, weight = for_matmul(x), for_matmul(self.weight)
        bias = None if self.bias is None else for_matmul(self.bias)
        stand_in = _WeightGradient.apply(weight, bias, [x])
        for number in _last_wait:
            stand_in.grad_fn._set_sequence_nr(number)
        return _InputGradient.apply(x, weight, bias, stand_in)


def schedule_weight_gradients(model: nn.Module) -> None:
    """Hurries those of the last experts, and delays those of plain linear layers after sharded ones."""
    for layer in list(moe_layers(model).values())[-1:]:
        layer.experts.is_awaited = layer.context.replicas.size > 1
    after_transfer = False
    for module in model.modules():
        after_transfer |= isinstance(module, MoE) and module.context.dispatcher.size > 1
        if after_transfer and type(module) is nn.Linear:
            module.__class__ = LateLinear
