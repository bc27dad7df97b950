"""Copying rows to slots and adding slots back to rows: two linear maps, each the other's gradient.

T rows, M slots, D width.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from pmoe.models.ops.exporting import is_exporting


class Permutation(NamedTuple):
    """The row behind each slot, and the slots of each row."""

    row_M: Tensor
    by_row_M: Tensor
    """Slot numbers, sorted by their row."""
    start_T: Tensor
    """Where each row's slots start in `by_row_M`."""

    @staticmethod
    def of(row_M: Tensor, rows: int) -> "Permutation":
        count_T = row_M.new_zeros(rows).scatter_add(0, row_M, torch.ones_like(row_M))
        # An exported graph adds with `scatter_add`, and needs no order.
        by_row_M = row_M if is_exporting() else row_M.int().argsort(stable=True)
        return Permutation(row_M, by_row_M, count_T.cumsum(0) - count_T)

    def permute(self, x_TD: Tensor) -> Tensor:
        """`[M, D]`: each slot's row."""
        if is_exporting():
            return x_TD.index_select(0, self.row_M)
        return _Permute.apply(x_TD, *self)

    def unpermute(self, y_MD: Tensor) -> Tensor:
        """`[T, D]`: the sum of each row's slots."""
        if is_exporting():
            zeros_TD = y_MD.new_zeros(self.start_T.shape[0], y_MD.shape[1])
            return zeros_TD.scatter_add(0, self.row_M[:, None].expand_as(y_MD), y_MD)
        return _Unpermute.apply(y_MD, *self)

    def add_up(self, y_MD: Tensor, weight_M: Tensor | None = None) -> Tensor:
        """`unpermute` with optional weights, and with no gradient."""
        y_MD, weight_M = y_MD.detach().contiguous(), None if weight_M is None else weight_M.detach()
        # Only under the compiler, as Triton needs a C compiler too.
        if y_MD.is_cuda and torch.compiler.is_compiling() and y_MD.dtype != torch.float64:
            from pmoe.models.ops import cuda_add_up

            return cuda_add_up.add_up(y_MD, self.by_row_M, self.start_T, weight_M)
        weights = None if weight_M is None else weight_M.index_select(0, self.by_row_M)
        # Unlike `index_add` this writes each row once, in a fixed order: faster, and repeatable on a GPU.
        return F.embedding_bag(self.by_row_M, y_MD, self.start_T, mode="sum", per_sample_weights=weights)


class _Permute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x_TD: Tensor, row_M: Tensor, by_row_M: Tensor, start_T: Tensor) -> Tensor:
        ctx.save_for_backward(row_M, by_row_M, start_T)
        return x_TD.index_select(0, row_M)

    @staticmethod
    def backward(ctx: Any, grad_MD: Tensor) -> tuple[Tensor | None, ...]:
        return Permutation(*ctx.saved_tensors).unpermute(grad_MD), None, None, None


class _Unpermute(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y_MD: Tensor, row_M: Tensor, by_row_M: Tensor, start_T: Tensor) -> Tensor:
        ctx.save_for_backward(row_M, by_row_M, start_T)
        return Permutation(row_M, by_row_M, start_T).add_up(y_MD)

    @staticmethod
    def backward(ctx: Any, grad_TD: Tensor) -> tuple[Tensor | None, ...]:
        return Permutation(*ctx.saved_tensors).permute(grad_TD.contiguous()), None, None, None
