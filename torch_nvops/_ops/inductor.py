"""Stand-ins for the torch operators that Inductor computes on the CPU with formulas that cancel or overflow."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

_ERF_SERIES = [2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(7)]


def may_compile(x: Tensor) -> bool:
    """Compilers trace with subclasses. The stand-ins are right for any other subclass too, only slower."""
    return type(x) is not Tensor and x.is_cpu


def expm1_of_negative(x: Tensor) -> Tensor:
    t = torch.tanh(x * 0.5)
    return 2 * t / (1 - t)


def atanh(x: Tensor) -> Tensor:
    return 0.5 * (torch.log1p(x) - torch.log1p(-x))


def logarithmic(inverse: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """`asinh` or `acosh`, which grow as log |x| long before x² overflows."""
    return inverse(x.clamp(-(2.0**30), 2.0**30)) + (x.abs() * 2.0**-30).clamp_min(1).log().copysign(x)


def erf(x: Tensor) -> Tensor:
    """For float32."""
    series = torch.zeros_like(x)
    for coefficient in reversed(_ERF_SERIES):
        series = series * (x * x) + coefficient
    return torch.where(x.abs() < 0.5, x * series, (1 - torch.erfc(x.abs())).copysign(x))
