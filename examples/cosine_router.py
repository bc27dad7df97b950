"""A router of your own: expert choice by cosine similarity, after Chi et al. 2022.

B images, N patches, D width.
"""

from torch import Tensor
from torch.nn import functional as F

import pmoe


class Cosine(pmoe.ExpertChoice):
    class Config(pmoe.ExpertChoice.Config):
        sharpness: float = 5
        """Multiplies the cosines, which would otherwise give nearly equal gates."""

    def scores(self, x_BND: Tensor) -> Tensor:
        return self.config.sharpness * F.normalize(x_BND, dim=2) @ F.normalize(self.weight.float(), dim=1).T
