"""The random numbers of fills, noise and dropout. docs/fills.md and docs/fusion.md define these streams for good."""

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.target_info import is_cuda

from .elementary import LOG2_E, fast_log2, fast_sqrt, negate, polynomial
from .lanes import log2_ceiling
from .philox import philox

FILL_STREAM = tl.constexpr(0)
DROPOUT_STREAM = tl.constexpr(1)
GOLDEN = tl.constexpr(0x9E3779B9)
TURN = tl.constexpr(6.283185307179586)
SQRT_2_LN_2 = tl.constexpr(1.1774100225154747)
LOG2_SERIES = tl.constexpr(tuple(LOG2_E.value / n for n in range(1, 6)))  # of −log₂(1 − v) / v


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
        radius = tl.sqrt(negate(libdevice.log2(tl.fma(first.to(tl.float64), 2.0**-64, 2.0**-65))))
        angle = second.to(tl.int64, bitcast=True).to(tl.float64) * (TURN * 2.0**-64)
        cosine, sine = libdevice.cos(angle), libdevice.sin(angle)
    else:
        u = tl.fma(first.to(tl.float32), 2.0**-32, 2.0**-33)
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
def pick(choices: tl.tuple, number: tl.tensor) -> tl.tensor:
    chosen = choices[0]
    for i in tl.static_range(1, len(choices)):
        chosen = tl.where(number == i, choices[i], chosen)
    return chosen


@triton.jit
def uniform_at(index: tl.tensor, seed: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The stream's uniform number at each index. The compiler merges the Philox calls that neighbours share."""
    LANES: tl.constexpr = 128 // DTYPE.primitive_bitwidth
    word = pick(words_of(seed, index >> log2_ceiling(LANES), LANES), index & (LANES - 1))
    if DTYPE.is_fp64():
        return (word >> 11).to(tl.float64) * 2.0**-53
    else:
        return (word >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def normal_at(index: tl.tensor, seed: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """The stream's normal number at each index. An even element and the next share a radius and an angle."""
    LANES: tl.constexpr = 128 // DTYPE.primitive_bitwidth
    words = words_of(seed, index >> log2_ceiling(LANES), LANES)
    firsts, seconds = (), ()
    for i in tl.static_range(0, LANES, 2):
        firsts = firsts + (words[i],)
        seconds = seconds + (words[i + 1],)
    pair = (index & (LANES - 1)) >> 1
    radius, cosine, sine = polar(pick(firsts, pair), pick(seconds, pair), LANES == 8)
    return radius * SQRT_2_LN_2 * tl.where(index & 1 == 0, cosine, sine)


@triton.jit
def uniform16(index: tl.tensor, seed: tl.tensor) -> tl.tensor:
    return uniform_at(index, seed, tl.float16)


@triton.jit
def uniform32(index: tl.tensor, seed: tl.tensor) -> tl.tensor:
    return uniform_at(index, seed, tl.float32)


@triton.jit
def uniform64(index: tl.tensor, seed: tl.tensor) -> tl.tensor:
    return uniform_at(index, seed, tl.float64)


@triton.jit
def normal16(index: tl.tensor, seed: tl.tensor) -> tl.tensor:
    return normal_at(index, seed, tl.float16)


@triton.jit
def normal32(index: tl.tensor, seed: tl.tensor) -> tl.tensor:
    return normal_at(index, seed, tl.float32)


@triton.jit
def normal64(index: tl.tensor, seed: tl.tensor) -> tl.tensor:
    return normal_at(index, seed, tl.float64)


@triton.jit
def keep(index: tl.tensor, seed: tl.tensor, threshold: tl.tensor) -> tl.tensor:
    """Dropout's mask. One Philox call serves 8 elements: an odd one swaps the halves of its neighbour's word."""
    word = pick(philox(seed, index >> 3, DROPOUT_STREAM), (index & 7) >> 1)
    bits = tl.where(index & 1 == 0, word, (word << 16) | (word >> 16))
    return bits >= threshold.to(tl.uint32)
