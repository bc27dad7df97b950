"""BatchNorm over the images of several ranks, on any device. B images, C channels, Y x X the map."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.models.context import SINGLE_PROCESS, Group, ParallelModule, weighted

EPS = 1e-3
"""Keras's, which the pMoE authors used. It matters: at the start the gated variance is below it."""
MOMENTUM = 0.1


@torch.no_grad()
def track(
    running_mean: Tensor,
    running_var: Tensor,
    mean: Tensor,
    var: Tensor,
    count: float,
    momentum: float = MOMENTUM,
) -> None:
    running_mean.lerp_(mean, momentum)
    running_var.lerp_(var * (count / max(count - 1, 1)), momentum)


class _Normalise(torch.autograd.Function):
    """BatchNorm with given statistics, and the gradient that it has when they are the batch's own."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        mean: Tensor,
        var: Tensor,
        eps: float,
        group: Group,
        image_weights: Tensor | None,
    ) -> Tensor:
        ctx.save_for_backward(x, weight, mean, var, image_weights)
        ctx.eps, ctx.group = eps, group
        return F.batch_norm(x, mean, var, weight, bias, eps=eps)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, var, image_weights = ctx.saved_tensors
        inverse_std = (var + ctx.eps).rsqrt()
        alone = ctx.group.size == 1
        grad_x, grad_weight, grad_bias = torch.ops.aten.native_batch_norm_backward(
            grad, x, weight, None, None, mean, inverse_std, True, ctx.eps, [alone, True, True]
        )
        if not alone:
            gain = weight * inverse_std
            slope, offset = ctx.group.mean(torch.stack([grad_weight, grad_bias])) * (-gain / x[:, 0].numel())
            through_statistics = weighted(
                F.batch_norm(x, mean, var, slope, offset, eps=ctx.eps), image_weights
            )
            grad_x = through_statistics.addcmul_(grad, gain[:, None, None])
        return grad_x, grad_weight, grad_bias, None, None, None, None, None


class BatchNorm(nn.BatchNorm2d, ParallelModule):
    """`nn.BatchNorm2d` over the images of all ranks, on any device, so that no layout changes its result."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float = EPS) -> None:
        super().__init__(channels, eps)
        # Only a cumulative average needs the count, and adding to it costs a launch.
        self.num_batches_tracked = None

    @property
    def group(self) -> Group:
        return self.context.world if self.context.sync_batch_norm else SINGLE_PROCESS.world

    def _load_from_state_dict(self, *args: Any) -> None:
        # The base class would add the count that it misses.
        nn.Module._load_from_state_dict(self, *args)

    def forward(self, x_BCYX: Tensor) -> Tensor:
        # On CPU torch adds up a channels-last batch in one fp32 run, which loses several digits.
        if not self.training or (self.group.size == 1 and x_BCYX.is_cuda):
            return super().forward(x_BCYX)
        weight_B, count = None, float(x_BCYX[:, 0].numel())
        if self.group.size > 1:
            weight_B, count = self.image_weights(x_BCYX.shape[0]), self.real_count(count * self.group.size)
        mean_C, var_C = self._statistics(x_BCYX.detach(), weight_B)
        track(self.running_mean, self.running_var, mean_C, var_C, count, self.momentum or MOMENTUM)
        return _Normalise.apply(x_BCYX, self.weight, self.bias, mean_C, var_C, self.eps, self.group, weight_B)

    def _statistics(self, x_BCYX: Tensor, weight_B: Tensor | None) -> tuple[Tensor, Tensor]:
        """Each image is summed alone, and the images in fp64, so that the layout cannot even flip a ReLU."""
        x_BCYX = x_BCYX.to(self.running_mean.dtype)
        moments_2BC = torch.stack([x_BCYX.sum((2, 3)), x_BCYX.square().sum((2, 3))]).double()
        mean_C, square_C = self.group.mean(weighted(moments_2BC, weight_B, 1).mean(1) / x_BCYX[0, 0].numel())
        return mean_C.to(x_BCYX.dtype), (square_C - mean_C.square()).clamp(min=0).to(x_BCYX.dtype)
