"""Where autocast applies."""

import torch
from torch import Tensor


def _kind(x: Tensor) -> str:
    return "cuda" if x.is_cuda else "cpu"


def full_precision(x: Tensor) -> torch.autocast:
    """A context with autocast off on the device of `x`."""
    return torch.autocast(_kind(x), enabled=False)


def for_matmul(x: Tensor) -> Tensor:
    """`x` as autocast would hand it to a matmul. Casting first halves what is gathered and sent."""
    casts = torch.is_autocast_enabled(_kind(x)) and x.dtype != torch.float64
    return x.to(torch.get_autocast_dtype(_kind(x))) if casts else x


def autocasts_to_bf16() -> bool:
    return any(
        torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.bfloat16
        for kind in ("cpu", "cuda")
    )
