"""What a model knows of the training step, and the noise that it draws from that. B images."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from pmoe import noise


class Step(NamedTuple):
    """All tensors, so that a compiled model serves every step."""

    seeds_B: Tensor
    number: Tensor
    """Steps done so far."""
    progress: Tensor
    """The same as a share of the run."""

    @staticmethod
    def random(images: int, device: torch.device) -> "Step":
        """For training outside pmoe's loop: keys from torch's generator, no warm-up and no decay."""
        seeds_B = torch.randint(noise.MASK, (images,), device=device)
        return Step(seeds_B, torch.full((), torch.inf, device=device), torch.zeros((), device=device))


def new_salt() -> int:
    """A module's own number. Drawn while building, so it follows from the seed alone."""
    return int(torch.randint(2**31, (), device="cpu"))


class Dropout(nn.Module):
    """Dropout by each row's key, not by the rank's generator. `whole` drops rows: stochastic depth."""

    def __init__(self, rate: float, whole: bool = False) -> None:
        super().__init__()
        self.rate, self.whole, self.salt = rate, whole, new_salt()

    @property
    def active(self) -> bool:
        return self.training and self.rate > 0

    def forward(self, x: Tensor, keys: Tensor | None) -> Tensor:
        """`keys` has the shape of the leading dimensions of `x`."""
        if not self.active or keys is None:
            return x
        rest = (1,) * (x.ndim - keys.ndim) if self.whole else x.shape[keys.ndim :]
        kept = noise.uniform(keys.flatten(), self.salt, rest).view(*keys.shape, *rest) >= self.rate
        return x * (kept / (1 - self.rate)).to(x.dtype)
