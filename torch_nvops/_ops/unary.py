"""Functions of one operand that are no activation: rounding, roots, exponentials, trigonometry and erf.

A derivative that needs care at the edges of the range is a primitive of its own, named `..._slope`. Its pullback then
gives the second derivative.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .._ir.graph import Node
from .._ir.keeping import Kept, keeps_operands, keeps_result
from .._ir.op import Onnx, promoted
from .._ir.value import Value, record, refuse
from . import inductor
from .arithmetic import isnan, mul
from .records import composition, flat, primitive, times
from .selection import clamp_max, clamp_min, maximum, minimum, where
from .spelling import SPELLINGS, Spelling, operator, spelled

# e^-FAR is 0 even in float64. Clamping x to it changes no finite result, and keeps inf · 0 out of the tails.
FAR = 1000.0

_to_integer = partial(
    primitive, takes="numbers", types=promoted, on_integers=lambda x: x, pullback=flat, has_torchs_bits=True
)


def near(x: Node, limit: float = FAR) -> Node:
    """x, clamped to ±limit."""
    return clamp_max(clamp_min(x, -limit), limit)


def _finite(x: Node) -> Node:
    """For a product with a slope that vanishes at infinity."""
    return near(x, torch.finfo(x.dtype).max)


@primitive(
    "unary.abs",
    spellings="abs absolute",
    takes="numbers",
    types=promoted,
    on_integers=lambda x: maximum(x, -x),
    pullback=times(lambda x: sign(x)),
    onnx=Onnx("Abs"),
    torch_keeps=keeps_operands,
    has_torchs_bits=True,
)
def abs(x: Tensor) -> Tensor:
    """|x|. Its derivative at 0 is 0."""
    return torch.abs(x)


operator("abs", SPELLINGS[torch.abs].record)


@primitive(
    "unary.sign", types=promoted, on_integers=lambda x: maximum(minimum(x, 1), -1), pullback=flat, onnx=Onnx("Sign")
)
def sign(x: Tensor) -> Tensor:
    """−1, 0 or 1. Unlike `torch.sign`, NaN gives NaN."""
    return torch.sign(x).add_(x.clamp(0, 0))  # the clamp is NaN at NaN


@composition(spellings="sign sgn", types=promoted, on_integers=sign)
def sgn(x: Node) -> Node:
    """Torch's sign, which is 0 at NaN."""
    return where(isnan(x), 0, sign(x))


@_to_integer("unary.ceil", spellings="ceil", onnx=Onnx("Ceil"))
def ceil(x: Tensor) -> Tensor:
    """The least integer that is not below x."""
    return torch.ceil(x)


@_to_integer("unary.floor", spellings="floor", onnx=Onnx("Floor"))
def floor(x: Tensor) -> Tensor:
    """The greatest integer that is not above x."""
    return torch.floor(x)


@_to_integer("unary.trunc", spellings="trunc fix")
def trunc(x: Tensor) -> Tensor:
    return torch.trunc(x)


@_to_integer("unary.round", onnx=Onnx("Round"))
def round(x: Tensor) -> Tensor:
    """The nearest integer; of two, the even one."""
    return torch.round(x)


@spelled("round", "numbers")
def _round(input: Value, *, decimals: int = 0) -> Value:
    if decimals:
        refuse("round with decimals", "write (x * 10**n).round() / 10**n")
    return record(round, input)


@primitive("unary.recip_slope", pullback=times(lambda x: -2 * recip_slope(x) * recip(x)))
def recip_slope(x: Tensor) -> Tensor:
    return -torch.reciprocal(x).square()


@primitive(
    "unary.recip",
    short_kernel="short.recip",
    is_exact=True,
    spellings="reciprocal",
    autocast="reciprocal",
    pullback=times(recip_slope),
    onnx=Onnx("Reciprocal"),
    torch_keeps=keeps_result,
)
def recip(x: Tensor) -> Tensor:
    """1 / x."""
    return torch.reciprocal(x)


# Torch divides a number by a tensor in two steps.
SPELLINGS[Tensor.__rtruediv__] = Spelling(
    "__rtruediv__",
    lambda input, other: record(mul, record(recip, input), other),
    keeps=lambda call: Kept(hidden_bytes=call.operands[0].nbytes),  # the reciprocal
)


@primitive(
    "unary.rsqrt",
    spellings="rsqrt",
    autocast="rsqrt",
    pullback=times(lambda x: -0.5 * rsqrt(x) * rsqrt(x) * rsqrt(x)),
    torch_keeps=keeps_result,
)
def rsqrt(x: Tensor) -> Tensor:
    return torch.rsqrt(x)


@primitive(
    "unary.sqrt",
    short_kernel="short.sqrt",
    is_exact=True,
    spellings="sqrt",
    pullback=times(lambda x: 0.5 * rsqrt(x)),
    onnx=Onnx("Sqrt"),
    torch_keeps=keeps_result,
)
def sqrt(x: Tensor) -> Tensor:
    """√x."""
    return torch.sqrt(x)


