"""Cheaper float32 formulas, for results that are about to be rounded to float16 or bfloat16.

A 16-bit kernel moves so few bytes for each element that libdevice would keep it from the memory limit. A function here
stands in for its namesake in `activations` or `unary`, where that is too slow. It is good to about a tenth of a 16-bit
ulp for every float32 input, since in a fused chain the input has not been rounded.

The polynomials and the split constants come from tools/fit_polynomials.py.
"""

import triton
import triton.language as tl

from .elementary import (
    HALF_PI,
    LN_2,
    LOG2_E,
    arctangent,
    at_least,
    at_most,
    fast_exp2,
    fast_log2,
    fast_recip,
    fast_sqrt,
    negate,
    polynomial,
    ramp,
    times,
    with_sign_of,
)

LOG1P = tl.constexpr((1.0, -0.49953946, 0.32622606, -0.21240416, 0.103592575, -0.024734512))  # log(1 + e) / e
SINE = tl.constexpr((1.0, -0.16663249, 0.0081596635))  # sin(r) / r, in r²
COSINE = tl.constexpr((1.0, -0.49974993, 0.040432286))  # cos(r), in r²
ARCTANGENT = tl.constexpr((1.0, -0.33213073, 0.18681416, -0.0940979, 0.024840256))  # atan(t) / t, in t²
ARCCOSINE = tl.constexpr((1.5707964, -0.21449481, 0.086965576, -0.039968126, 0.010950768))  # acos(a) / √(1 - a)
ERFC = tl.constexpr((-1.6279082, -0.91837656, -0.14893676, 0.029797077, -0.002996039))  # log₂(erfc a) / a

# log₂ Φ(-a)
NORMAL_TAIL = tl.constexpr(
    (
        -1.0,
        -1.1507214,
        -0.45980895,
        -0.052821446,
        0.008084491,
        -0.0008612006,
        5.8878482e-05,
        -2.2928568e-06,
        3.838123e-08,
    )
)
# GELU's slope is 0 at -GELU_DIP. With that factor taken out, the polynomial is log₂(slope(-a) / (GELU_DIP - a)).
GELU_DIP = tl.constexpr(0.7517915246935645)
GELU_SLOPE_TAIL = tl.constexpr(
    (
        -0.5884723,
        -0.38182256,
        -0.5651958,
        -0.049161166,
        0.011324405,
        -0.0018157392,
        0.00019343701,
        -1.2912143e-05,
        4.856115e-07,
        -7.821039e-09,
    )
)
GELU_END = tl.constexpr(15.0)  # where both tails are 0 in float32

# Constants as sums of pieces: π/2 in float32, and 1/2π in pieces whose products with a float32 are exact in float64.
QUARTER_TURN = tl.constexpr((1.570796251296997, 7.549789415861596e-08, 5.390302529957765e-15))
TURNS = tl.constexpr(
    (
        0.15915494272485375,
        3.6704158115630214e-10,
        5.690025167992954e-19,
        1.4703036846932608e-27,
        2.5867171752090537e-36,
        9.458140956031951e-46,
    )
)
HUGE = tl.constexpr(65536.0)  # from here on, QUARTER_TURN is too short
ROUNDER = tl.constexpr(1.5 * 2**23)  # adding it rounds to an integer, and leaves that integer in the low bits


@triton.jit
def _mend_near_zero(y: tl.tensor, x: tl.tensor, linear: tl.constexpr, cubic: tl.constexpr) -> tl.tensor:
    """y, an odd function of x whose formula cancels near 0, with its Taylor series in that place."""
    return tl.where(tl.abs(x) < 1 / 16, x * tl.fma(x * x, cubic, linear), y)


@triton.jit
def recip(x: tl.tensor) -> tl.tensor:
    return 1 / x


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt(x)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return fast_exp2(x * LOG2_E)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) < 1 / 128, x * tl.fma(x, 0.5, 1.0), exp(x) - 1)


@triton.jit
def _mend_near_one(logarithm: tl.tensor, excess: tl.tensor) -> tl.tensor:
    """The logarithm of 1 + excess, with its Taylor series where the hardware's absolute error would show."""
    return tl.where(tl.abs(excess) < 1 / 32, excess * tl.fma(excess, tl.fma(excess, 1 / 3, -0.5), 1.0), logarithm)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    subnormal = x < 2.0**-126
    logarithm = tl.fma(fast_log2(tl.where(subnormal, x * 2.0**32, x)), LN_2, tl.where(subnormal, -32 * LN_2, 0.0))
    return _mend_near_one(logarithm, x - 1)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return _mend_near_one(fast_log2(1 + x) * LN_2, x)


@triton.jit
def _half_exp(x: tl.tensor) -> tl.tensor:
    return fast_exp2(tl.fma(x, LOG2_E, -1.0))  # halved in the exponent, not to overflow early


@triton.jit
def sinh(x: tl.tensor) -> tl.tensor:
    return _mend_near_zero(_half_exp(x) - _half_exp(negate(x)), x, 1.0, 1 / 6)


@triton.jit
def cosh(x: tl.tensor) -> tl.tensor:
    return _half_exp(x) + _half_exp(negate(x))


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return _mend_near_zero(tl.fma(fast_recip(1 + fast_exp2(x * (2 * LOG2_E))), -2.0, 1.0), x, 1.0, -1 / 3)


