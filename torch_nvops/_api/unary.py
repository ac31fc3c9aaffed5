"""The unary operations. Each takes `out=`, and `inplace=True` unless it gives bool."""

from torch import Tensor

from .._runtime.library import define_composite
from .enums import UnaryOperation, operator_name
from .operator import OPERATORS, register


@register
def exp(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """eˣ."""
    return OPERATORS["exp"].call(x, (), inplace, out)


@register
def log(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The natural logarithm."""
    return OPERATORS["log"].call(x, (), inplace, out)


@register
def sqrt(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """√x."""
    return OPERATORS["sqrt"].call(x, (), inplace, out)


@register
def recip(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """1 / x."""
    return OPERATORS["recip"].call(x, (), inplace, out)


@register
def abs(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """|x|. Its derivative at 0 is 0."""
    return OPERATORS["abs"].call(x, (), inplace, out)


@register
def neg(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """−x."""
    return OPERATORS["neg"].call(x, (), inplace, out)


@register
def sin(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The sine."""
    return OPERATORS["sin"].call(x, (), inplace, out)


@register
def cos(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The cosine."""
    return OPERATORS["cos"].call(x, (), inplace, out)


@register
def tan(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The tangent."""
    return OPERATORS["tan"].call(x, (), inplace, out)


@register
def sinh(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The hyperbolic sine."""
    return OPERATORS["sinh"].call(x, (), inplace, out)


@register
def cosh(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The hyperbolic cosine."""
    return OPERATORS["cosh"].call(x, (), inplace, out)


@register
def asin(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The inverse sine."""
    return OPERATORS["asin"].call(x, (), inplace, out)


@register
def acos(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The inverse cosine."""
    return OPERATORS["acos"].call(x, (), inplace, out)


@register
def atan(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The inverse tangent."""
    return OPERATORS["atan"].call(x, (), inplace, out)


@register
def asinh(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic sine."""
    return OPERATORS["asinh"].call(x, (), inplace, out)


@register
def acosh(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic cosine."""
    return OPERATORS["acosh"].call(x, (), inplace, out)


@register
def atanh(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The inverse hyperbolic tangent."""
    return OPERATORS["atanh"].call(x, (), inplace, out)


@register
def ceil(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The least integer that is not below x."""
    return OPERATORS["ceil"].call(x, (), inplace, out)


@register
def floor(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The greatest integer that is not above x."""
    return OPERATORS["floor"].call(x, (), inplace, out)


@register
def erf(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The error function."""
    return OPERATORS["erf"].call(x, (), inplace, out)


@register
def logical_not(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """x == 0, as bool."""
    return OPERATORS["logical_not"].call(x, (), inplace, out)


@register
def sign(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """−1, 0 or 1. Unlike `torch.sign`, NaN gives NaN."""
    return OPERATORS["sign"].call(x, (), inplace, out)


@register
def round(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The nearest integer; of two, the even one."""
    return OPERATORS["round"].call(x, (), inplace, out)


@register
def isinf(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """Whether x is ±inf, as bool."""
    return OPERATORS["isinf"].call(x, (), inplace, out)


@register
def isnan(x: Tensor, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """Whether x is NaN, as bool."""
    return OPERATORS["isnan"].call(x, (), inplace, out)


def unary(x: Tensor, op: UnaryOperation | int | str, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The unary operation that `op` names.

    >>> nv.unary(torch.tensor([0.5, 1.5]), nv.UnaryOperation.ROUND)
    tensor([0., 2.])
    """
    return OPERATORS[operator_name("unary", op, UnaryOperation)].call(x, (), inplace, out)


define_composite("unary(Tensor x, int op) -> Tensor", unary)
