"""How a recipe's experts and batches are spread over a number of ranks. Imports no torch."""

import math

from pmoe.engine.config.sections import Config
from pmoe.errors import UserError
from pmoe.models.config import expert_group_sizes


def _either(numbers: list[int]) -> str:
    *rest, last = map(str, numbers)
    return f"{', '.join(rest)} or {last}" if rest else last


def check_expert_ranks(experts: int, asked: int | None, ranks: int) -> None:
    """One that does not divide the ranks is no mistake, as a job may have lost some."""
    if asked and experts % asked:
        remedy = f"use {_either(expert_group_sizes(experts, ranks))}"
        raise UserError(f"moe.experts={experts} cannot be split over parallel.expert_ranks={asked}; {remedy}")


def rows_together(config: Config) -> int:
    """Neighbours in a batch that must be on one rank: a routing group, and mixup's pairs."""
    return math.lcm(config.moe.images_per_group if config.moe.experts else 1, config.data.rows_together)


def batch_unit(config: Config) -> int:
    """What the batch size must be a multiple of, on any number of ranks."""
    return config.train.accumulate * rows_together(config)


def check_batch(config: Config) -> None:
    size, unit = config.train.batch_size, batch_unit(config)
    if size % unit == 0:
        return
    parts = []
    if config.train.accumulate > 1:
        parts.append(f"train.accumulate={config.train.accumulate} micro-batches")
    if rows_together(config) > 1:
        parts.append(f"groups of {rows_together(config)} images (moe.group, data.mixup, data.cutmix)")
    below = size - size % unit
    if sizes := [n for n in (below, below + unit) if 0 < n <= (config.data.samples or n)]:
        remedy = f"use a multiple of {unit}, such as {_either(sizes)}"
    else:
        remedy = "lower train.accumulate or moe.group"
    raise UserError(f"train.batch_size={size} cannot be split into {' of '.join(parts)}; {remedy}")


def micro_batch(config: Config, ranks: int) -> int:
    """The rows that every rank computes at once, padding included."""
    return -(-config.train.batch_size // (batch_unit(config) * ranks)) * rows_together(config)


def own_rows(config: Config, rank: int, ranks: int) -> range:
    """A rank's rows of the first micro-batch. There may be none."""
    check_batch(config)
    together, groups = rows_together(config), config.train.batch_size // batch_unit(config)
    start, stop = (-(-groups * edge // ranks) * together for edge in (rank, rank + 1))
    return range(start, stop)


def batch_rows(config: Config, rank: int, ranks: int) -> list[int]:
    """The rows of the global batch that a rank computes, micro-batch by micro-batch.

    Where the ranks do not divide a micro-batch, its own rows are followed by one group more as padding.
    """
    own, size = own_rows(config, rank, ranks), config.train.batch_size
    micro = size // config.train.accumulate
    padding = range(own.start, own.start + micro_batch(config, ranks) - len(own))
    return [first + row % micro for first in range(0, size, micro) for row in (*own, *padding)]
