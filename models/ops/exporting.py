"""Telling an export, which needs plain ops and static shapes, from other compiling."""

import torch


def is_exporting() -> bool:
    """Torch 2.11's compiler takes `torch.compiler.is_exporting()` for true in every graph."""
    return torch.compiler._is_exporting_flag
