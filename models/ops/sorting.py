"""Choosing the largest scores, the same on every device."""

import numpy as np
import torch
from torch import Tensor

from pmoe.models.ops.exporting import is_exporting


def top(scores: Tensor, count: int) -> Tensor:
    """Indices of the largest fp32 scores along the last dimension, in order, with ties broken by index."""
    scores = scores.detach()
    if is_exporting() or scores.is_cuda:
        return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]
    # Integers that order as (-score, index) have no ties, so the fastest sort will do: on CPU, numpy's.
    bits = scores.contiguous().view(torch.int32)
    sign = bits >> 31
    ordered = (((bits & 0x7FFFFFFF) ^ sign) - sign).long()
    keys = torch.arange(scores.shape[-1], device=scores.device).sub(ordered, alpha=2**32)
    if keys.is_cpu and not torch.compiler.is_compiling():
        return torch.from_numpy(np.sort(keys.numpy())[..., :count] & 0xFFFFFFFF)
    return keys.topk(count, largest=False).indices
