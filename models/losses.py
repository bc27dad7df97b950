"""The routers' losses. Each is taken over a routing group before any dropping, then averaged over groups.

G routing groups, S patches a group, E experts.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pmoe.models.context import Group, weighted


class Votes(NamedTuple):
    """How patches chose, where they do."""

    noisy_GSE: Tensor
    learned_std_GSE: Tensor | None
    first_GS1: Tensor
    """Each patch's first choice, which a balancing bias can move from its largest logit."""


@dataclass
class Scores:
    """What a router saw and chose."""

    logits_GSE: Tensor
    probability_GSE: Tensor
    """The softmax of the clean logits over experts, whatever the gate."""
    choices: float
    """Experts for each patch: top-k's K, or the capacity factor."""
    capacity: int
    group: Group
    """The ranks that a group spans: only a per-image head's does."""
    votes: Votes | None
    weight_G: Tensor | None = None
    weight_S: Tensor | None = None
    """With `weight_G`, these leave out the images that pad a batch."""

    @property
    def noisy_GSE(self) -> Tensor:
        return self.logits_GSE if self.votes is None else self.votes.noisy_GSE

    def as_one_group(self, weight_B: Tensor | None) -> "Scores":
        """For images of one patch each."""

        def joined(value: Any) -> Any:
            return None if value is None else value.flatten(0, 1)[None]

        return Scores(
            joined(self.logits_GSE),
            joined(self.probability_GSE),
            self.choices,
            self.capacity * self.logits_GSE.shape[0],
            self.group,
            None if self.votes is None else Votes(*[joined(value) for value in self.votes]),
            weight_S=weight_B,
        )

    def mean(self, value_GSE: Tensor) -> Tensor:
        """`[G, E]`: the mean over a group's patches."""
        return self.group.mean(weighted(value_GSE, self.weight_S, 1).mean(1))

    def mean_of_groups(self, value_G: Tensor) -> Tensor:
        return weighted(value_G, self.weight_G).mean()


def _cv_squared(scores: Scores, value_GE: Tensor) -> Tensor:
    return scores.mean_of_groups(value_GE.var(1, correction=0) / value_GE.mean(1).square())


def importance(scores: Scores) -> Tensor:
    """Shazeer et al. 2017, eq. 7."""
    return _cv_squared(scores, scores.mean(scores.probability_GSE))


def load(scores: Scores) -> Tensor:
    """The chance that an expert is chosen if its noise is drawn again. Shazeer et al. 2017, eq. 9 to 11.

    With fixed noise the threshold is V-MoE's (Riquelme et al. 2021, appendix A), which counts the
    expert itself.
    """
    experts = scores.logits_GSE.shape[2]
    k = min(math.ceil(scores.choices), experts)
    if scores.votes is None or scores.votes.learned_std_GSE is None:
        margin_GSE = (scores.logits_GSE - scores.noisy_GSE.topk(k).values[..., -1:]) * experts
    elif k == experts:
        return scores.logits_GSE.new_zeros(())
    else:
        top_GSK = scores.noisy_GSE.topk(k + 1).values
        last_in, first_out = top_GSK[..., -2:-1], top_GSK[..., -1:]
        threshold_GSE = torch.where(scores.noisy_GSE >= last_in, first_out, last_in)
        margin_GSE = (scores.logits_GSE - threshold_GSE) / scores.votes.learned_std_GSE
    # The floor keeps a group whose every chance underflows from dividing 0 by 0.
    return _cv_squared(scores, scores.mean(torch.special.ndtr(margin_GSE)) + 1e-10)


def switch(scores: Scores) -> Tensor:
    """Fedus et al. 2022, eq. 4."""
    first_GS1 = scores.logits_GSE.argmax(2, keepdim=True) if scores.votes is None else scores.votes.first_GS1
    # Not a scatter onto zeros, which torch 2.11's Inductor turns into integers.
    expert_E = torch.arange(scores.logits_GSE.shape[2], device=first_GS1.device)
    first_GSE = (first_GS1 == expert_E).to(scores.logits_GSE.dtype)
    overlap_G = (scores.mean(first_GSE) * scores.mean(scores.probability_GSE)).sum(1)
    return first_GSE.shape[2] * scores.mean_of_groups(overlap_G)


def kl(scores: Scores) -> Tensor:
    """KL(mean probability || uniform). Rokah et al. 2026."""
    mean_GE = scores.mean(scores.probability_GSE).clamp(min=1e-30)
    return scores.mean_of_groups((mean_GE * (mean_GE * mean_GE.shape[1]).log()).sum(1))


def z(scores: Scores) -> Tensor:
    """Zoph et al. 2022, eq. 5."""
    return scores.mean_of_groups(weighted(scores.logits_GSE.logsumexp(2).square(), scores.weight_S, 1))


def capacity(scores: Scores) -> Tensor:
    """Zero until an expert's expected load passes its capacity."""
    expected_GE = scores.choices * scores.logits_GSE.shape[1] * scores.mean(scores.probability_GSE)
    return scores.mean_of_groups((expected_GE / scores.capacity - 1).relu().square())


LOSSES: dict[str, Callable[[Scores], Tensor]] = {
    loss.__name__: loss for loss in (importance, load, switch, kl, z, capacity)
}
