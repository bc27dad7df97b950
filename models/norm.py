"""BatchNorm over the images of several ranks, on any device. B images, C channels, Y x X the map."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.models.ranks import Peers

EPS = 1e-3
"""Keras's, which the pMoE authors used. It matters: at the start the gated variance is below it."""
MOMENTUM = 0.1


@torch.no_grad()
def track(running_mean: Tensor, running_var: Tensor, mean: Tensor, var: Tensor, count: int) -> None:
    running_mean.lerp_(mean, MOMENTUM)
    running_var.lerp_(var * (count / max(count - 1, 1)), MOMENTUM)


class _Normalise(torch.autograd.Function):
    """BatchNorm with given statistics, and the gradient that it has when they are the batch's own."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, eps: float, peers: Peers
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, var)
        ctx.eps, ctx.peers = eps, peers
        return F.batch_norm(x, mean, var, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, var = ctx.saved_tensors
        inverse_std = (var + ctx.eps).rsqrt()
        _, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, mean, inverse_std, True, ctx.eps, [False, True, True]
        )
        gain = weight * inverse_std
        slope, offset = ctx.peers.mean(torch.stack([grad_weight, grad_bias])) * (-gain / x[:, 0].numel())
        grad_x = F.batch_norm(x, mean, var, slope, offset, eps=ctx.eps).addcmul_(grad, gain[:, None, None])
        return grad_x, grad_weight, grad_bias, None, None, None, None


class BatchNorm(nn.BatchNorm2d):
    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, peers: Peers, eps: float = EPS) -> None:
        super().__init__(channels, eps)
        self.peers = peers
        # Only a cumulative average needs the count, and adding to it costs a launch.
        self.num_batches_tracked = None

    def _load_from_state_dict(self, *args: Any) -> None:
        # The base class would add the count that it misses.
        nn.Module._load_from_state_dict(self, *args)

    def forward(self, x_BCYX: Tensor) -> Tensor:
        if not self.training or self.peers.size == 1:
            return super().forward(x_BCYX)
        mean_C, var_C = self._statistics(x_BCYX.detach())
        track(self.running_mean, self.running_var, mean_C, var_C, x_BCYX[:, 0].numel() * self.peers.size)
        return _Normalise.apply(x_BCYX, self.weight, self.bias, mean_C, var_C, self.eps, self.peers)

    def _statistics(self, x_BCYX: Tensor) -> tuple[Tensor, Tensor]:
        if torch.compiler.is_compiling() or x_BCYX.is_meta:
            var_C, mean_C = torch.var_mean(x_BCYX.float(), (0, 2, 3), correction=0)
        else:
            # Several times faster than `var_mean`, but it has no meta kernel. The buffers set the precision.
            mean_C, var_C = torch.batch_norm_update_stats(
                x_BCYX, self.running_mean.clone(), self.running_var.clone(), 0
            )
        # In fp32 the difference of squares would lose a variance that is small beside its mean.
        mean_C = mean_C.double()
        mean_C, square_C = self.peers.mean(torch.stack([mean_C, var_C + mean_C.square()]))
        return mean_C.to(self.running_mean.dtype), (square_C - mean_C.square()).to(self.running_var.dtype)
