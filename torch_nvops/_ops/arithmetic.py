"""Sums, products, quotients, comparisons and logic, with Python's operators for them."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._ir.dtypes import Type, promote
from .._ir.graph import Node
from .._ir.keeping import Kept, UnfusedCall
from .._ir.op import Onnx, Op, boolean, promoted
from .._ir.value import Value, record, refuse
from .records import composition, primitive, refusing
from .spelling import Operand, check_fits, operator, plainly, spelled

_binary = partial(primitive, types=promoted)
_without_bool = refusing(lambda types, _: any(each.dtype == torch.bool for each in types), "use ^ or ~ on bool")


@_binary(
    "arithmetic.add",
    sign="+",
    scalars_on_cpu="rounded",
    scalars_on_gpu="kept",
    pullback=lambda g, a, b: (g, g),
    onnx=Onnx("Add", 2),
    has_torchs_bits=True,
    passes_gradient_on=True,
)
def add(input: Tensor, other: Tensor) -> Tensor:
    return input + other


@_binary(
    "arithmetic.sub",
    sign="-",
    scalars_on_cpu="rounded",
    scalars_on_gpu="kept",
    types=_without_bool,
    pullback=lambda g, a, b: (g, -g),
    onnx=Onnx("Sub", 2),
    has_torchs_bits=True,
)
def sub(input: Tensor, other: Tensor) -> Tensor:
    return input - other


def _keeps_other_factors(call: UnfusedCall) -> Kept:
    if len(call.operands) < 2:  # the other is a number
        return Kept()
    return Kept([1 - place for place in (1, 0) if call.needs[place]])


def _keeps_divisor(call: UnfusedCall) -> Kept:
    """And the dividend, for the divisor's own gradient."""
    if len(call.operands) < 2:
        return Kept()
    return Kept([0, 1] if call.needs[1] else [1])


@_binary(
    "arithmetic.mul",
    sign="*",
    scalars_on_cpu="kept",
    scalars_on_gpu="kept",
    spellings="mul multiply",
    pullback=lambda g, a, b: (g * b, g * a),
    onnx=Onnx("Mul", 2),
    torch_keeps=_keeps_other_factors,
    has_torchs_bits=True,
)
def mul(input: Tensor, other: Tensor) -> Tensor:
    return input * other


@primitive(
    "arithmetic.div",
    short_kernel="arithmetic.short_div",
    is_exact=True,
    sign="/",
    scalars_on_cpu="kept",
    scalars_on_gpu="rounded",  # that is the dividend: a divisor becomes a factor
    spellings="true_divide",
    pullback=lambda g, a, b: (g / b, -(g * (a / b / b))),
    onnx=Onnx("Div", 2),
    torch_keeps=_keeps_divisor,
    has_torchs_bits=True,
)
def div(input: Tensor, other: Tensor) -> Tensor:
    return input / other


@composition(sign="/", operands_as=lambda _, dtype: [dtype, torch.float64])
def times_reciprocal(input: Node, other: Node) -> Node:
    """How a GPU divides by a tensor that lies on the CPU."""
    return input * (1 / other).to(input.dtype)


@_binary(
    "unary.neg",
    spellings="neg negative",
    types=_without_bool,
    on_integers=lambda x: 0 - x,
    pullback=lambda g, x: (-g,),
    onnx=Onnx("Neg"),
    has_torchs_bits=True,
)
def neg(x: Tensor) -> Tensor:
    """−x."""
    return torch.neg(x)


