"""The unary operations in float32 and float64. NAME is the value, and NAME_slope its derivative.

Most values come from libdevice, which is within 4 ulp on every input.
"""

import triton
import triton.language as tl
from triton.language.extra import libdevice

from .elementary import LN_2, LOG2_E, arctangent, fast_exp2, fast_recip, fast_sqrt, negate, with_sign_of

# For float32, from tools/fit_polynomials.py.
ARCTANGENT = tl.constexpr(
    (1.0, -0.33333153, 0.19993773, -0.14211056, 0.10666004, -0.07552213, 0.043211848, -0.016367918, 0.0029206895)
)


@triton.jit
def abs(x: tl.tensor) -> tl.tensor:
    return tl.abs(x)


@triton.jit
def neg(x: tl.tensor) -> tl.tensor:
    return negate(x)


@triton.jit
def sign(x: tl.tensor) -> tl.tensor:
    return tl.where(x > 0, 1.0, tl.where(x < 0, -1.0, x))  # NaN stays NaN


@triton.jit
def ceil(x: tl.tensor) -> tl.tensor:
    return tl.ceil(x)


@triton.jit
def floor(x: tl.tensor) -> tl.tensor:
    return tl.floor(x)


@triton.jit
def trunc(x: tl.tensor) -> tl.tensor:
    return libdevice.trunc(x)


@triton.jit
def round(x: tl.tensor) -> tl.tensor:
    return libdevice.nearbyint(x)  # to the even neighbour


@triton.jit
def recip(x: tl.tensor) -> tl.tensor:
    return tl.div_rn(1.0, x) if x.dtype.is_fp32() else 1 / x  # in float32, `/` is not correctly rounded


@triton.jit
def recip_slope(x: tl.tensor) -> tl.tensor:
    r = fast_recip(x)
    return negate(r) * r


@triton.jit
def sqrt(x: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(x) if x.dtype.is_fp32() else tl.sqrt(x)  # in float32, `tl.sqrt` is not correctly rounded


@triton.jit
def rsqrt(x: tl.tensor) -> tl.tensor:
    return libdevice.rsqrt(x)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return libdevice.exp(x)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    return libdevice.exp2(x)


@triton.jit
def expm1(x: tl.tensor) -> tl.tensor:
    return libdevice.expm1(x)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return libdevice.log(x)


@triton.jit
def log_slope(x: tl.tensor) -> tl.tensor:
    return 1 / x


@triton.jit
def log2(x: tl.tensor) -> tl.tensor:
    return libdevice.log2(x)


@triton.jit
def log10(x: tl.tensor) -> tl.tensor:
    return libdevice.log10(x)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    return libdevice.log1p(x)


@triton.jit
def log1p_slope(x: tl.tensor) -> tl.tensor:
    return fast_recip(1 + x)


@triton.jit
def sin(x: tl.tensor) -> tl.tensor:
    return libdevice.sin(x)


@triton.jit
def cos(x: tl.tensor) -> tl.tensor:
    return libdevice.cos(x)


@triton.jit
def tan(x: tl.tensor) -> tl.tensor:
    return libdevice.tan(x)


@triton.jit
def tan_slope(x: tl.tensor) -> tl.tensor:
    c = cos(x)
    return fast_recip(c * c)


@triton.jit
def sinh(x: tl.tensor) -> tl.tensor:
    return libdevice.sinh(x)


@triton.jit
def cosh(x: tl.tensor) -> tl.tensor:
    return libdevice.cosh(x)


@triton.jit
def asin(x: tl.tensor) -> tl.tensor:
    return libdevice.asin(x)


@triton.jit
def asin_slope(x: tl.tensor) -> tl.tensor:
    return rsqrt((1 - x) * (1 + x))  # 1 - x² cancels near ±1


@triton.jit
def acos(x: tl.tensor) -> tl.tensor:
    return libdevice.acos(x)


@triton.jit
def atan(x: tl.tensor) -> tl.tensor:
    return arctangent(x, ARCTANGENT) if x.dtype.is_fp32() else libdevice.atan(x)


@triton.jit
def atan_slope(x: tl.tensor) -> tl.tensor:
    return fast_recip(tl.fma(x, x, 1.0))


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    if x.dtype.is_fp32():  # libdevice's exact division and square root would keep it from the memory limit
        a = tl.abs(x)
        far = a > 2.0**30  # where asinh a is log 2a, well before a² overflows
        excess = tl.where(far, a, tl.fma(a * a, fast_recip(1 + fast_sqrt(tl.fma(a, a, 1.0))), a))
        return with_sign_of(x, libdevice.log1p(excess) + tl.where(far, LN_2, 0.0))
    else:
        return libdevice.asinh(x)


@triton.jit
def asinh_slope(x: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(x) > 2.0**30, fast_recip(tl.abs(x)), rsqrt(tl.fma(x, x, 1.0)))  # x² overflows


@triton.jit
def acosh(x: tl.tensor) -> tl.tensor:
    return libdevice.acosh(x)


@triton.jit
def acosh_slope(x: tl.tensor) -> tl.tensor:
    return rsqrt(x - 1) * rsqrt(x + 1)  # x² - 1 cancels near 1, and overflows


@triton.jit
def atanh(x: tl.tensor) -> tl.tensor:
    return libdevice.atanh(x)


@triton.jit
def atanh_slope(x: tl.tensor) -> tl.tensor:
    return fast_recip((1 - x) * (1 + x))


@triton.jit
def erf(x: tl.tensor) -> tl.tensor:
    return libdevice.erf(x)


@triton.jit
def erf_slope(x: tl.tensor) -> tl.tensor:
    return 1.1283791670955126 * fast_exp2(x * x * -LOG2_E)  # 2 / √π


@triton.jit
def erfc(x: tl.tensor) -> tl.tensor:
    return libdevice.erfc(x)
