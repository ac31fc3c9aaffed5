"""The kernels of the three fills. A *group* is the 16 bytes of a random fill that one Philox call makes."""

from dataclasses import dataclass

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.target_info import is_cuda

from .elementary import LOG2_E, at_least, at_most, fast_log2, fast_sqrt, negate, polynomial
from .indexing import offset_of, unravel
from .lanes import joined
from .philox import philox

FILL_STREAM = tl.constexpr(0)
GOLDEN = tl.constexpr(0x9E3779B9)
TURN = tl.constexpr(6.283185307179586)
SQRT_2_LN_2 = tl.constexpr(1.1774100225154747)
LOG2_SERIES = tl.constexpr(tuple(LOG2_E.value / n for n in range(1, 6)))  # of −log₂(1 − v) / v


@dataclass(frozen=True)
class Random:
    """All that the random kernel is specialised on."""

    normal: bool
    lanes: int  # elements in a group
    groups: int  # in a block
    in_memory: tuple[bool, ...]  # for alpha, beta and the seed: whether the argument is a pointer
    # How a group lies: "wide", in 16 aligned bytes; "contiguous"; or "scattered". A wide one's offset counts groups.
    access: str
    run: int  # the coordinate that counts groups along a run of consecutive indices
    index_type: tl.dtype


@dataclass(frozen=True)
class Linspace:
    """All that the linspace kernel is specialised on."""

    lanes: int  # elements in a group, which share their outer coordinates
    groups: int  # in a block
    in_memory: tuple[bool, ...]  # for alpha and beta
    computed_in: tl.dtype
    index_type: tl.dtype


