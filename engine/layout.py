"""How a recipe's experts and batches are spread over a number of ranks. Imports no torch."""

import math

from pmoe.engine.config import Config
from pmoe.errors import UserError


def _either(numbers: list[int]) -> str:
    *rest, last = map(str, numbers)
    return f"{', '.join(rest)} or {last}" if rest else last


def expert_ranks(config: Config, ranks: int, node_ranks: int) -> int:
    """The size of an expert group. `node_ranks` divides the number of ranks of every node."""
    experts, asked = config.moe.experts, config.parallel.expert_ranks
    if not experts:
        return 1
    if asked is None:
        return math.gcd(experts, ranks, node_ranks)
    remedy = f"use {_either([n for n in range(1, ranks + 1) if experts % n == ranks % n == 0])}"
    if experts % asked:
        raise UserError(f"moe.experts={experts} cannot be split over parallel.expert_ranks={asked}; {remedy}")
    if ranks % asked:
        raise UserError(f"parallel.expert_ranks={asked} does not divide the {ranks} ranks; {remedy}")
    return asked


def batch_rows(config: Config, rank: int, ranks: int) -> list[int]:
    """A rank's rows of the global batch, which is cut into micro-batches first, and each over the ranks."""
    size, accumulate = config.train.batch_size, config.train.accumulate
    group = config.moe.group if config.moe.experts else 1
    together = math.lcm(group, config.data.rows_together)
    unit = accumulate * ranks * together
    if size % unit:
        below = size - size % unit
        parts = [f"{ranks} ranks"]
        parts += [f"train.accumulate={accumulate}"] * (accumulate > 1)
        parts += [f"groups of {together} images (moe.group, data.mixup)"] * (together > 1)
        raise UserError(
            f"train.batch_size={size} cannot be split over {' x '.join(parts)}; "
            f"use a multiple of {unit}, such as {_either([n for n in (below, below + unit) if n])}"
        )
    each = size // (accumulate * ranks)
    return [(micro * ranks + rank) * each + row for micro in range(accumulate) for row in range(each)]
