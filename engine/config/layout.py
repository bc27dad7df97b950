"""How a recipe's experts and batches are spread over a number of ranks. Imports no torch."""

import math

from pmoe.engine.config.sections import Config
from pmoe.errors import UserError
from pmoe.models.config import expert_group_sizes


def _either(numbers: list[int]) -> str:
    *rest, last = map(str, numbers)
    return f"{', '.join(rest)} or {last}" if rest else last


def check_expert_ranks(experts: int, asked: int | None, ranks: int) -> None:
    if not experts or asked is None:
        return
    remedy = f"use {_either(expert_group_sizes(experts, ranks))}"
    if experts % asked:
        raise UserError(f"moe.experts={experts} cannot be split over parallel.expert_ranks={asked}; {remedy}")
    if ranks % asked:
        raise UserError(f"parallel.expert_ranks={asked} does not divide the {ranks} ranks; {remedy}")


def _rows_together(config: Config) -> int:
    return math.lcm(config.moe.images_per_group if config.moe.experts else 1, config.data.rows_together)


def batch_unit(config: Config, ranks: int) -> int:
    """What the batch size must be a multiple of."""
    return config.train.accumulate * ranks * _rows_together(config)


def check_batch(config: Config, ranks: int, resuming: bool = False) -> None:
    """A run that is `resuming` has to keep its batch size, so it is told of a number of ranks."""
    size, unit = config.train.batch_size, batch_unit(config, ranks)
    if size % unit == 0:
        return
    parts = [f"{ranks} ranks"]
    if config.train.accumulate > 1:
        parts.append(f"train.accumulate={config.train.accumulate}")
    if _rows_together(config) > 1:
        parts.append(f"groups of {_rows_together(config)} images (moe.group, data.mixup)")
    below, spread = size - size % unit, config.parallel.expert_ranks or 1
    sizes = [n for n in (below, below + unit) if 0 < n <= (config.data.samples or n)]
    fewer = [n for n in range(spread, ranks, spread) if size % batch_unit(config, n) == 0]
    if resuming and fewer:
        remedy = f"the run in {config.run.dir} keeps its batch size, so use {fewer[-1]} ranks"
    elif sizes and not resuming:
        remedy = f"use a multiple of {unit}, such as {_either(sizes)}"
    else:
        remedy = "lower train.accumulate, moe.group or the number of ranks"
    raise UserError(f"train.batch_size={size} cannot be split over {' x '.join(parts)}; {remedy}")


def batch_rows(config: Config, rank: int, ranks: int) -> list[int]:
    """A rank's rows of the global batch, which is cut into micro-batches first, and each over the ranks."""
    check_batch(config, ranks)
    accumulate = config.train.accumulate
    each = config.train.batch_size // (accumulate * ranks)
    return [(micro * ranks + rank) * each + row for micro in range(accumulate) for row in range(each)]