@primitive(
    "unary.exp",
    short_kernel="short.exp",
    spellings="exp",
    autocast="exp",
    pullback=times(lambda x: exp(x)),
    onnx=Onnx("Exp"),
    torch_keeps=keeps_result,
)
def exp(x: Tensor) -> Tensor:
    """eˣ."""
    return torch.exp(x)


@primitive("unary.exp2", spellings="exp2", pullback=times(lambda x: math.log(2) * exp2(x)), torch_keeps=keeps_result)
def exp2(x: Tensor) -> Tensor:
    return torch.exp2(x)


@primitive(
    "unary.expm1",
    short_kernel="short.expm1",
    spellings="expm1",
    autocast="expm1",
    pullback=times(exp),
    torch_keeps=keeps_result,
)
def expm1(x: Tensor) -> Tensor:
    return torch.expm1(x)


@primitive("unary.log_slope", pullback=times(recip_slope))
def log_slope(x: Tensor) -> Tensor:
    return torch.reciprocal(x)


@primitive(
    "unary.log",
    short_kernel="short.log",
    spellings="log",
    autocast="log",
    pullback=times(log_slope),
    onnx=Onnx("Log"),
    torch_keeps=keeps_operands,
)
def log(x: Tensor) -> Tensor:
    """The natural logarithm."""
    return torch.log(x)


@primitive(
    "unary.log2",
    spellings="log2",
    autocast="log2",
    pullback=times(lambda x: log_slope(x) * math.log2(math.e)),
    torch_keeps=keeps_operands,
)
def log2(x: Tensor) -> Tensor:
    return torch.log2(x)


@primitive(
    "unary.log10",
    spellings="log10",
    autocast="log10",
    pullback=times(lambda x: log_slope(x) * math.log10(math.e)),
    torch_keeps=keeps_operands,
)
def log10(x: Tensor) -> Tensor:
    return torch.log10(x)


@primitive("unary.log1p_slope", pullback=times(lambda x: recip_slope(1 + x)))
def log1p_slope(x: Tensor) -> Tensor:
    return torch.reciprocal(1 + x)


@primitive(
    "unary.log1p",
    short_kernel="short.log1p",
    spellings="log1p",
    autocast="log1p",
    pullback=times(log1p_slope),
    torch_keeps=keeps_operands,
)
def log1p(x: Tensor) -> Tensor:
    return torch.log1p(x)


@primitive(
    "unary.sin",
    short_kernel="short.sin",
    spellings="sin",
    pullback=times(lambda x: cos(x)),
    onnx=Onnx("Sin"),
    torch_keeps=keeps_operands,
)
def sin(x: Tensor) -> Tensor:
    """The sine."""
    return torch.sin(x)


@primitive(
    "unary.cos",
    short_kernel="short.cos",
    spellings="cos",
    pullback=times(lambda x: -sin(x)),
    onnx=Onnx("Cos"),
    torch_keeps=keeps_operands,
)
def cos(x: Tensor) -> Tensor:
    """The cosine."""
    return torch.cos(x)


@primitive("unary.tan_slope", short_kernel="short.tan_slope", pullback=times(lambda x: 2 * tan(x) * tan_slope(x)))
def tan_slope(x: Tensor) -> Tensor:
    return 1 + torch.tan(x).square()


@primitive(
    "unary.tan",
    short_kernel="short.tan",
    spellings="tan",
    autocast="tan",
    pullback=times(tan_slope),
    onnx=Onnx("Tan"),
    torch_keeps=keeps_result,
)
def tan(x: Tensor) -> Tensor:
    """The tangent."""
    return torch.tan(x)


