"""pMoE's experts (Chowdhury et al. 2023): gate, BatchNorm, ReLU and a conv, concatenated on channels.

The authors run each expert on a full map that is zero outside its patches. This is the same function
from the patches alone: the zeros count in the statistics, and come out of BatchNorm and ReLU as one
constant, whose product with each tap is computed once. That background fills in wherever no routed pixel
does.

E experts, L of them on this rank, G routing groups, S patches a group, C slots an expert and group,
P pixels a patch, M = G x C x P, R = L x M, K kernel taps, I input channels, O output channels
an expert, Y x X the map, A = Y x X.
"""

import torch
from torch import Tensor
from torch.nn import functional as F

from pmoe.models.context import Group, weighted
from pmoe.models.experts.base import Experts, Init
from pmoe.models.norm import EPS, track
from pmoe.models.ops.permutation import Permutation
from pmoe.models.plan import Plan, Slots
from pmoe.models.precision import for_matmul


def to_patches(x_BIYX: Tensor, side: int) -> Tensor:
    """`[B, N, side x side x I]`, in reading order."""
    x = x_BIYX.permute(0, 2, 3, 1).unflatten(2, (-1, side)).unflatten(1, (-1, side))
    return x.transpose(2, 3).flatten(3).flatten(1, 2)


class ConvExperts(Experts):
    """Takes `to_patches` of a map, and gives `[B, Y x X, E x O]`."""

    weight: Tensor
    bias: Tensor
    norm_weight: Tensor
    norm_bias: Tensor
    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self, count: int, channels: int, outputs: int, size: tuple[int, int], patch: int, kernel: int
    ) -> None:
        super().__init__(count, patch * patch * channels)
        self.channels, self.size, self.patch, self.kernel = channels, size, patch, kernel
        self.patches = size[0] * size[1] // patch**2
        zeros, ones = Init(), Init(means=(1,))
        self.add(
            "weight", (channels, kernel, kernel, outputs), Init.normal((3 * channels * kernel**2) ** -0.5)
        )
        self.add("bias", (outputs,), zeros)
        self.add("norm_weight", (channels,), ones)
        self.add("norm_bias", (channels,), zeros)
        self.add("running_mean", (channels,), zeros, buffer=True)
        self.add("running_var", (channels,), ones, buffer=True)

    def start_as_xavier(self) -> None:
        """With the variance of Xavier's weights for each expert's conv."""
        shape, init = self.inits["weight"]
        fans = (shape[0] + shape[3]) * self.kernel**2
        self.inits["weight"] = shape, init._replace(std=(2 / fans) ** 0.5)
        self.reset_parameters()

    def dispatch(self, x_GSD: Tensor, plan: Plan) -> list[Tensor]:
        assert isinstance(plan, Slots)
        gated_EGCD = plan.dispatch(x_GSD) * plan.gate_EGC[..., None].to(x_GSD.dtype)
        inputs, group = [gated_EGCD, plan.index_EGC], x_GSD.shape[1] // self.patches
        weight_B = self.image_weights(x_GSD.shape[0] * group) if self.context.sync_batch_norm else None
        return inputs if weight_B is None else [*inputs, weight_B[::group].expand(plan.shape[:2])]

    def compute(self, patches: int, *inputs: Tensor) -> Tensor:
        x_LGCD, index_LGC, *weights_LG = inputs
        experts, groups, _ = index_LGC.shape
        group, area, taps = patches // self.patches, self.size[0] * self.size[1], self.kernel**2
        # One more pixel, of zeros, stands for all that were not routed.
        x_LMI = F.pad(x_LGCD.reshape(experts, -1, self.channels).to(self.weight.dtype), (0, 0, 0, 1))
        scale_L1I, shift_L1I = self._normaliser(x_LMI, groups * group * area, *weights_LG)
        y_LMW = torch.bmm((x_LMI * scale_L1I).add_(shift_L1I).relu_(), self.usable(self.weight).flatten(2))

        # Each product goes to a row of the stacked maps; the background's go to rows after those.
        target_AK = self._targets(index_LGC.device)
        row_LMK = self._rows(index_LGC, group, target_AK)
        map_rows = experts * groups * group * (area + 1)
        own_L1K = torch.arange(map_rows, map_rows + experts * taps, device=row_LMK.device).view(
            experts, 1, taps
        )
        rows = Permutation.of(torch.cat([row_LMK, own_L1K], 1).flatten(), map_rows + experts * taps)
        outputs = self.bias.shape[1]
        y, tap_LKO = rows.unpermute(y_LMW.view(-1, outputs)).split([map_rows, experts * taps])

        # The background fills the taps that land on the map and that no routed pixel has filled.
        row_RK = row_LMK.flatten(0, 1)
        filled = y.new_zeros(map_rows, taps).scatter_add(0, row_RK, y.new_ones(row_RK.shape))
        unfilled = F.pad((target_AK.flip(1) < area).to(y.dtype), (0, 0, 0, 1)) - filled.view(
            -1, area + 1, taps
        )
        y = torch.baddbmm(
            y.view(experts, -1, outputs),
            F.pad(unfilled.view(experts, -1, taps), (0, 1), value=1),
            torch.cat([tap_LKO.view(experts, taps, outputs), for_matmul(self.usable(self.bias))[:, None]], 1),
        )
        return y.view(experts, groups, group, area + 1, outputs)[:, :, :, :area]

    def combine(self, y: Tensor, plan: Plan, patches: int) -> Tensor:
        return y.permute(1, 2, 3, 0, 4).flatten(3).flatten(1, 2)

    def _normaliser(
        self, x_LMI: Tensor, pixels: int, weight_LG: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """BatchNorm as a scale and a shift, over maps that are zero wherever nothing was routed."""
        mean_LI, var_LI = self.running_mean, self.running_var
        if self.training:
            # An expert sees the patches of its whole expert group already.
            group = self.context.replicas if self.context.sync_batch_norm else Group()
            counted_LMI, count = x_LMI, float(pixels * group.size)
            if weight_LG is not None:
                weight_M = weight_LG[0].repeat_interleave((x_LMI.shape[1] - 1) // weight_LG.shape[1])
                counted_LMI, count = weighted(x_LMI, F.pad(weight_M, (0, 1)), 1), self.real_count(count)
            sums_2LI = torch.stack([counted_LMI.sum(1), (counted_LMI * x_LMI).sum(1)])
            mean_LI, square_LI = group.mean(sums_2LI / pixels)
            var_LI = (square_LI - mean_LI.square()).clamp(min=0)
            track(self.running_mean, self.running_var, mean_LI, var_LI, count)
        scale_LI = self.usable(self.norm_weight) * (var_LI + EPS).rsqrt()
        return scale_LI[:, None], (self.usable(self.norm_bias) - mean_LI * scale_LI)[:, None]

    def _targets(self, device: torch.device) -> Tensor:
        """The output pixel that each input pixel feeds through each tap; outside the map, a spare row A."""
        height, width = self.size
        shift = self.kernel // 2 - torch.arange(self.kernel, device=device)
        y = (torch.arange(height, device=device)[:, None] + shift)[:, None, :, None]
        x = (torch.arange(width, device=device)[:, None] + shift)[None, :, None, :]
        inside = (y >= 0) & (y < height) & (x >= 0) & (x < width)
        return torch.where(inside, y * width + x, height * width).view(height * width, -1)

    def _rows(self, index_LGC: Tensor, group: int, target_AK: Tensor) -> Tensor:
        """`[L, M, K]`: the targets of the routed pixels, in the stacked maps."""
        experts, groups, _ = index_LGC.shape
        area, taps = target_AK.shape
        target_NW = to_patches(target_AK.T.unflatten(1, self.size)[None], self.patch)[0]
        first_LG1 = torch.arange(experts * groups, device=index_LGC.device).view(experts, groups, 1) * group
        start_LGC = (first_LG1 + index_LGC // self.patches) * (area + 1)
        # Not advanced indexing, whose strides torch 2.11's tracer gets wrong.
        own_LGCW = target_NW.index_select(0, index_LGC.flatten() % self.patches).unflatten(0, index_LGC.shape)
        return (own_LGCW + start_LGC[..., None]).reshape(experts, -1, taps)
