"""Building blocks of the formulas.

Triton has no name for the bare special-function instructions of NVIDIA GPUs: its `exp2`, `/` and the rest wrap each in
three or more others that rescale subnormal numbers. The `fast_` functions here are those instructions, for the places
where no subnormal can occur or matter. In float64, and on other targets, they are Triton's own operations.

The compiler may not contract a product and a sum, since they could be two steps of the user's. So a formula says
`tl.fma` where it wants one. That rounds a Python number to float32; in float64, pass it through `constant`.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)
HALF_PI = tl.constexpr(1.5707963267948966)


@triton.jit
def _ptx(instruction: tl.constexpr, x: tl.tensor) -> tl.tensor:
    return tl.inline_asm_elementwise(instruction, "=f,f", [x], dtype=tl.float32, is_pure=True, pack=1)


@triton.jit
def pinned(x: tl.tensor) -> tl.tensor:
    """x, computed here. The compiler would put it off until its use, and hold all that it is made from."""
    if is_cuda() and x.dtype.is_fp32():
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [x], dtype=tl.float32, is_pure=False, pack=1)
    elif is_cuda() and x.dtype.is_fp64():
        x = tl.inline_asm_elementwise("mov.b64 $0, $1;", "=d,d", [x], dtype=tl.float64, is_pure=False, pack=1)
    return x


@triton.jit
def fast_exp2(x: tl.tensor) -> tl.tensor:
    """2ˣ to 2 ulp. A subnormal result may be 0."""
    return _ptx("ex2.approx.ftz.f32 $0, $1;", x) if is_cuda() and x.dtype.is_fp32() else tl.exp2(x)


@triton.jit
def fast_log2(x: tl.tensor) -> tl.tensor:
    """log₂ x to 2 ulp, but only to 2⁻²² between ½ and 2. A subnormal x may count as 0."""
    return _ptx("lg2.approx.ftz.f32 $0, $1;", x) if is_cuda() and x.dtype.is_fp32() else tl.log2(x)


@triton.jit
def fast_recip(x: tl.tensor) -> tl.tensor:
    """1 / x to 1 ulp. A subnormal x or result may count as 0."""
    return _ptx("rcp.approx.ftz.f32 $0, $1;", x) if is_cuda() and x.dtype.is_fp32() else 1 / x


@triton.jit
def fast_sqrt(x: tl.tensor) -> tl.tensor:
    """√x to 2 ulp. A subnormal x may count as 0."""
    return _ptx("sqrt.approx.ftz.f32 $0, $1;", x) if is_cuda() and x.dtype.is_fp32() else tl.sqrt(x)


@triton.jit
def constant(value: tl.constexpr, like: tl.tensor) -> tl.tensor:
    return tl.full((), value, like.dtype)


@triton.jit
def negate(x: tl.tensor) -> tl.tensor:
    """Triton's `-x` is 0 − x, which loses the sign of zero and so costs an instruction. This is free."""
    return x * -1.0


@triton.jit
def with_sign_of(x: tl.tensor, magnitude: tl.tensor) -> tl.tensor:
    """For float32, and a magnitude that is not negative."""
    sign = x.to(tl.uint32, bitcast=True) & 0x80000000
    return (magnitude.to(tl.uint32, bitcast=True) | sign).to(tl.float32, bitcast=True)


@triton.jit
def at_least(x: tl.tensor, bound: "tl.tensor | float") -> tl.tensor:
    return tl.maximum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def at_most(x: tl.tensor, bound: "tl.tensor | float") -> tl.tensor:
    return tl.minimum(x, bound, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def within(x: tl.tensor, bound: "tl.tensor | float") -> tl.tensor:
    """x clamped to ±bound, which is one instruction from sm_90 on. Triton 3.6 asks for it in float64 too, and fails."""
    if x.dtype.is_fp32():
        return tl.clamp(x, -bound, bound, propagate_nan=tl.PropagateNan.ALL)
    else:
        return at_least(at_most(x, bound), -bound)


@triton.jit
def limited(x: tl.tensor, factor: tl.tensor) -> tl.tensor:
    """x, made finite where the factor is 0."""
    return within(x, tl.where(factor == 0, 1.0, float("inf")).to(x.dtype))


@triton.jit
def times(factor: tl.tensor, x: tl.tensor) -> tl.tensor:
    """factor · x, where 0 · ±inf is the limit in x, 0."""
    return factor * limited(x, factor)


@triton.jit
def ramp(x: tl.tensor, alpha: tl.tensor, beta: tl.tensor) -> tl.tensor:
    """What αβ multiplies to give α · max(βx, 0); βx could overflow alone. It is 0 at ±inf if αβ is 0."""
    reach = tl.where(alpha * beta == 0, 0.0, beta * float("inf"))
    return at_most(at_least(x, tl.minimum(reach, 0.0)), tl.maximum(reach, 0.0))


@triton.jit
def polynomial(x: tl.tensor, coefficients: tl.constexpr) -> tl.tensor:
    """Horner's rule, for float32. The constant term comes first."""
    y = coefficients[len(coefficients.value) - 1]
    for i in tl.static_range(len(coefficients.value) - 2, -1, -1):
        y = tl.fma(y, x, coefficients[i])
    return y


@triton.jit
def arctangent(x: tl.tensor, coefficients: tl.constexpr) -> tl.tensor:
    """For float32, from a polynomial in t² for atan(t) / t on [0, 1]."""
    a = tl.abs(x)
    t = tl.where(a > 1, fast_recip(a), a)
    angle = t * polynomial(t * t, coefficients)
    return with_sign_of(x, tl.where(a > 1, negate(angle) + HALF_PI, angle))
