"""Which expert took which patch, as it is read from a network and drawn on its images.

B images, N patches, E experts, C channels, Y x X pixels.
"""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import torch
from PIL import Image, ImageDraw
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.models.layer import moe_layers
from pmoe.models.monitor import gates
from pmoe.models.routers.base import Router, Routing

SHOWN_EXPERTS = 8
TILE, CAPTION, GAP = 128, 16, 4


class RoutedPatches(NamedTuple):
    """One layer's, on the CPU. A class token is left out."""

    grid: tuple[int, int]
    """Rows and columns of patches."""
    gate_BNE: Tensor
    score_BNE: Tensor
    """What each expert ranks the patches by."""


def _grid(patches: int, height: int, width: int) -> tuple[int, int]:
    rows = (n for n in range(1, patches + 1) if patches % n == 0)
    best = min(rows, key=lambda n: abs(math.log(n * n * width / (patches * height))))
    return best, patches // best


def _prefix_tokens(network: nn.Module, patches: int) -> int:
    """As timm's models and ours say. In others, one more than a square number is taken for a class token."""
    guess = int(patches > 2 and math.isqrt(patches - 1) ** 2 == patches - 1)
    return min(getattr(network, "num_prefix_tokens", guess), patches - 1)


@contextmanager
def watching_routers(network: nn.Module) -> Iterator[Callable[[Tensor], dict[str, RoutedPatches]]]:
    """Gives a function of all the images that the network was run on meanwhile.

    That gives, by name, the routing of each MoE layer that saw an image as one row, and once.
    """
    layers = moe_layers(network)
    seen: dict[Router, list[tuple[Tensor, Tensor]]] = {layer.router: [] for layer in layers.values()}

    def record(router: Router, inputs: tuple[Tensor, ...], routing: Routing) -> None:
        seen[router].append((gates(routing).cpu(), router.preferences(inputs[0], routing).cpu()))

    def routed(images: Tensor) -> dict[str, RoutedPatches]:
        result = {}
        for name, layer in layers.items():
            if sum(len(gate_BNE) for gate_BNE, _ in seen[layer.router]) == len(images):
                gate_BNE, score_BNE = map(torch.cat, zip(*seen[layer.router], strict=True))
                skip = _prefix_tokens(network, gate_BNE.shape[1])
                grid = _grid(gate_BNE.shape[1] - skip, *images.shape[2:])
                result[name] = RoutedPatches(grid, gate_BNE[:, skip:], score_BNE[:, skip:])
        return result

    with ExitStack() as stack:
        for router in seen:
            stack.enter_context(router.register_forward_hook(record))
        yield routed


def shown_pixels(image_CYX: Tensor) -> Tensor:
    """`[Y, X, 3]`, from 0 to 1. Patterns are no pixels, so their range is stretched to fit."""
    if image_CYX.dtype == torch.uint8:
        shown = image_CYX / 255
    else:
        shown = (image_CYX - image_CYX.min()) / (image_CYX.max() - image_CYX.min())
    return (shown if len(shown) == 3 else shown[:1].expand(3, -1, -1)).permute(1, 2, 0)


def most_used(gate_BNE: Tensor) -> list[int]:
    return sorted(gate_BNE.sum((0, 1)).argsort(descending=True)[:SHOWN_EXPERTS].tolist())


def overlay(pixels_YX3: Tensor, gate_NE: Tensor, grid: tuple[int, int], expert: int) -> Tensor:
    """The patches that the expert took are tinted, and brighter for a larger gate. The others are dark."""
    gate_YX = F.interpolate(gate_NE[:, expert].view(1, 1, *grid), pixels_YX3.shape[:2], mode="nearest-exact")[
        0, 0
    ]
    light_YX = (gate_YX > 0) * (0.3 + 0.7 * gate_YX / gate_NE.max().clamp(min=1e-30))
    tinted_YX3 = torch.lerp(pixels_YX3, torch.tensor([1, 0.45, 0]), 0.3)
    return torch.lerp(0.25 * pixels_YX3, tinted_YX3, light_YX[..., None])


def draw_routing(images: Tensor, layers: Mapping[str, RoutedPatches], row: int) -> Image.Image:
    """For one of the images: a line for each layer, with the image and then its most used experts."""
    pixels_YX3 = shown_pixels(
        F.interpolate(images[row, None], (TILE, TILE), mode="bilinear", antialias=True)[0]
    )
    lines = []
    for name, routed in layers.items():
        gate_NE = routed.gate_BNE[row]
        experts = [
            (f"expert {e}", overlay(pixels_YX3, gate_NE, routed.grid, e)) for e in most_used(gate_NE[None])
        ]
        lines.append([(name, pixels_YX3), *experts])
    page = Image.new(
        "RGB", (max(map(len, lines)) * (TILE + GAP), len(lines) * (TILE + CAPTION + GAP)), "white"
    )
    for down, line in enumerate(lines):
        for across, (caption, tile_YX3) in enumerate(line):
            left, top = across * (TILE + GAP), down * (TILE + CAPTION + GAP)
            ImageDraw.Draw(page).text((left + 2, top + 2), caption[-24:], "black")
            page.paste(Image.fromarray((255 * tile_YX3).round().byte().numpy()), (left, top + CAPTION))
    return page
