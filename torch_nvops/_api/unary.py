"""The unary operations. Each takes `out=`, and `inplace=True` unless it gives bool."""

from torch import Tensor

from .._ops import FORWARDED, Forwarded, Spelling, arithmetic
from .._ops import unary as ops
from .._runtime.library import define_composite
from .enums import UnaryOperation, operator_name
from .operator import OPERATORS, Operator, public, spell_operator

exp = public(ops.exp)
log = public(ops.log)
sqrt = public(ops.sqrt)
recip = public(ops.recip)
abs = public(ops.abs)
neg = public(arithmetic.neg)
sin = public(ops.sin)
cos = public(ops.cos)
tan = public(ops.tan)
sinh = public(ops.sinh)
cosh = public(ops.cosh)
asin = public(ops.asin)
acos = public(ops.acos)
atan = public(ops.atan)
asinh = public(ops.asinh)
acosh = public(ops.acosh)
atanh = public(ops.atanh)
ceil = public(ops.ceil)
floor = public(ops.floor)
erf = public(ops.erf)
logical_not = public(arithmetic.logical_not)
sign = public(ops.sign)
round = public(ops.round)
isinf = public(arithmetic.isinf)
isnan = public(arithmetic.isnan)


def _operator_for(op: UnaryOperation | int | str) -> Operator:
    return OPERATORS[operator_name("unary", op, UnaryOperation)]


def unary(x: Tensor, op: UnaryOperation | int | str, *, inplace: bool = False, out: Tensor | None = None) -> Tensor:
    """The unary operation that `op` names.

    >>> nv.unary(torch.tensor([0.5, 1.5]), nv.UnaryOperation.ROUND)
    tensor([0., 2.])
    """
    return _operator_for(op).call(x, (), inplace, out)


FORWARDED[unary] = lambda x, op, **flags: Forwarded(_operator_for(op).function, (x,), flags)
spell_operator(
    define_composite("unary(Tensor x, int op) -> Tensor", unary),
    Spelling("unary", lambda x, op: _operator_for(op).spelling(x)),
)
