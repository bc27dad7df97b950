"""Gather, two matmuls, gate and sum for MLP experts, as one op that keeps little and stays in cache.

L experts, M slots an expert, T patches, D input width, H hidden width, O output width.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pmoe.models.ops.permutation import Permutation

Activation = Callable[[Tensor], Tensor]
DERIVATIVES: dict[Activation, Callable[[Tensor, Tensor], Tensor]] = {
    F.gelu: lambda grad, pre: torch.ops.aten.gelu_backward(grad, pre),
    F.relu: lambda grad, pre: torch.ops.aten.threshold_backward(grad, pre, 0),
}
TILE_BYTES = 3 * 2**20
MIN_TILE_SLOTS = 512
"""With fewer, reading the weights again for each tile costs more than the cache saves."""


def _tiles(x_TD: Tensor, gate_LM: Tensor, w1_LDH: Tensor) -> list[tuple[slice, slice]]:
    """Experts and slots. It is one batched operation, which on CPU is cut to the size of the cache."""
    experts, slots = gate_LM.shape
    if not x_TD.is_cpu or torch.compiler.is_compiling():
        return [(slice(0, experts), slice(0, slots))]
    room = max(MIN_TILE_SLOTS, TILE_BYTES // (sum(w1_LDH.shape[1:]) * x_TD.element_size()))
    across, down = max(1, room // slots), math.ceil(slots / max(1, round(slots / room)))
    return [
        (slice(e, e + across), slice(m, m + down))
        for e in range(0, experts, across)
        for m in range(0, slots, down)
    ]


def _accumulate(total: Tensor, left: Tensor, right: Tensor, first: bool) -> None:
    if first:
        torch.bmm(left, right, out=total)
    else:
        total.baddbmm_(left, right)


def _slots(x_TD: Tensor, row_LM: Tensor) -> Tensor:
    return x_TD.index_select(0, row_LM.flatten()).view(*row_LM.shape, -1)


class FusedMlp(torch.autograd.Function):
    """All but the second bias. Backward gathers the slots again, as they are the largest thing to keep."""

    @staticmethod
    def forward(
        ctx: Any,
        x_TD: Tensor,
        gate_LM: Tensor,
        w1_LDH: Tensor,
        b1_LH: Tensor | None,
        w2_LHO: Tensor,
        activation: Activation,
        hidden_tiles: list[Tensor] | None,
        row: Tensor,
        by_row: Tensor,
        start: Tensor,
    ) -> Tensor:
        y_LMO, kept = x_TD.new_empty(*gate_LM.shape, w2_LHO.shape[2]), []
        for tile in _tiles(x_TD, gate_LM, w1_LDH):
            experts = tile[0]
            pre_LMH = torch.bmm(_slots(x_TD, row.view_as(gate_LM)[tile]), w1_LDH[experts])
            if b1_LH is not None:
                pre_LMH += b1_LH[experts, None]
            kept += [pre_LMH, activation(pre_LMH)]
            torch.bmm(kept[-1], w2_LHO[experts], out=y_LMO[tile])
        if hidden_tiles is not None:
            hidden_tiles += kept[1::2]
        # The gate's gradient can be had on either side of the second matmul; the narrower one is cheaper.
        narrow_LMO = y_LMO if w2_LHO.shape[2] < w2_LHO.shape[1] else None
        ctx.save_for_backward(x_TD, gate_LM, w1_LDH, w2_LHO, narrow_LMO, row, by_row, start, *kept)
        ctx.derivative = DERIVATIVES[activation]
        return Permutation(row, by_row, start).add_up(y_LMO.flatten(0, 1), gate_LM.flatten())

    @staticmethod
    def backward(ctx: Any, grad_TO: Tensor) -> tuple[Tensor | None, ...]:
        x_TD, gate_LM, w1_LDH, w2_LHO, y_LMO, row, by_row, start, *kept = ctx.saved_tensors
        grad_TO, row_LM = grad_TO.contiguous(), row.view_as(gate_LM)
        grad_gate, grad_w1 = (value.new_empty(value.shape) for value in (gate_LM, w1_LDH))
        grad_w2 = w2_LHO.new_empty(w2_LHO.shape) if ctx.needs_input_grad[4] else None
        grad_b1 = w1_LDH.new_zeros(w2_LHO.shape[:2]) if ctx.needs_input_grad[3] else None
        grad_LMD = x_TD.new_empty(*gate_LM.shape, x_TD.shape[1]) if ctx.needs_input_grad[0] else None
        for tile, pre_LMH, hidden_LMH in zip(
            _tiles(x_TD, gate_LM, w1_LDH), kept[::2], kept[1::2], strict=True
        ):
            experts, first = tile[0], tile[1].start == 0
            grad_LMO, gate_LM1 = _slots(grad_TO, row_LM[tile]), gate_LM[tile][..., None]
            if y_LMO is not None:
                grad_gate[tile] = (grad_LMO * y_LMO[tile]).sum(2)
                grad_LMH = torch.bmm(grad_LMO.mul_(gate_LM1), w2_LHO[experts].mT)
            else:
                grad_LMH = torch.bmm(grad_LMO, w2_LHO[experts].mT)
                grad_gate[tile] = (grad_LMH * hidden_LMH).sum(2)
                grad_LMH.mul_(gate_LM1)
                hidden_LMH = hidden_LMH if grad_w2 is None else hidden_LMH * gate_LM1
            if grad_w2 is not None:
                _accumulate(grad_w2[experts], hidden_LMH.mT, grad_LMO, first)
            grad_LMH = ctx.derivative(grad_LMH, pre_LMH)
            if grad_b1 is not None:
                grad_b1[experts] += grad_LMH.sum(1)
            _accumulate(grad_w1[experts], _slots(x_TD, row_LM[tile]).mT, grad_LMH, first)
            if grad_LMD is not None:
                torch.bmm(grad_LMH, w1_LDH[experts].mT, out=grad_LMD[tile])
        grad_x = None if grad_LMD is None else Permutation(row, by_row, start).add_up(grad_LMD.flatten(0, 1))
        return grad_x, grad_gate, grad_w1, grad_b1, grad_w2, None, None, None, None, None


class EarlyGradient(torch.autograd.Function):
    """Follows a `FusedMlp` that was given `w2` detached, and makes that weight's gradient ahead of the rest.

    It costs one more gather, and puts half of the experts' bytes on the link three matmuls sooner.
    """

    @staticmethod
    def forward(
        ctx: Any, y_TO: Tensor, w2_LHO: Tensor, gate_LM: Tensor, row: Tensor, w1_LDH: Tensor, *hidden: Tensor
    ) -> Tensor:
        ctx.save_for_backward(gate_LM, row, *hidden)
        ctx.tiles, ctx.shape = _tiles(y_TO, gate_LM, w1_LDH), w2_LHO.shape
        # Not a view, or the caller could not change it in place.
        return y_TO.detach()

    @staticmethod
    def backward(ctx: Any, grad_TO: Tensor) -> tuple[Tensor | None, ...]:
        gate_LM, row, *hidden = ctx.saved_tensors
        grad_TO, grad_w2 = grad_TO.contiguous(), grad_TO.new_empty(ctx.shape)
        for tile, hidden_LMH in zip(ctx.tiles, hidden, strict=True):
            grad_LMO = _slots(grad_TO, row.view_as(gate_LM)[tile]).mul_(gate_LM[tile][..., None])
            _accumulate(grad_w2[tile[0]], hidden_LMH.mT, grad_LMO, tile[1].start == 0)
        return grad_TO, grad_w2, *[None] * (3 + len(hidden))
