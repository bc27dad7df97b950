"""Random numbers that are a pure function of seed, step and row, so that no layout changes them.

Each image has a 32-bit seed, and each use of it a salt. There is no generator state: nothing is
saved, recomputation repeats a draw exactly, and it all compiles. B images.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

MASK = 0xFFFFFFFF


def mix[Bits: (int, Tensor)](x: Bits) -> Bits:
    """Scrambles 32 bits. Both multipliers are under 2**31, so int64 never overflows."""
    x = (x ^ (x >> 16)) * 0x21F0AAAD & MASK
    x = (x ^ (x >> 15)) * 0x735A2D97 & MASK
    return x ^ (x >> 15)


def fold(*numbers: int) -> int:
    """One 32-bit seed from several numbers."""
    state = 0x9E3779B9
    for number in numbers:
        state = mix((state + 0x7F4A7C15 ^ number) & MASK)
    return state


def image_seeds(seed: int, step: int, rows_B: Tensor) -> Tensor:
    """The seeds of the given rows of a step's global batch."""
    return row_seeds(fold(seed, step), rows_B)


def row_seeds(step_seed: int | Tensor, rows_B: Tensor) -> Tensor:
    """Compiled code takes the step's seed as a tensor, or it would be compiled again for each step."""
    return mix(mix(rows_B + 1) ^ step_seed)


def uniform(seeds_B: Tensor, salt: int, shape: Sequence[int] = ()) -> Tensor:
    """fp32 values of shape `[B, *shape]`, strictly between 0 and 1."""
    counters = mix(torch.arange(1, math.prod(shape) + 1, device=seeds_B.device))
    bits = mix(mix(seeds_B ^ (salt & MASK))[:, None] ^ counters)
    return (((bits >> 9).float() + 0.5) / 2**23).view(seeds_B.shape[0], *shape)


def normal(seeds_B: Tensor, salt: int, shape: Sequence[int] = ()) -> Tensor:
    """Standard normal fp32 values of shape `[B, *shape]`."""
    return math.sqrt(2) * torch.erfinv(2 * uniform(seeds_B, salt, shape) - 1)