def _without_early_overflow(hyperbolic: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """On the CPU, torch's `sinh` and `cosh` overflow as soon as eˣ does, though they are only half of it."""
    clamped = x.clamp(-80, 80)
    return hyperbolic(clamped).mul_((x - clamped).abs_().exp_())


@primitive(
    "unary.sinh",
    short_kernel="short.sinh",
    spellings="sinh",
    autocast="sinh",
    pullback=times(lambda x: cosh(x)),
    onnx=Onnx("Sinh"),
    torch_keeps=keeps_operands,
)
def sinh(x: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return _without_early_overflow(torch.sinh, x)


@primitive(
    "unary.cosh",
    short_kernel="short.cosh",
    spellings="cosh",
    autocast="cosh",
    pullback=times(sinh),
    onnx=Onnx("Cosh"),
    torch_keeps=keeps_operands,
)
def cosh(x: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return _without_early_overflow(torch.cosh, x)


def _cubed(slope: Node, x: Node) -> Node:
    return _finite(x) * slope * slope * slope


@primitive("unary.asin_slope", pullback=times(lambda x: _cubed(asin_slope(x), x)))
def asin_slope(x: Tensor) -> Tensor:
    return torch.rsqrt((1 - x) * (1 + x))  # 1 - x² cancels near ±1


@primitive(
    "unary.asin",
    short_kernel="short.asin",
    spellings="asin arcsin",
    autocast="asin",
    pullback=times(asin_slope),
    onnx=Onnx("Asin"),
    torch_keeps=keeps_operands,
)
def asin(x: Tensor) -> Tensor:
    """The inverse sine."""
    return torch.asin(x)


@primitive(
    "unary.acos",
    short_kernel="short.acos",
    spellings="acos arccos",
    autocast="acos",
    pullback=times(lambda x: -asin_slope(x)),
    onnx=Onnx("Acos"),
    torch_keeps=keeps_operands,
)
def acos(x: Tensor) -> Tensor:
    """The inverse cosine."""
    return torch.acos(x)


@primitive("unary.atan_slope", pullback=times(lambda x: _finite(x) * atan_slope(x) * -2 * atan_slope(x)))
def atan_slope(x: Tensor) -> Tensor:
    return torch.hypot(x, x.new_ones(())).reciprocal().square()


@primitive(
    "unary.atan",
    short_kernel="short.atan",
    spellings="atan arctan",
    pullback=times(atan_slope),
    onnx=Onnx("Atan"),
    torch_keeps=keeps_operands,
)
def atan(x: Tensor) -> Tensor:
    """The inverse tangent."""
    return torch.atan(x)


@primitive("unary.asinh_slope", pullback=times(lambda x: -_cubed(asinh_slope(x), x)))
def asinh_slope(x: Tensor) -> Tensor:
    return torch.hypot(x, x.new_ones(())).reciprocal()  # 1 + x² overflows


@primitive(
    "unary.asinh",
    short_kernel="short.asinh",
    spellings="asinh arcsinh",
    pullback=times(asinh_slope),
    onnx=Onnx("Asinh"),
    torch_keeps=keeps_operands,
)
def asinh(x: Tensor) -> Tensor:
    """The inverse hyperbolic sine."""
    return inductor.logarithmic(torch.asinh, x) if inductor.may_compile(x) else torch.asinh(x)


@primitive("unary.acosh_slope", pullback=times(lambda x: -_cubed(acosh_slope(x), x)))
def acosh_slope(x: Tensor) -> Tensor:
    return torch.rsqrt(x - 1) * torch.rsqrt(x + 1)  # x² - 1 cancels near 1, and overflows


@primitive(
    "unary.acosh",
    short_kernel="short.acosh",
    spellings="acosh arccosh",
    pullback=times(acosh_slope),
    onnx=Onnx("Acosh"),
    torch_keeps=keeps_operands,
)
def acosh(x: Tensor) -> Tensor:
    """The inverse hyperbolic cosine."""
    return inductor.logarithmic(torch.acosh, x) if inductor.may_compile(x) else torch.acosh(x)


@primitive("unary.atanh_slope", pullback=times(lambda x: 2 * x * atanh_slope(x) * atanh_slope(x)))
def atanh_slope(x: Tensor) -> Tensor:
    return torch.reciprocal((1 - x) * (1 + x))


@primitive(
    "unary.atanh",
    short_kernel="short.atanh",
    spellings="atanh arctanh",
    pullback=times(atanh_slope),
    onnx=Onnx("Atanh"),
    torch_keeps=keeps_operands,
)
def atanh(x: Tensor) -> Tensor:
    """The inverse hyperbolic tangent."""
    return inductor.atanh(x) if inductor.may_compile(x) else torch.atanh(x)


@primitive("unary.erf_slope", pullback=times(lambda x: -2 * near(x) * erf_slope(x)))
def erf_slope(x: Tensor) -> Tensor:
    return 2 / math.sqrt(math.pi) * torch.exp(-x.clamp(-100, 100).square())


@primitive(
    "unary.erf",
    short_kernel="short.erf",
    spellings="erf",
    pullback=times(erf_slope),
    onnx=Onnx("Erf"),
    torch_keeps=keeps_operands,
)
def erf(x: Tensor) -> Tensor:
    """The error function."""
    return inductor.erf(x) if inductor.may_compile(x) and x.dtype == torch.float32 else torch.erf(x)


@primitive("unary.erfc", spellings="erfc", pullback=times(lambda x: -erf_slope(x)), torch_keeps=keeps_operands)
def erfc(x: Tensor) -> Tensor:
    return torch.erfc(x)


@composition(
    pullback=lambda g, x: (g * where((x < 0) | (x > 1), math.nan, log_slope(x * (1 - x))),), torch_keeps=keeps_operands
)
def logit(x: Node) -> Node:
    """Near ½ the quotient is near 1, and its logarithm would lose digits."""
    return where(abs(x - 0.5) < 0.25, 2 * atanh(2 * x - 1), log(x / (1 - x)))


@composition(pullback=lambda g, x, eps: (g * where((eps <= x) & (x <= 1 - eps), log_slope(x * (1 - x)), 0), None))
def clamped_logit(x: Node, eps: Node) -> Node:
    return logit(where(x < eps, eps, minimum(x, 1 - eps)))


@spelled("logit")
def _logit(input: Value, eps: float | None = None) -> Value:
    return record(logit, input) if eps is None or eps < 0 else record(clamped_logit, input, eps)