@triton.jit
def fetch(argument: tl.tensor, IN_MEMORY: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    return tl.load(argument).to(DTYPE) if IN_MEMORY else tl.full((), argument, DTYPE)


@triton.jit
def rounded(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """As torch converts: to a 16-bit type by way of float32."""
    return x.to(tl.float32).to(DTYPE) if DTYPE.primitive_bitwidth == 16 else x.to(DTYPE)


@triton.jit
def widened(x: tl.tensor) -> tl.tensor:
    return x if x.dtype.is_fp64() else x.to(tl.float32)


@triton.jit
def neighbour(x: tl.tensor, DIRECTION: tl.constexpr) -> tl.tensor:
    """The next number of x's type: upwards for 1, downwards for −1."""
    WIDTH: tl.constexpr = x.dtype.primitive_bitwidth
    bits = x.to(tl.int16 if WIDTH == 16 else tl.int32 if WIDTH == 32 else tl.int64, bitcast=True)
    sign = tl.full((), -(2 ** (WIDTH - 1)), bits.dtype)
    ordered = tl.where(bits < 0, sign - bits, bits) + DIRECTION
    return tl.where(ordered < 0, sign - ordered, ordered).to(x.dtype, bitcast=True)


@triton.jit
def bounds(alpha: tl.tensor, beta: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    """The first and last numbers of a type that a uniform fill may give. No limits, if none lies in [alpha, beta)."""
    nearest = rounded(alpha, DTYPE)
    low = tl.where(widened(nearest) < alpha, widened(neighbour(nearest, 1)), widened(nearest))
    high = tl.maximum(widened(neighbour(rounded(beta, DTYPE), -1)), low)
    return tl.where(low < beta, low, float("-inf")), tl.where(low < beta, high, float("inf"))


@triton.jit
def words_of(seed: tl.tensor, counter: tl.tensor, LANES: tl.constexpr) -> tl.tuple:
    """One word for each lane."""
    words = philox(seed, counter, FILL_STREAM)
    result = ()
    for i in tl.static_range(4):
        if LANES == 8:  # w and w·GOLDEN are a point of a lattice that covers the square evenly
            result = result + (words[i], words[i] * GOLDEN)
        elif LANES == 4:
            result = result + (words[i],)
        elif i % 2 == 0:
            result = result + (words[i].to(tl.uint64) | (words[i + 1].to(tl.uint64) << 32),)
    return result


@triton.jit
def polar(first: tl.tensor, second: tl.tensor, SHORT: tl.constexpr) -> tl.tuple:
    """Box and Muller's radius over √(2 ln 2), their cosine and their sine, from two words."""
    if first.dtype == tl.uint64:
        radius = tl.sqrt(negate(libdevice.log2(first.to(tl.float64) * 2.0**-64 + 2.0**-65)))
        angle = second.to(tl.int64, bitcast=True).to(tl.float64) * (TURN * 2.0**-64)
        cosine, sine = libdevice.cos(angle), libdevice.sin(angle)
    else:
        u = first.to(tl.float32) * 2.0**-32 + 2.0**-33
        # Near 1 the logarithm's instruction has no relative accuracy. In 16 bits, one term of a series will do.
        series = tl.fma(u, -LOG2_E, LOG2_E) if SHORT else (1 - u) * polynomial(1 - u, LOG2_SERIES)
        radius = fast_sqrt(tl.where(u > 1 - (2.0**-11 if SHORT else 2.0**-4), series, negate(fast_log2(u))))
        angle = second.to(tl.int32, bitcast=True).to(tl.float32) * (TURN * 2.0**-32)
        if is_cuda():  # one instruction each, within 2⁻²¹ between −π and π
            cosine, sine = libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
        else:
            cosine, sine = tl.cos(angle), tl.sin(angle)
    return radius, cosine, sine


@triton.jit
def normal(words: tl.tuple, alpha: tl.tensor, beta: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    values = ()
    for i in tl.static_range(0, len(words), 2):
        radius, cosine, sine = polar(words[i], words[i + 1], DTYPE.primitive_bitwidth == 16)
        mean, scale = alpha.to(radius.dtype), (beta * SQRT_2_LN_2).to(radius.dtype) * radius
        values = values + ((mean + scale * cosine).to(DTYPE), (mean + scale * sine).to(DTYPE))
    return values


@triton.jit
def uniform(words: tl.tuple, alpha: tl.tensor, beta: tl.tensor, DTYPE: tl.constexpr) -> tl.tuple:
    low, high = bounds(alpha, beta, DTYPE)
    DIGITS: tl.constexpr = low.dtype.fp_mantissa_width + 1
    start, step = alpha.to(low.dtype), ((beta - alpha) * 2.0**-DIGITS).to(low.dtype)
    values = ()
    for i in tl.static_range(len(words)):
        leading = (words[i] >> (low.dtype.primitive_bitwidth - DIGITS)).to(low.dtype)
        values = values + (at_most(at_least(start + step * leading, low), high).to(DTYPE),)
    return values


@triton.jit
def random(
    out: tl.tensor,
    alpha: tl.tensor,
    beta: tl.tensor,
    seed: tl.tensor,
    dividers: tl.tuple,
    strides: tl.tuple,
    index_strides: tl.tuple,
    start: tl.tensor,
    count: tl.tensor,
    run: tl.tuple,
    K: tl.constexpr,
) -> None:
    """Walks `count` groups. Their coordinates give an offset in memory and, from `start`, a row-major index.

    `run` is the length and the stride of a run. Where groups are wide, all of them count as one run.
    """
    length, stride = run
    first = tl.program_id(0).to(K.index_type) * K.groups
    group = first + tl.arange(0, K.groups)
    coordinates = unravel(group, dividers)
    place, index = offset_of(coordinates, strides), start + offset_of(coordinates, index_strides)

    words = words_of(fetch(seed, K.in_memory[2], tl.int64), index if K.access == "wide" else index // K.lanes, K.lanes)
    a, b = fetch(alpha, K.in_memory[0], tl.float64), fetch(beta, K.in_memory[1], tl.float64)
    values = normal(words, a, b, out.dtype.element_ty) if K.normal else uniform(words, a, b, out.dtype.element_ty)

    lane = tl.arange(0, K.lanes)[None, :]
    if K.access == "wide":
        pointers, tile = out + (place[:, None] * K.lanes + lane), joined(values)
        if (first + K.groups) * K.lanes <= length:  # a mask that can change within a group would split the access
            tl.store(pointers, tile)
        else:
            tl.store(pointers, tile, group[:, None] * K.lanes + lane < length)
    else:
        skew = index % K.lanes  # a run may start within a group
        position = tl.where(group < count, coordinates[K.run] * K.lanes - skew, length)
        if K.access == "contiguous":
            positions = position[:, None] + lane
            tl.store(out + ((place - skew)[:, None] + lane), joined(values), (positions >= 0) & (positions < length))
        else:
            for i in tl.static_range(len(values)):
                tl.store(out + (place + (i - skew) * stride), values[i], (position + i >= 0) & (position + i < length))


@triton.jit
def linspace_at(group: tl.tensor, alpha: tl.tensor, beta: tl.tensor, dividers: tl.tuple, K: tl.constexpr) -> tl.tensor:
    coordinates = unravel(group, dividers)
    coordinates = (coordinates[0] * K.lanes + tl.arange(0, K.lanes)[None, :],) + coordinates[1:]
    value = fetch(alpha, K.in_memory[0], K.computed_in)
    for d in tl.static_range(len(coordinates)):
        step = fetch(beta + d if K.in_memory[1] else beta[d], K.in_memory[1], K.computed_in)
        value = value + step * coordinates[len(coordinates) - 1 - d].to(K.computed_in)
    return value


@triton.jit
def linspace(
    out: tl.tensor, alpha: tl.tensor, beta: tl.tensor, dividers: tl.tuple, count: tl.tensor, K: tl.constexpr
) -> None:
    """`beta` is a tuple of steps, or points to them. `count` is the number of groups."""
    first = tl.program_id(0).to(K.index_type) * K.groups
    group = first + tl.arange(0, K.groups)[:, None]
    pointers = out + (group * K.lanes + tl.arange(0, K.lanes)[None, :])
    # Values computed before the branch would reach it by way of shared memory.
    if first + K.groups <= count:
        tl.store(pointers, rounded(linspace_at(group, alpha, beta, dividers, K), out.dtype.element_ty))
    else:
        tl.store(pointers, rounded(linspace_at(group, alpha, beta, dividers, K), out.dtype.element_ty), group < count)
