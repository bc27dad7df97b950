"""`Permutation.add_up` in Triton. `embedding_bag` reads one value a thread, far below a GPU's bandwidth.

T rows, M slots, D width.
"""

import triton
import triton.language as tl
from torch import Tensor

COLUMNS = 512
"""For one warp, whose threads then load 16 bytes or more at once."""


@triton.jit
def _kernel(  # type: ignore[no-untyped-def]
    y_MD,
    by_row_M,
    start_T,
    weight_M,
    total_TD,
    rows,
    slots,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    WEIGHTED: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    end = tl.load(start_T + row + 1, mask=row + 1 < rows, other=slots)
    total = tl.zeros([COLUMNS], tl.float32)
    for place in range(tl.load(start_T + row), end):
        slot = tl.load(by_row_M + place)
        values = tl.load(y_MD + slot * WIDTH + columns, mask=columns < WIDTH).to(tl.float32)
        if WEIGHTED:
            values *= tl.load(weight_M + slot).to(tl.float32)
        total += values
    tl.store(total_TD + row * WIDTH + columns, total, mask=columns < WIDTH)


def add_up(y_MD: Tensor, by_row_M: Tensor, start_T: Tensor, weight_M: Tensor | None) -> Tensor:
    """Adds in fp32."""
    rows, (slots, width) = len(start_T), y_MD.shape
    total_TD = y_MD.new_empty(rows, width)
    weights = y_MD if weight_M is None else weight_M.contiguous()
    sizes = rows, slots, width, COLUMNS
    _kernel[rows, triton.cdiv(width, COLUMNS)](
        y_MD, by_row_M, start_T, weights, total_TD, *sizes, weight_M is not None, num_warps=1
    )
    return total_TD
