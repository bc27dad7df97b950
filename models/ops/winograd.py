"""The WRN's 3x3 conv, by Winograd's minimal filtering where that is faster: wide fp32 convs on CPU.

A 4x4 tile of outputs takes 36 products for each pair of channels in place of 144, or 81 at stride 2
(Lavin and Gray 2016). cuDNN makes such choices itself.

B images, Y x X the map, I input channels, O output channels, T tiles, P products a tile along one side,
L lines of a map, S pixels a line, W values a pixel.
"""

import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

TILE = 4
MIN_CHANNELS = 96
MIN_TILES = 128
"""With fewer, transforming the weights costs more than it saves."""
CHUNK_TILES = 2048


def _minimal(taps: int) -> tuple[Tensor, Tensor, Tensor]:
    """Input, kernel and output transforms of a 1-D correlation, by evaluation at some points and infinity."""
    size = TILE + taps - 1
    points = torch.tensor([0, 1, -1, 2, -0.5][: size - 1], dtype=torch.float64)

    def powers(count: int) -> Tensor:
        return torch.cat([points[:, None] ** torch.arange(count), torch.eye(count)[-1:]])

    # Rounding restores the zeros that inverting blurs.
    return powers(size).inverse().T.round(decimals=12), powers(taps), powers(TILE)


def _strided() -> tuple[Tensor, Tensor, Tensor]:
    """At stride 2 the outer taps are a 2-tap kernel on the even pixels, and the middle one scales the odd."""
    inputs, kernel, outputs = _minimal(2)
    pixel, tap = torch.eye(2 * TILE + 1).double(), torch.eye(3).double()
    return (
        torch.cat([inputs @ pixel[::2], pixel[1::2]]),
        torch.cat([kernel @ tap[::2], tap[[1] * TILE]]),
        torch.cat([outputs, torch.eye(TILE)]),
    )


with torch.device("cpu"):
    _TRANSFORMS = {1: _minimal(3), 2: _strided()}
    # The horizontal product varies slowest, as it does in the tiles.
    _KERNELS = {
        s: torch.einsum("py,qx->qpyx", t[1], t[1]).reshape(-1, 9).float() for s, t in _TRANSFORMS.items()
    }


@functools.lru_cache(128)
def _bags(lines: int, size: int, stride: int, of_inputs: bool, back: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A transform of every tile of every line, as a sparse matrix from rows `[L, S]` to rows `[P, L, T]`."""
    matrix = _TRANSFORMS[stride][0 if of_inputs else 2]
    step, padding = (stride * TILE, 1) if of_inputs else (TILE, 0)
    tiles = size // step
    product, offset = matrix.nonzero().T[..., None, None]
    line, tile = torch.arange(lines)[:, None], torch.arange(tiles)
    pixel = (tile * step + offset - padding).expand(-1, lines, -1)
    inside = (pixel >= 0) & (pixel < size)
    source, target = (line * size + pixel)[inside], ((product * lines + line) * tiles + tile)[inside]
    weight = matrix[product, offset].expand_as(pixel)[inside].float()
    if back:
        source, target = target, source
    target, order = target.sort(stable=True)
    starts = torch.searchsorted(target, torch.arange(lines * (size if back else len(matrix) * tiles)))
    return source[order].int(), starts.int(), weight[order]


@torch.library.custom_op("pmoe::winograd_lines", mutates_args=())
def _lines(x: Tensor, lines: int, size: int, stride: int, of_inputs: bool, back: bool) -> Tensor:
    """`[L x S, W]` to `[P x L x T, W]`, or the transpose. One pass pads, cuts tiles and transforms them."""
    source, starts, weight = _bags(lines, size, stride, of_inputs, back)
    return F.embedding_bag(source, x.detach().contiguous(), starts, mode="sum", per_sample_weights=weight)


@_lines.register_fake
def _(x: Tensor, lines: int, size: int, stride: int, of_inputs: bool, back: bool) -> Tensor:
    products = len(_TRANSFORMS[stride][0]) * size // (stride * TILE if of_inputs else TILE)
    return x.new_empty(lines * (size if back else products), x.shape[1])


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.transposed = (*inputs[1:-1], not inputs[-1])


_lines.register_autograd(
    lambda ctx, grad: (_lines(grad, *ctx.transposed), *[None] * 5), setup_context=_remember
)


def winograd(x_BIYX: Tensor, weight: Tensor, bias: Tensor, stride: int) -> Tensor:
    """Both sides must be multiples of `TILE x stride`."""
    _, channels, height, width = x_BIYX.shape
    rows, columns, side = height // stride, width // stride, len(_TRANSFORMS[stride][0])
    weight_PIO = (_KERNELS[stride] @ weight.permute(2, 3, 1, 0).reshape(9, -1)).view(side**2, channels, -1)
    parts = []
    chunk = max(1, CHUNK_TILES * TILE**2 // (rows * columns))
    whole_BYXI = x_BIYX.permute(0, 2, 3, 1)
    for x_BYXI in whole_BYXI.split(chunk) if len(x_BIYX) > chunk else [whole_BYXI]:
        images = len(x_BYXI)
        lines = side * images * rows // TILE
        x = _lines(x_BYXI.reshape(images * height, -1), images, height, stride, True, False)
        x = _lines(x.view(-1, channels), lines, width, stride, True, False)
        y = torch.bmm(x.view(side**2, -1, channels), weight_PIO)
        y = _lines(y.flatten(0, 1), lines, columns, stride, False, True)
        parts.append(_lines(y.view(lines, -1), images, rows, stride, False, True))
    y = torch.cat(parts) if len(parts) > 1 else parts[0]
    return y.add_(bias.repeat(columns)).view(-1, rows, columns, len(bias)).permute(0, 3, 1, 2)


class Conv3x3(nn.Conv2d):
    bias: nn.Parameter

    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__(inputs, outputs, 3, stride, padding=1)

    def forward(self, x_BIYX: Tensor) -> Tensor:
        images, channels, height, width = x_BIYX.shape
        step = TILE * self.stride[0]
        if (
            x_BIYX.is_cpu
            # Under torch 2.11 this is true in any compiled graph, and its compiler fails on these convs.
            and not torch.compiler.is_exporting()
            and channels >= MIN_CHANNELS
            and height % step == width % step == 0
            and images * height * width >= MIN_TILES * step**2
            and x_BIYX.dtype == torch.float32
            and not torch.is_autocast_enabled("cpu")
        ):
            return winograd(x_BIYX, self.weight, self.bias, self.stride[0])
        return super().forward(x_BIYX)
