"""Adds up partial sums. The order of the terms is fixed, so the result is repeatable."""

import triton
import triton.language as tl

from .indexing import offset_of, unravel


@triton.jit
def finish_sum(
    partials: tl.tensor,
    result: tl.tensor,
    kept: tl.tuple,
    summed: tl.tuple,
    SHARES: tl.constexpr,
    KEPT: tl.constexpr,
    SUMMED: tl.constexpr,
    SUMMED_AXIS: tl.constexpr,
    INDEX_TYPE: tl.constexpr,
) -> None:
    """`kept` and `summed` are (count, dividers, strides) of two sets of dimensions. Axis 1 runs along memory.

    SHARES blocks share the terms of each sum, and write their results side by side.
    """
    block = tl.program_id(0).to(INDEX_TYPE)
    place, share = block // SHARES * KEPT + tl.arange(0, KEPT), block % SHARES
    start = tl.expand_dims(offset_of(unravel(place, kept[1]), kept[2]), SUMMED_AXIS)
    inside = tl.expand_dims(place < kept[0], SUMMED_AXIS)
    terms = tl.expand_dims(tl.arange(0, SUMMED).to(INDEX_TYPE), 1 - SUMMED_AXIS)
    total = tl.zeros_like(start + terms).to(tl.float64 if partials.dtype.element_ty.is_fp64() else tl.float32)
    for done in range(share * SUMMED, summed[0], SHARES * SUMMED):
        term = terms + done
        total += tl.load(
            partials + (start + offset_of(unravel(term, summed[1]), summed[2])), inside & (term < summed[0]), 0
        )
    tl.store(result + (place * SHARES + share), tl.sum(total, SUMMED_AXIS), place < kept[0])
