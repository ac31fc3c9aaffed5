"""The unary operations and their slopes."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from . import inductor

ONE_PASS = frozenset(
    {"abs", "neg", "ceil", "floor", "round", "recip", "sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "erf"}
    | {"sin", "cos", "tan", "asin", "acos", "atan", "asinh", "acosh", "atanh"}
)
"""The values that are one torch call."""


def abs(x: Tensor) -> Tensor:
    return torch.abs(x)


def neg(x: Tensor) -> Tensor:
    return torch.neg(x)


def sign(x: Tensor) -> Tensor:
    return torch.sign(x).add_(x.clamp(0, 0))  # torch's sign of NaN is 0, and the clamp is NaN there


def ceil(x: Tensor) -> Tensor:
    return torch.ceil(x)


def floor(x: Tensor) -> Tensor:
    return torch.floor(x)


def round(x: Tensor) -> Tensor:
    return torch.round(x)


def recip(x: Tensor) -> Tensor:
    return torch.reciprocal(x)


def recip_slope(x: Tensor) -> Tensor:
    return -torch.reciprocal(x).square()


def sqrt(x: Tensor) -> Tensor:
    return torch.sqrt(x)


def sqrt_slope(x: Tensor) -> Tensor:
    return 0.5 * torch.rsqrt(x)


def rsqrt(x: Tensor) -> Tensor:
    return torch.rsqrt(x)


def rsqrt_slope(x: Tensor) -> Tensor:
    r = torch.rsqrt(x)
    return -0.5 * r * r * r


def exp(x: Tensor) -> Tensor:
    return torch.exp(x)


def exp_slope(x: Tensor) -> Tensor:
    return torch.exp(x)


def expm1(x: Tensor) -> Tensor:
    return torch.expm1(x)


def expm1_slope(x: Tensor) -> Tensor:
    return torch.exp(x)


def log(x: Tensor) -> Tensor:
    return torch.log(x)


def log_slope(x: Tensor) -> Tensor:
    return torch.reciprocal(x)


def log1p(x: Tensor) -> Tensor:
    return torch.log1p(x)


def log1p_slope(x: Tensor) -> Tensor:
    return torch.reciprocal(1 + x)


def sin(x: Tensor) -> Tensor:
    return torch.sin(x)


def sin_slope(x: Tensor) -> Tensor:
    return torch.cos(x)


def cos(x: Tensor) -> Tensor:
    return torch.cos(x)


def cos_slope(x: Tensor) -> Tensor:
    return -torch.sin(x)


def tan(x: Tensor) -> Tensor:
    return torch.tan(x)


def tan_slope(x: Tensor) -> Tensor:
    return 1 + torch.tan(x).square()


def _without_early_overflow(hyperbolic: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """On the CPU, torch's `sinh` and `cosh` overflow as soon as eˣ does, though they are only half of it."""
    near = x.clamp(-80, 80)
    return hyperbolic(near).mul_((x - near).abs_().exp_())


def sinh(x: Tensor) -> Tensor:
    return _without_early_overflow(torch.sinh, x)


def sinh_slope(x: Tensor) -> Tensor:
    return 1 + 2 * torch.sinh(0.5 * x).square()


def cosh(x: Tensor) -> Tensor:
    return _without_early_overflow(torch.cosh, x)


def cosh_slope(x: Tensor) -> Tensor:
    return 2 * torch.sinh(0.5 * x) * torch.cosh(0.5 * x)


def asin(x: Tensor) -> Tensor:
    return torch.asin(x)


def asin_slope(x: Tensor) -> Tensor:
    return torch.rsqrt((1 - x) * (1 + x))  # 1 - x² cancels near ±1


def acos(x: Tensor) -> Tensor:
    return torch.acos(x)


def acos_slope(x: Tensor) -> Tensor:
    return -asin_slope(x)


def atan(x: Tensor) -> Tensor:
    return torch.atan(x)


def atan_slope(x: Tensor) -> Tensor:
    return asinh_slope(x).square()


def asinh(x: Tensor) -> Tensor:
    return inductor.logarithmic(torch.asinh, x) if inductor.may_compile(x) else torch.asinh(x)


def asinh_slope(x: Tensor) -> Tensor:
    return torch.hypot(x, x.new_ones(())).reciprocal()  # 1 + x² overflows


def acosh(x: Tensor) -> Tensor:
    return inductor.logarithmic(torch.acosh, x) if inductor.may_compile(x) else torch.acosh(x)


def acosh_slope(x: Tensor) -> Tensor:
    return torch.rsqrt(x - 1) * torch.rsqrt(x + 1)  # x² - 1 cancels near 1, and overflows


def atanh(x: Tensor) -> Tensor:
    return inductor.atanh(x) if inductor.may_compile(x) else torch.atanh(x)


def atanh_slope(x: Tensor) -> Tensor:
    return torch.reciprocal((1 - x) * (1 + x))


def erf(x: Tensor) -> Tensor:
    return inductor.erf(x) if inductor.may_compile(x) and x.dtype == torch.float32 else torch.erf(x)


def erf_slope(x: Tensor) -> Tensor:
    return 2 / math.sqrt(math.pi) * torch.exp(-x.clamp(-100, 100).square())  # 2x overflows in higher derivatives