@triton.jit
def _arccosine_factors(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Their product is acos |x|."""
    return fast_sqrt(1 - tl.abs(x)), polynomial(tl.abs(x), ARCCOSINE)


@triton.jit
def asin(x: tl.tensor) -> tl.tensor:
    root, ratio = _arccosine_factors(x)
    return _mend_near_zero(with_sign_of(x, tl.fma(negate(root), ratio, HALF_PI)), x, 1.0, 1 / 6)


@triton.jit
def acos(x: tl.tensor) -> tl.tensor:
    root, ratio = _arccosine_factors(x)
    return tl.where(x < 0, tl.fma(negate(root), ratio, 2 * HALF_PI), root * ratio)


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    return arctangent(x, ARCTANGENT)


@triton.jit
def _log_of_sum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.fma(fast_log2(tl.fma(a, 0.5, 0.5 * b)), LN_2, LN_2)  # a + b could overflow


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    a = tl.abs(x)
    root = at_most(fast_sqrt(tl.fma(x, x, 1.0)), 1 + a)  # the bound takes over where x² overflows
    return _mend_near_zero(with_sign_of(x, _log_of_sum(a, root)), x, 1.0, -1 / 6)


@triton.jit
def acosh(x: tl.tensor) -> tl.tensor:
    root = at_most(fast_sqrt((x - 1) * (tl.abs(x) + 1)), x)  # |x| makes it NaN below -1 too
    return _mend_near_zero(_log_of_sum(x, root), root, 1.0, -1 / 6)  # acosh x = asinh √(x² - 1)


@triton.jit
def atanh(x: tl.tensor) -> tl.tensor:
    return _mend_near_zero((fast_log2(1 + x) - fast_log2(1 - x)) * (LN_2 / 2), x, 1.0, 1 / 3)


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    a = tl.abs(x)
    y = with_sign_of(x, 1 - fast_exp2(a * polynomial(a, ERFC)))
    return _mend_near_zero(y, x, 1.1283791670955126, -1.1283791670955126 / 3)  # 2 / √π


@triton.jit
def _reduce_huge(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`_reduce` for any size: whole turns drop out of each exact product, before they can cost any precision."""
    turns = tl.zeros(x.shape, tl.float64)
    for i in tl.static_range(len(TURNS.value)):
        product = x.to(tl.float64) * TURNS[i]
        turns += product - tl.floor(product)
    k = tl.floor(tl.fma(turns, 4.0, 0.5))
    return k.to(tl.float32), tl.fma(turns, 4.0, negate(k)).to(tl.float32) * HALF_PI


@triton.jit
def _reduce(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """k and r in x = k · π/2 + r, with |r| ≤ π/4. Only the two lowest bits of k are meaningful.

    Every launch pays for the room that the rare huge x needs: in libdevice, an array on the stack. Here each pass of
    the loop reduces only the largest of each row, since all at once would double the kernel's registers.
    """
    start = tl.full(x.shape, ROUNDER, tl.float32)
    while tl.max(tl.abs(x)) >= HUGE:
        largest = at_least(tl.max(tl.abs(x), -1, keep_dims=True), HUGE)
        k, r = _reduce_huge(largest)
        chosen, sign = tl.abs(x) == largest, tl.where(x < 0, -1.0, 1.0)
        start, x = tl.where(chosen, tl.fma(sign, k, start), start), tl.where(chosen, sign * r, x)
    rounded = tl.fma(x, 1 / HALF_PI, start)
    for i in tl.static_range(len(QUARTER_TURN.value)):
        x = tl.fma(rounded - start, -QUARTER_TURN[i], x)
    return rounded.to(tl.int32, bitcast=True), x


@triton.jit
def _sine(k: tl.tensor, r: tl.tensor) -> tl.tensor:
    """sin(k · π/2 + r). The hardware's sine has an absolute error, too large near the zeros."""
    y = tl.where(k & 1 == 0, r * polynomial(r * r, SINE), polynomial(r * r, COSINE))
    return tl.where(k & 2 == 0, y, negate(y))


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    k, r = _reduce(x)
    return _sine(k, r)


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    k, r = _reduce(x)
    return _sine(k + 1, r)


@triton.jit
def tan(x: tl.tensor) -> tl.tensor:
    k, r = _reduce(x)
    s, c = r * polynomial(r * r, SINE), polynomial(r * r, COSINE)
    return tl.where(k & 1 == 0, s, negate(c)) * fast_recip(tl.where(k & 1 == 0, c, s))


@triton.jit
def tan_slope(x: tl.tensor) -> tl.tensor:
    y = tan(x)
    return tl.fma(y, y, 1.0)


@triton.jit
def scaled_tanh(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return alpha * tanh(times(beta, x))


@triton.jit
def elu(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x >= 0, x, alpha * expm1(x))


@triton.jit
def selu(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return times(beta, elu(x, alpha))


@triton.jit
def softplus(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    root = fast_exp2(negate(tl.abs(times(beta * (LOG2_E / 2), x))))  # e^-|βx| underflows before α · e^-|βx| does
    return tl.fma(alpha * beta, ramp(x, alpha, beta), alpha * root * root * polynomial(root * root, LOG1P))


@triton.jit
def gelu_erf(x: tl.tensor) -> tl.tensor:
    a = at_most(tl.abs(x), GELU_END)
    return tl.fma(negate(a), fast_exp2(polynomial(a, NORMAL_TAIL)), at_least(x, 0.0))  # gelu(x) - gelu(-x) = x


@triton.jit
def gelu_erf_slope(x: tl.tensor) -> tl.tensor:
    a = at_most(tl.abs(x), GELU_END)
    tail = (GELU_DIP - a) * fast_exp2(polynomial(a, GELU_SLOPE_TAIL))
    return tl.where(x > 0, 1 - tail, tail)
