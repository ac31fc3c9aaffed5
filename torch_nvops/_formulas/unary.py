"""The unary operations and their slopes."""

import torch
from torch import Tensor

ONE_PASS: frozenset[str] = frozenset()


def exp(x: Tensor) -> Tensor:
    return torch.exp(x)


def exp_slope(x: Tensor) -> Tensor:
    return exp(x)


def log(x: Tensor) -> Tensor:
    return torch.log(x)


def log_slope(x: Tensor) -> Tensor:
    return 1 / x


def sqrt(x: Tensor) -> Tensor:
    return torch.sqrt(x)


def sqrt_slope(x: Tensor) -> Tensor:
    return 0.5 * rsqrt(x)


def recip(x: Tensor) -> Tensor:
    return torch.reciprocal(x)


def recip_slope(x: Tensor) -> Tensor:
    return -recip(x) * recip(x)


def sin(x: Tensor) -> Tensor:
    return torch.sin(x)


def sin_slope(x: Tensor) -> Tensor:
    return cos(x)


def cos(x: Tensor) -> Tensor:
    return torch.cos(x)


def cos_slope(x: Tensor) -> Tensor:
    return -sin(x)


def tan(x: Tensor) -> Tensor:
    return torch.tan(x)


def tan_slope(x: Tensor) -> Tensor:
    return 1 + tan(x) * tan(x)


def sinh(x: Tensor) -> Tensor:
    return torch.sinh(x)


def sinh_slope(x: Tensor) -> Tensor:
    return cosh(x)


def cosh(x: Tensor) -> Tensor:
    return torch.cosh(x)


def cosh_slope(x: Tensor) -> Tensor:
    return sinh(x)


def asin(x: Tensor) -> Tensor:
    return torch.asin(x)


def asin_slope(x: Tensor) -> Tensor:
    return rsqrt((1 - x) * (1 + x))


def acos(x: Tensor) -> Tensor:
    return torch.acos(x)


def acos_slope(x: Tensor) -> Tensor:
    return -asin_slope(x)


def atan(x: Tensor) -> Tensor:
    return torch.atan(x)


def atan_slope(x: Tensor) -> Tensor:
    return 1 / (1 + x * x)


def asinh(x: Tensor) -> Tensor:
    return torch.asinh(x)


def asinh_slope(x: Tensor) -> Tensor:
    return rsqrt(1 + x * x)


def acosh(x: Tensor) -> Tensor:
    return torch.acosh(x)


def acosh_slope(x: Tensor) -> Tensor:
    return rsqrt(x - 1) * rsqrt(x + 1)


def atanh(x: Tensor) -> Tensor:
    return torch.atanh(x)


def atanh_slope(x: Tensor) -> Tensor:
    return 1 / ((1 - x) * (1 + x))


def erf(x: Tensor) -> Tensor:
    return torch.erf(x)


def erf_slope(x: Tensor) -> Tensor:
    return 1.1283791670955126 * exp(-x * x)


def expm1(x: Tensor) -> Tensor:
    return torch.expm1(x)


def expm1_slope(x: Tensor) -> Tensor:
    return exp(x)


def log1p(x: Tensor) -> Tensor:
    return torch.log1p(x)


def log1p_slope(x: Tensor) -> Tensor:
    return 1 / (1 + x)


def rsqrt(x: Tensor) -> Tensor:
    return torch.rsqrt(x)


def rsqrt_slope(x: Tensor) -> Tensor:
    return -0.5 * rsqrt(x) / x


def abs(x: Tensor) -> Tensor:
    return torch.abs(x)


def neg(x: Tensor) -> Tensor:
    return torch.neg(x)


def ceil(x: Tensor) -> Tensor:
    return torch.ceil(x)


def floor(x: Tensor) -> Tensor:
    return torch.floor(x)


def sign(x: Tensor) -> Tensor:
    return torch.sign(x)


def round(x: Tensor) -> Tensor:
    return torch.round(x)
