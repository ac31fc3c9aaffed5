"""Finishes a broadcast operand's gradient. The order of the sum is fixed, so the result is repeatable."""

import triton
import triton.language as tl

from .indexing import offset_of, unravel


@triton.jit
def finish_sum(
    partials: tl.tensor,
    result: tl.tensor,
    kept: tl.tuple,
    summed: tl.tuple,
    KEPT: tl.constexpr,
    SUMMED: tl.constexpr,
    SUMMED_AXIS: tl.constexpr,
    INDEX_TYPE: tl.constexpr,
) -> None:
    """`kept` and `summed` are (count, dividers, strides) of two sets of dimensions. Axis 1 runs along memory."""
    place = tl.program_id(0).to(INDEX_TYPE) * KEPT + tl.arange(0, KEPT)
    start = tl.expand_dims(offset_of(unravel(place, kept[1]), kept[2]), SUMMED_AXIS)
    inside = tl.expand_dims(place < kept[0], SUMMED_AXIS)
    terms = tl.expand_dims(tl.arange(0, SUMMED).to(INDEX_TYPE), 1 - SUMMED_AXIS)
    total = tl.zeros_like(start + terms).to(partials.dtype.element_ty)
    for done in range(0, summed[0], SUMMED):
        term = terms + done
        total += tl.load(
            partials + (start + offset_of(unravel(term, summed[1]), summed[2])), inside & (term < summed[0]), 0
        )
    tl.store(result + place, tl.sum(total, SUMMED_AXIS), place < kept[0])
