"""The activations in float32 and float64. NAME is the value, and NAME_slope its derivative with respect to x.

All operands of a function have one type, and broadcast. Each comparison is turned so that a NaN takes the branch that
computes with it. Slopes that are piecewise constant are not here, since they are comparisons.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .elementary import (
    LOG2_E,
    at_least,
    at_most,
    constant,
    fast_exp2,
    fast_recip,
    limited,
    negate,
    polynomial,
    ramp,
    times,
    within,
)

# e^-FAR is 0 even in float64. Clamping x to it changes no finite result, and keeps inf · 0 out of the tails.
FAR = tl.constexpr(1000.0)

# gelu_tanh is x · sigmoid(x · (LINEAR + CUBIC · x²)), since 1 + tanh z = 2 · sigmoid(2z) and the former cancels.
GELU_LINEAR = tl.constexpr(1.5957691216057308)  # √(8/π)
GELU_CUBIC = tl.constexpr(0.044715 * 1.5957691216057308)

# For float32, from tools/fit_polynomials.py, which says what each approximates.
EXPM1 = tl.constexpr((1.0, 0.49999985, 0.16666366, 0.041647468, 0.008276208, 0.0013011264, 0.00012913092))
LOG1P = tl.constexpr(
    (1.0, -0.49999648, 0.33321324, -0.24857163, 0.19153655, -0.137538, 0.079204515, -0.030065777, 0.00536482)
)
MILLS = tl.constexpr((0.5, -1.196829, 1.0532589, -0.28849852, -0.14782031, 0.018935548, 0.10850234, -0.04765031))


@triton.jit
def _logistic(log2_odds_against: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """p = 1 / (1 + odds) and 1 − p, each accurate in its own tail."""
    odds = fast_exp2(log2_odds_against)
    p = fast_recip(1 + odds)
    return p, tl.where(odds < 1, odds * p, 1 - p)


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return at_least(x, 0.0)


@triton.jit
def leaky_relu(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x >= 0, x, times(alpha, x))


@triton.jit
def leaky_relu_max(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return at_least(x, times(alpha, x))


@triton.jit
def thresholded_relu(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    return tl.where(x <= alpha, 0.0, x)


@triton.jit
def clip(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return at_least(at_most(x, beta), alpha)


@triton.jit
def hard_sigmoid(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return relu(at_most(tl.fma(alpha, limited(x, alpha), beta), 1.0))


@triton.jit
def hard_swish(x: tl.tensor) -> tl.tensor:
    x = at_least(x, -3.0)
    return x * (at_most(x + 3, 6.0) * (1 / 6))


@triton.jit
def hard_swish_slope(x: tl.tensor) -> tl.tensor:
    return tl.where(x <= -3, 0.0, tl.where(x >= 3, 1.0, (x + 1.5) * (1 / 3)))


@triton.jit
def sigmoid(x: tl.tensor) -> tl.tensor:
    p, _ = _logistic(x * -LOG2_E)
    return p


@triton.jit
def sigmoid_slope(x: tl.tensor) -> tl.tensor:
    p, q = _logistic(x * -LOG2_E)
    return p * q


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    return libdevice.tanh(x)


@triton.jit
def tanh_slope(x: tl.tensor) -> tl.tensor:
    e = fast_exp2(tl.abs(x) * (-2 * LOG2_E))  # 1 - tanh² cancels in the tails
    r = fast_recip(tl.fma(e, constant(0.5, e), constant(0.5, e)))
    return e * r * r


@triton.jit
def scaled_tanh(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return alpha * tanh(times(beta, x))


@triton.jit
def scaled_tanh_slope(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    e = fast_exp2(tl.abs(times(beta, x)) * -LOG2_E)
    sech = 2 * e * fast_recip(tl.fma(e, e, 1.0))
    return (alpha * sech) * (beta * sech)  # sech² alone could underflow, and alpha · beta overflow


@triton.jit
def elu(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    if x.dtype.is_fp32():
        expm1 = tl.where(x > -1, x * polynomial(x, EXPM1), fast_exp2(x * LOG2_E) - 1)  # eˣ - 1 cancels near 0
    else:
        expm1 = libdevice.expm1(x)
    return tl.where(x >= 0, x, alpha * expm1)


@triton.jit
def elu_slope(x: tl.tensor, alpha: tl.tensor) -> tl.tensor:
    root = fast_exp2(x * (LOG2_E / 2))  # eˣ itself underflows before alpha · eˣ does
    return tl.where(x > 0, 1.0, alpha * root * root)


@triton.jit
def selu(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    return times(beta, elu(x, alpha))


@triton.jit
def selu_slope(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    root = fast_exp2(x * (LOG2_E / 2))
    return tl.where(x > 0, beta, (alpha * root) * (beta * root))


@triton.jit
def softsign(x: tl.tensor) -> tl.tensor:
    x = within(x, 2.0**60)
    return within(x * fast_recip(1 + tl.abs(x)), 1.0)  # the reciprocal's error could carry it past 1


@triton.jit
def softsign_slope(x: tl.tensor) -> tl.tensor:
    r = fast_recip(1 + tl.abs(x))
    return r * r


@triton.jit
def softplus(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    """log(1 + e^z) = max(z, 0) + log(1 + e^-|z|), where nothing overflows."""
    e = tl.exp(negate(tl.abs(times(beta, x))))  # with its subnormal values, which a large alpha scales back into view
    bend = e * polynomial(e, LOG1P) if x.dtype.is_fp32() else libdevice.log1p(e)
    return tl.fma(alpha * beta, ramp(x, alpha, beta), alpha * bend)


@triton.jit
def softplus_slope(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    z = times(beta, x)
    root = fast_exp2(tl.abs(z) * (-LOG2_E / 2))
    numerator = tl.where(z > 0, 1.0, root)  # sigmoid(z) underflows before alpha · beta · sigmoid(z) does
    return (alpha * numerator) * (beta * numerator * fast_recip(tl.fma(root, root, 1.0)))


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return at_least(x, -FAR) * sigmoid(x)


@triton.jit
def silu_slope(x: tl.tensor) -> tl.tensor:
    p, q = _logistic(x * -LOG2_E)
    return p * tl.fma(within(x, FAR), q, 1.0)


@triton.jit
def _bell(x: tl.tensor) -> tl.tensor:
    return fast_exp2(x * x * (-LOG2_E / 2))


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    """Φ(x). As (1 + erf(x / √2)) / 2 it would cancel in the lower tail."""
    if x.dtype.is_fp32():  # a third of the instructions of libdevice's erfc
        a = at_most(tl.abs(x), 15.0)  # the bell is 0 from there on
        bell, ratio = _bell(x), polynomial(a * fast_recip(a + 3), MILLS)
        return tl.where(x > 0, tl.fma(negate(bell), ratio, 1.0), bell * ratio)
    else:
        return 0.5 * libdevice.erfc(x * -0.7071067811865476)


@triton.jit
def gelu_erf(x: tl.tensor) -> tl.tensor:
    return at_least(x, -FAR) * _normal_cdf(x)


@triton.jit
def gelu_erf_slope(x: tl.tensor) -> tl.tensor:
    return tl.fma(within(x, FAR) * 0.3989422804014327, _bell(x), _normal_cdf(x))  # 1 / √2π


@triton.jit
def _gelu_logistic(x: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return _logistic(x * tl.fma(x * x, constant(-LOG2_E * GELU_CUBIC, x), constant(-LOG2_E * GELU_LINEAR, x)))


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    p, _ = _gelu_logistic(x)
    return at_least(x, -FAR) * p


@triton.jit
def gelu_tanh_slope(x: tl.tensor) -> tl.tensor:
    p, q = _gelu_logistic(x)
    x = within(x, FAR)
    return p * tl.fma(x * tl.fma(x * x, constant(3 * GELU_CUBIC, x), constant(GELU_LINEAR, x)), q, 1.0)


@triton.jit
def _mish_terms(x: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """e = eˣ, n = e · (e + 2) and r = 1 / (n + 2), so that tanh(softplus(x)) = n · r."""
    e = fast_exp2(at_most(x, 40.0) * LOG2_E)  # by 40, n · r is 1 in float64, and n still fits in float32
    n = tl.fma(e, e, 2 * e)
    return e, n, fast_recip(n + 2)


@triton.jit
def mish(x: tl.tensor) -> tl.tensor:
    _, n, r = _mish_terms(x)
    return at_least(x, -FAR) * tl.where(n > 2, tl.fma(r, -2.0, 1.0), n * r)  # so that it ends at exactly x


@triton.jit
def mish_slope(x: tl.tensor) -> tl.tensor:
    e, n, r = _mish_terms(x)
    return r * tl.fma(4 * within(x, FAR), tl.fma(e, e, e) * r, n)