@primitive("arithmetic.fma", types=promoted, pullback=lambda g, a, b, c: (g * b, g * a, g))
def fma(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """a · b + c, for where torch rounds once too."""
    return torch.addcmul(c, a, b)


def _without_factor(types: Sequence[Type], _: Any, default: torch.dtype) -> torch.dtype:
    """The last operand is a number that takes no part in promotion."""
    return promote(types[:-1], default)


@composition(types=_without_factor, scalars_on_gpu="kept")
def add_scaled(input: Node, other: Node, alpha: Node) -> Node:
    return fma(other, alpha, input)


def _with_alpha(op: Op, input: Operand, other: Operand, alpha: float) -> Value:
    """input + alpha · other, or input − alpha · other."""
    plain = record(op, input, other)
    if type(alpha) is int and alpha == 1:
        return plain
    dtype = plain.dtype
    is_misplaced_bool = isinstance(alpha, bool) and dtype != torch.bool
    is_misplaced_float = isinstance(alpha, float) and not dtype.is_floating_point
    if is_misplaced_bool or is_misplaced_float:
        raise RuntimeError(f"{op.name}: alpha must not be a {type(alpha).__name__} for a result of {dtype}")
    alpha = -alpha if op is sub else alpha
    check_fits(op.name, plain, alpha, cpu_only=True)
    return record(add_scaled, input, other, alpha)


@spelled("add")
def _add(input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    return _with_alpha(add, input, other, alpha)


@spelled("sub subtract")
def _sub(input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    return _with_alpha(sub, input, other, alpha)


@spelled("rsub")
def _rsub(input: Operand, other: Operand, *, alpha: float = 1) -> Value:
    return _sub(other, input, alpha=alpha)


@spelled("div divide")
def _div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Value:
    if rounding_mode is not None:
        refuse(f"div with rounding_mode={rounding_mode!r}", "write (a / b).floor() or (a / b).trunc()")
    return record(div, input, other)


@composition(
    types=refusing(lambda _, dtype: dtype == torch.bool, "expected numbers", _without_factor),
    scalars_on_gpu="kept",
    autocast="addcmul",
    widened_by_float32=True,
)
def addcmul(input: Node, tensor1: Node, tensor2: Node, value: Node) -> Node:
    return fma(value * tensor1, tensor2, input)


def _divides_integers(types: Sequence[Type], _: torch.dtype) -> bool:
    return not (types[1].dtype.is_floating_point or types[2].dtype.is_floating_point)


@composition(
    types=refusing(_divides_integers, "tensor1 or tensor2 must be a float", _without_factor),
    autocast="addcdiv",
    widened_by_float32=True,
)
def addcdiv(input: Node, tensor1: Node, tensor2: Node, value: Node) -> Node:
    return input + value * tensor1 / tensor2


def _with_value(op: Op) -> Callable[..., Value]:
    """The spelling of `addcmul` or `addcdiv`."""

    def spelling(input: Value, tensor1: Value, tensor2: Value, *, value: float = 1) -> Value:
        result = record(op, input, tensor1, tensor2, value)
        check_fits(op.name, result, value, dtype=torch.float32 if result.dtype == torch.float16 else None)
        return result

    return spelling


spelled("addcmul")(_with_value(addcmul))
spelled("addcdiv")(_with_value(addcdiv))


def _in_common_type(types: Sequence[Type], _: torch.dtype) -> list[torch.dtype]:
    """As torch compares: in bfloat16, x == 0.1 holds where x is the nearest number to 0.1."""
    return [promote(types, torch.float32)] * len(types)


COMPARES: dict[str, Any] = {
    "types": boolean,
    "operands_as": _in_common_type,
    "rounds_operands": True,
    "has_torchs_bits": True,
}


@_binary("arithmetic.lt", sign="<", spellings="lt less", onnx=Onnx("Less", 2), **COMPARES)
def lt(input: Tensor, other: Tensor) -> Tensor:
    return input < other


@_binary("arithmetic.le", sign="<=", spellings="le less_equal", onnx=Onnx("LessOrEqual", 2), **COMPARES)
def le(input: Tensor, other: Tensor) -> Tensor:
    return input <= other


@_binary("arithmetic.eq", sign="==", spellings="eq", onnx=Onnx("Equal", 2), **COMPARES)
def eq(input: Tensor, other: Tensor) -> Tensor:
    return input == other


@_binary("arithmetic.ne", sign="!=", spellings="ne not_equal", onnx=Onnx(otherwise=lambda a, b: ~eq(a, b)), **COMPARES)
def ne(input: Tensor, other: Tensor) -> Tensor:
    return input != other


@composition(sign=">", spellings="gt greater", **COMPARES)
def gt(input: Node, other: Node) -> Node:
    return other < input


@composition(sign=">=", spellings="ge greater_equal", **COMPARES)
def ge(input: Node, other: Node) -> Node:
    return other <= input


@composition(spellings="isnan", on_integers=lambda x: x < x, onnx=Onnx("IsNaN"), **COMPARES)
def isnan(x: Node) -> Node:
    """Whether x is NaN, as bool."""
    return ne(x, x)


@composition(spellings="isinf", on_integers=lambda x: x < x, onnx=Onnx("IsInf"), **COMPARES)
def isinf(x: Node) -> Node:
    """Whether x is ±inf, as bool."""
    return eq(abs(x), math.inf)


@composition(spellings="isfinite", on_integers=lambda x: x <= x, **COMPARES)
def isfinite(x: Node) -> Node:
    return abs(x) < math.inf


@composition(spellings="logical_not", **COMPARES)
def logical_not(x: Node) -> Node:
    """x == 0, as bool."""
    return eq(x, 0)


_ON_BITS: dict[str, Any] = {
    "types": refusing(lambda _, dtype: dtype.is_floating_point, "expected integers or bool"),
    "takes_bool": True,
    "has_torchs_bits": True,
}
_bitwise = partial(_binary, pullback=lambda *_: (None, None), **_ON_BITS)


@_bitwise("arithmetic.bitwise_and", sign="&", spellings="bitwise_and", onnx=Onnx("And", 2))
def bitwise_and(input: Tensor, other: Tensor) -> Tensor:
    return input & other


@_bitwise("arithmetic.bitwise_or", sign="|", spellings="bitwise_or", onnx=Onnx("Or", 2))
def bitwise_or(input: Tensor, other: Tensor) -> Tensor:
    return input | other


@_bitwise("arithmetic.bitwise_xor", sign="^", spellings="bitwise_xor", onnx=Onnx("Xor", 2))
def bitwise_xor(input: Tensor, other: Tensor) -> Tensor:
    return input ^ other


@composition(spellings="bitwise_not", on_integers=lambda x: x ^ -1, **_ON_BITS)
def bitwise_not(x: Node) -> Node:
    return x ^ True


def _logical(op: Op) -> Callable[..., Value]:
    """The spelling of `logical_and` and its like, from the operation on bool."""

    @composition(name=op.name.replace("bitwise", "logical"), **COMPARES)
    def on_numbers(input: Node, other: Node) -> Node:
        return op(ne(input, 0), ne(other, 0))

    def spelling(input: Value, other: Value) -> Value:
        return record(op if input.dtype == other.dtype == torch.bool else on_numbers, input, other)

    return spelling


# Python's operators

for _name, _op in (("and", bitwise_and), ("or", bitwise_or), ("xor", bitwise_xor)):
    spelled(f"logical_{_name}")(_logical(_op))
    operator(_name, partial(record, _op))
for _op in (add, sub, mul, lt, le, gt, ge, eq, ne):
    operator(_op.name, partial(record, _op))
operator("truediv", partial(record, div))
operator("neg", plainly(neg))
operator("invert", plainly(bitwise_not))
spelled("positive Tensor.__pos__", "numbers")(lambda input: input)
