"""Telling an export, which needs plain ops and static shapes, from other compiling."""

import torch

_COMPILER_MISREADS = torch.__version__ < "2.14"
"""Torch 2.11's compiler takes `torch.compiler.is_exporting()` for true in every graph. 2.14's does not."""


def is_exporting() -> bool:
    if _COMPILER_MISREADS and torch.compiler.is_dynamo_compiling():
        return torch.compiler._is_exporting_flag  # type: ignore[attr-defined]
    return torch.compiler.is_exporting()
