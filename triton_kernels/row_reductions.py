"""The steps that reduce each row of a tile to one column."""

import triton
import triton.language as tl

from .arithmetic import maximum
from .lanes import log2_ceiling

IN_A_WARP = tl.constexpr(8)  # levels of the tree: 8 columns in each of 32 threads


@triton.jit
def row_sum(x: tl.tensor) -> tl.tensor:
    """Adds neighbours, level by level.

    The order of `tl.sum` follows the registers, and so the alignment and the block's shape. A sum of two has no order.
    """
    for level in tl.static_range(log2_ceiling(x.shape[1])):
        pairs = tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2))
        if level < IN_A_WARP:
            x = tl.sum(pairs, 2)
        else:  # this gathers all the warps' sums at once, where each `tl.sum` would wait for the other warps
            left, right = tl.split(pairs)
            x = left + right
    return x


@triton.jit
def odd_row_sum(x: tl.tensor) -> tl.tensor:
    """For a width that is no multiple of 8. A thread's columns then lie far apart, so those are added first."""
    if x.shape[1] > 32:
        APART: tl.constexpr = max(x.shape[1] // 8, 32)
        x = tl.reshape(tl.permute(tl.reshape(x, (x.shape[0], x.shape[1] // APART, APART)), (0, 2, 1)), x.shape)
    return row_sum(x)


@triton.jit
def row_max(x: tl.tensor) -> tl.tensor:
    """`tl.max` would drop a NaN."""
    return tl.reduce(x, 1, maximum, keep_dims=True)
