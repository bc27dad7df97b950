"""What a model knows of the training step, and the noise that it draws from that. B images."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pmoe import noise


class Step(NamedTuple):
    """One micro-batch's place in training. All tensors, so that a compiled model serves every step.

    `seeds_B` has a seed for each image, for `pmoe.noise`. `number` is the optimizer steps done so far, and
    `progress` the same as a share of the run.
    """

    seeds_B: Tensor
    number: Tensor
    progress: Tensor

    def for_rows(self, rows: int) -> "Step":
        """For a module that sees each image as several rows, such as windows."""
        images = len(self.seeds_B)
        if rows == images:
            return self
        row = torch.arange(rows, device=self.seeds_B.device)
        seeds = noise.mix(self.seeds_B[row * images // rows] ^ (row % ((rows + images - 1) // images)))
        return Step(seeds, self.number, self.progress)


class Clock:
    """The trainer sets the step here, once for all the modules of a network."""

    step: Step | None = None


class Clocked(nn.Module):
    """A module that draws noise. Its `salt` sets its draws apart from those of the others."""

    def __init__(self) -> None:
        super().__init__()
        self.clock, self.salt = Clock(), new_salt()


def share_clock(model: nn.Module) -> Clock:
    clock = Clock()
    for module in model.modules():
        if isinstance(module, Clocked):
            module.clock = clock
    return clock


def new_salt() -> int:
    """Drawn while building, so it follows from the seed alone.

    Stored runs rely on the order of these draws.
    """
    return int(torch.randint(2**31, (), device="cpu"))


class Dropout(Clocked):
    """Dropout whose draws, in `pmoe train`, follow the image and not the rank, so that no layout changes
    them.

    Args:
        rate: The share that is dropped.
        whole: Drop whole images, as stochastic depth does.
    """

    def __init__(self, rate: float, whole: bool = False) -> None:
        super().__init__()
        self.rate, self.whole = rate, whole

    @property
    def active(self) -> bool:
        return self.training and self.rate > 0

    def forward(self, x: Tensor, seeds: Tensor | None = None) -> Tensor:
        """`seeds` has the shape of the leading dimensions of `x`."""
        if not self.active:
            return x
        if seeds is None and self.clock.step is not None:
            seeds = self.clock.step.for_rows(len(x)).seeds_B
        elif seeds is None:
            seeds = torch.randint(noise.MASK, x.shape[:1], device=x.device)
        rest = (1,) * (x.ndim - seeds.ndim) if self.whole else x.shape[seeds.ndim :]
        kept = noise.uniform(seeds.flatten(), self.salt, rest).view(*seeds.shape, *rest) >= self.rate
        return x * (kept / (1 - self.rate)).to(x.dtype)
