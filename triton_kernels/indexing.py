"""From a flat index to memory offsets."""

import triton
import triton.language as tl

from .lanes import log2_ceiling


@triton.jit
def aligned(offset: tl.tensor, LANES: tl.constexpr) -> tl.tensor:
    """Changes nothing, but shows the compiler that the offset is a multiple of LANES."""
    return (offset >> log2_ceiling(LANES)) * LANES


@triton.jit
def divide(index: tl.tensor, divider: tl.tuple) -> tl.tensor:
    """index // size, for a divider (size, multiplier, shift). 32-bit indices take a product and a shift."""
    size, multiplier, shift = divider
    if index.dtype == tl.int64:
        quotient = index // size
    else:
        unsigned = index.to(tl.uint32)
        quotient = ((tl.umulhi(unsigned, multiplier.to(tl.uint32)) + unsigned) >> shift.to(tl.uint32)).to(tl.int32)
    return quotient


@triton.jit
def unravel(index: tl.tensor, dividers: tl.tuple) -> tl.tuple:
    """The coordinates of a flat index, innermost first. The outermost dimension needs no divider."""
    coordinates = ()
    for d in tl.static_range(len(dividers)):
        quotient = divide(index, dividers[d])
        coordinates = coordinates + (index - quotient * dividers[d][0],)
        index = quotient
    return coordinates + (index,)


@triton.jit
def offset_of(coordinates: tl.tuple, strides: tl.tuple) -> tl.tensor:
    """Coordinates beyond the last stride do not count."""
    offset = coordinates[0] * strides[0]
    for d in tl.static_range(1, len(strides)):
        offset += coordinates[d] * strides[d]
    return offset


@triton.jit
def load_at(row: tl.tensor, step: tl.tensor, index: tl.tensor) -> tl.tensor:
    """The element of each row at its index, which is below the row's length. For a negative one, the first."""
    return tl.load(row + tl.maximum(index, 0) * step)
