"""Powers, and the other functions of two numbers that are built on logarithms or on division.

`x ** 3` is two products, and `x ** -0.5` one root. Such an exponent is a part of the program, in the step `power`. Any
other is a number at run time, or a tensor, and takes the general `pow`.
"""

from typing import Any

import torch
from torch import Tensor

from .._ir.graph import Node
from .._ir.keeping import keeps_operands
from .._ir.op import Onnx, promoted
from .._ir.value import Value, as_operand, record, refuse
from .activations import sigmoid
from .arithmetic import eq, ne
from .records import Gradients, composition, in_result_type, primitive, refusing
from .selection import maximum, where
from .spelling import check_fits, operator, spelled
from .unary import exp, log, log1p, recip, round, rsqrt, sqrt

_PRODUCT_EXPONENTS = frozenset(range(-4, 9)) - {0}  # past these, the rounding errors of the products exceed pow's


def _pow_pullback(g: Node, a: Node, b: Node) -> Gradients:
    # The two limits that torch defines, with the operand that would give 0·inf kept out of the unused branch.
    has_reciprocal = abs(a) >= torch.finfo(a.dtype).tiny  # that of a subnormal number overflows
    by_base = b * pow(where(has_reciprocal | ne(b, 0), a, 1), b - 1)
    by_exponent = pow(a, b) * log(where(eq(a, 0) & (b >= 0), 1, a))
    return g * by_base, g * by_exponent


@primitive(
    "arithmetic.pow",
    sign="**",
    autocast="pow.Tensor_Tensor",
    pullback=_pow_pullback,
    onnx=Onnx("Pow", 2),
    torch_keeps=keeps_operands,
)
def pow(input: Tensor, exponent: Tensor) -> Tensor:
    return torch.pow(input, exponent)


def _raised(x: Node, exponent: float) -> Node:
    """By repeated squaring."""
    if exponent in (0.5, -0.5):
        return sqrt(x) if exponent > 0 else rsqrt(x)
    if exponent < 0:
        return _raised(recip(x), -exponent)
    if exponent <= 1:
        return x if exponent else x.constant(1)
    root = _raised(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


@composition(sign="**", types=promoted, autocast="pow.Tensor_Scalar", torch_keeps=keeps_operands)
def power(x: Node, exponent: Node, known: float) -> Node:
    """Products or a root. The exponent is also the step's detail; as an operand it only takes part in promotion."""
    return _raised(x, known)


def _is_float(operand: Value | float) -> bool:
    return operand.dtype.is_floating_point if isinstance(operand, Value) else isinstance(operand, float)


@spelled("pow")
def _pow(input: Any, exponent: Any) -> Value:
    input = as_operand("pow", input)
    exponent = as_operand("pow", exponent)
    on_integers = not (_is_float(input) or _is_float(exponent))
    if isinstance(exponent, Value):
        if on_integers:
            refuse("an integer to the power of a tensor of integers", "make one of them a float")
        return record(pow, input, exponent)

    if on_integers and exponent < 0:
        raise RuntimeError("pow: an integer cannot be raised to a negative integer")
    if on_integers:
        result = record(power, input, exponent, detail=int(exponent))
    elif exponent in _PRODUCT_EXPONENTS or exponent in (0.5, -0.5):
        result = record(power, input, exponent, detail=float(exponent))
    else:
        result = record(pow, input, exponent)
    if result.dtype not in (torch.float32, torch.float64):
        check_fits("pow", result, exponent)
    return result


operator("pow", _pow)
spelled("square")(lambda input: _pow(input, 2))


def _atan2_pullback(g: Node, y: Node, x: Node) -> Gradients:
    square = x * x + y * y
    # The gradient is 0 at the origin. The inner `where` keeps 0 / 0 out of the second derivative there.
    scaled = where(eq(square, 0), 0, g / where(eq(square, 0), 1, square))
    return scaled * x, -(scaled * y)


@primitive(
    "arithmetic.atan2",
    spellings="atan2 arctan2",
    autocast="atan2",
    widened_by_float32=True,
    pullback=_atan2_pullback,
    torch_keeps=keeps_operands,
)
def atan2(input: Tensor, other: Tensor) -> Tensor:
    return torch.atan2(input, other)


def _difference(a: Node, b: Node) -> Node:
    """0 for equal infinities."""
    infinite = eq(a, b) & ne(a - b, 0)
    return where(infinite, 0, a - b)


@composition(
    spellings="logaddexp",
    types=refusing(lambda _, dtype: not dtype.is_floating_point, "expected floats"),
    pullback=lambda g, a, b: (g * sigmoid(_difference(a, b)), g * sigmoid(-_difference(a, b))),
    torch_keeps=keeps_operands,
)
def logaddexp(input: Node, other: Node) -> Node:
    return maximum(input, other) + log1p(exp(-abs(_difference(input, other))))


# A remainder jumps where a comparison would, so its operands are converted as torch converts them.
_DIVIDES: dict[str, Any] = {
    "types": refusing(lambda _, dtype: dtype == torch.bool, "expected numbers"),
    "operands_as": in_result_type,
}


@primitive("arithmetic.fmod", pullback=lambda g, a, b: (g, -(g * round((a - fmod(a, b)) / b))), **_DIVIDES)
def fmod(input: Tensor, other: Tensor) -> Tensor:
    return torch.fmod(input, other)


@composition(sign="%", **_DIVIDES)
def remainder(input: Node, other: Node) -> Node:
    """It has the sign of the divisor, where `fmod` has the dividend's."""
    rest = fmod(input, other)
    return where(ne(rest, 0) & ((rest < 0) ^ (other < 0)), rest + other, rest)


spelled("fmod")(lambda input, other: record(fmod, input, other))
operator("mod", spelled("remainder")(lambda input, other: record(remainder, input, other)))
