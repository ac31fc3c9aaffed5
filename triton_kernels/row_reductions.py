"""The steps that reduce each row of a tile to one column, and the quotient by such a column.

The order of `tl.sum` follows the registers, and so the alignment and the block's shape. A sum of two
has no order. So a row is summed as a tree of those, and its bits depend on the tile's width alone:

    ((x₀ + x₁) + (x₂ + x₃)) + ((x₄ + x₅) + (x₆ + x₇))
"""

import triton
import triton.language as tl
from triton.language import target_info

from .arithmetic import div, maximum
from .lanes import log2_ceiling

WARP_LEVELS = tl.constexpr(8)  # levels of the tree: 8 columns in each of 32 threads


@triton.jit
def _in_any_layout(x: tl.tensor) -> tl.tensor:
    """x, by way of a load that never happens, and that the assembler drops.

    Triton would otherwise carry the layout of a sum on to the tiles that it meets, and give each thread whole rows.
    """
    nowhere = tl.full(x.shape, 0, tl.int64).to(tl.pointer_type(x.dtype))
    return tl.load(nowhere, tl.program_id(0) < 0, x)


@triton.jit
def _tree_sum(x: tl.tensor, IN_A_WARP: tl.constexpr) -> tl.tensor:
    """Adds neighbours, level by level. The first `IN_A_WARP` levels stay inside a warp."""
    for level in tl.static_range(log2_ceiling(x.shape[1])):
        pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2))
        if level < IN_A_WARP:
            x = tl.sum(pairs, 2)
        else:  # this gathers all the warps' sums at once, where each `tl.sum` would wait for the other warps
            left, right = tl.split(pairs)
            x = left + right
    return _in_any_layout(x)


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    return _tree_sum(x, WARP_LEVELS)


@triton.jit
def odd_row_sum(x: tl.tensor) -> tl.tensor:
    """For a width that is no multiple of 8. A thread's columns then lie far apart, so those are added first."""
    ROWS: tl.constexpr = x.shape[0]
    COLUMNS: tl.constexpr = x.shape[1]
    if COLUMNS > 32:
        OWN: tl.constexpr = min(COLUMNS // 32, 8)  # the columns that a thread adds by itself
        by_thread = tl.permute(tl.reshape(x, (ROWS, OWN, COLUMNS // OWN)), (0, 2, 1))
        x = tl.reshape(by_thread, (ROWS, COLUMNS))
        # A gathered operand may put these pairs in different warps, where Triton 3.6's `tl.sum` errs.
        for _ in tl.static_range(log2_ceiling(OWN)):
            left, right = tl.split(tl.reshape(x, (ROWS, x.shape[1] // 2, 2)))
            x = left + right
        return _tree_sum(x, WARP_LEVELS - log2_ceiling(OWN))
    else:
        return row_sum(x)


@triton.jit
def row_max(x: tl.tensor) -> tl.tensor:
    """`tl.max` would drop a NaN."""
    return _in_any_layout(tl.reduce(x, 1, maximum, keep_dims=True))


@triton.constexpr_function
def _has_fast_float64() -> bool:
    target = target_info.current_target()
    return target is not None and target.arch in (80, 90, 100)  # the A100, H100 and B200


@triton.jit
def divided_by_row(x: tl.tensor, divisor: tl.tensor) -> tl.tensor:
    """The bits of `div`, in 3 instructions for its 14, where x and the result have 16 bits and a row has one divisor.

    No quotient of float32 lies within 2⁻⁴⁹ of a tie, and this product is off by 2⁻⁵² at most. The exception is an exact
    tie below 2⁻¹³⁸, which is 0 in 16 bits either way.
    """
    if _has_fast_float64():
        return (x.to(tl.float64) * (1 / divisor.to(tl.float64))).to(tl.float32)
    else:
        return div(x, divisor)
