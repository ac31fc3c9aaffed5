"""Operations that choose among their operands.

Their pullbacks select with a comparison too. So no infinite gradient meets a zero slope, and backward can save the
comparison's bit in place of its operands.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._ir.dtypes import HALVES, Type, Weight, computed_in, promote
from .._ir.graph import Node
from .._ir.keeping import keeps_mask, keeps_operands
from .._ir.op import Onnx, Op, TypeRule, of_first, promoted
from .._ir.value import Value, record, refuse
from .arithmetic import eq, isnan
from .casts import contiguous, copy
from .records import Gradients, composition, in_result_type, primitive, refusing
from .spelling import SPELLINGS, Spelling, check_fits, spelled

# Before torch 2.14, clamp gave x all of the gradient at a bound. Now it gives none, or half if the bound is a tensor.
_CLAMP_IS_STRICT = torch.__version__ >= "2.14.0a0"
# From torch 2.15, a bound beyond an integer type's range does not bind. Before, it wrapped around or was refused.
_CLAMP_SATURATES = torch.__version__ >= "2.15.0a0"


def with_mask_at(position: int, rule: TypeRule) -> dict[str, Any]:
    """The rules of an operation that takes one bool operand among others. `rule` gives the result's type."""

    def operands_as(types: Sequence[Type], dtype: torch.dtype) -> list[torch.dtype]:
        work = computed_in(dtype) if dtype.is_floating_point else dtype
        return [torch.bool if i == position else work for i in range(len(types))]

    types = refusing(lambda types, _: types[position].dtype != torch.bool, "the mask must be bool", rule)
    return {"types": types, "operands_as": operands_as, "takes_bool": True}


@primitive(
    "arithmetic.where",
    pullback=lambda g, condition, a, b: (None, where(condition, g, 0), where(condition, 0, g)),
    onnx=Onnx("Where", 3),
    torch_keeps=keeps_mask,
    has_torchs_bits=True,
    **with_mask_at(0, lambda types, _, default: promote(types[1:], default)),
)
def where(condition: Tensor, input: Tensor, other: Tensor) -> Tensor:
    return torch.where(condition, input, other)


@spelled("torch.where")
def _where(condition: Value, input: Any = None, other: Any = None) -> Value:
    if input is None:
        refuse("where with one argument", "select with torch.where(condition, a, b)")
    result = record(where, condition, input, other)
    if result.dtype not in HALVES:
        check_fits("where", result, input, other)
    return result


spelled("Tensor.where")(lambda input, condition, other: _where(condition, input, other))


@composition(torch_keeps=keeps_mask, has_torchs_bits=True, **with_mask_at(1, of_first))
def masked_fill(input: Node, mask: Node, value: Node) -> Node:
    return where(mask, value, input)


@spelled("masked_fill")
def _masked_fill(input: Value, mask: Value, value: Any) -> Value:
    if getattr(value, "ndim", 0):
        raise RuntimeError(f"masked_fill: value must be a number or have no dimensions, not shape {tuple(value.shape)}")
    check_fits("masked_fill", input, value)
    return record(masked_fill, input, mask, value)


# Out of place, torch fills a contiguous copy.
SPELLINGS[torch.masked_fill] = SPELLINGS[Tensor.masked_fill] = Spelling(
    "masked_fill", lambda input, mask, value: record(contiguous, _masked_fill(input, mask, value))
)


def _shared_at_ties(g: Node, loses: Node, wins: Node) -> Gradients:
    """The gradients of two rivals, from where the first `loses` and where it `wins`. A tie gives each a half."""
    tied = where(loses | wins, g, g * 0.5)
    return where(loses, 0, tied), where(wins, 0, tied)


_extremum = partial(primitive, types=promoted)


@_extremum(
    "arithmetic.maximum",
    spellings="maximum",
    pullback=lambda g, a, b: _shared_at_ties(g, a < b, a > b),
    onnx=Onnx("Max", 2),
    torch_keeps=keeps_operands,
    has_torchs_bits=True,
)
def maximum(input: Tensor, other: Tensor) -> Tensor:
    return torch.maximum(input, other)


@_extremum(
    "arithmetic.minimum",
    spellings="minimum",
    pullback=lambda g, a, b: _shared_at_ties(g, a > b, a < b),
    onnx=Onnx("Min", 2),
    torch_keeps=keeps_operands,
    has_torchs_bits=True,
)
def minimum(input: Tensor, other: Tensor) -> Tensor:
    return torch.minimum(input, other)


def _spell_for_two_tensors(op: Op, name: str) -> None:
    """`torch.max(a, b)` is elementwise, while `torch.max(a, dim)` reduces and also gives indices."""

    @spelled(name)
    def spelling(input: Value, other: Any = None, *args: Any, **kwargs: Any) -> Value:
        if not isinstance(other, Tensor | Value):
            refuse(f"{name} as a reduction", f"write a{name}(-1), which gives no indices")
        return record(op, input, other)


_spell_for_two_tensors(maximum, "max")
_spell_for_two_tensors(minimum, "min")


def _clamp_min_pullback(g: Node, x: Node, low: Node) -> Gradients:
    return _where_in_order(g, low, x), where(x < low, g, 0)


def _clamp_max_pullback(g: Node, x: Node, high: Node) -> Gradients:
    return _where_in_order(g, x, high), where(high < x, g, 0)


def _where_in_order(g: Node, lesser: Node, greater: Node) -> Node:
    return where(lesser < greater if _CLAMP_IS_STRICT else lesser <= greater, g, 0)


def _clamp_pullback(g: Node, x: Node, low: Node, high: Node) -> Gradients:
    """Where the bounds are crossed, the result is `high`."""
    crossed = high < low
    if not _CLAMP_IS_STRICT:
        return (
            where((low <= x) & (x <= high), g, 0),
            where((x < low) & (low < high), g, 0),
            where((x > high) | crossed, g, 0),
        )
    at_low = eq(x, low) & (low < high)
    at_high = eq(x, high) & (low < high)
    shared = where(at_low | at_high, g * 0.5, g)
    return (
        where((x < low) | (x > high), 0, shared),
        where(((x < low) & ~crossed) | at_low, shared, 0),
        where((x > high) | crossed | at_high, shared, 0),
    )


# A bound is rounded as in a comparison.
_clamping = partial(
    composition, types=refusing(lambda _, dtype: dtype == torch.bool, "expected numbers"), operands_as=in_result_type
)


@_clamping(pullback=_clamp_min_pullback, torch_keeps=keeps_operands, has_torchs_bits=True)
def clamp_min(x: Node, low: Node) -> Node:
    return maximum(x, low)


@_clamping(pullback=_clamp_max_pullback, torch_keeps=keeps_operands, has_torchs_bits=True)
def clamp_max(x: Node, high: Node) -> Node:
    return minimum(x, high)


@_clamping(pullback=_clamp_pullback, torch_keeps=keeps_operands, has_torchs_bits=True)
def clamp(x: Node, low: Node, high: Node) -> Node:
    return minimum(maximum(x, low), high)


def number_bounds(operation: str, dtype: torch.dtype, low: Any, high: Any) -> tuple[Any, Any]:
    """The bounds as torch takes them for an input of this type. Either may be None."""
    if dtype.is_floating_point:
        return low, high
    if isinstance(low, float) or isinstance(high, float):  # one float promotes the input before either bound applies
        low, high = (float(each) if isinstance(each, int) else each for each in (low, high))
    elif _CLAMP_SATURATES and dtype != torch.bool:
        limits = torch.iinfo(dtype)
        if high is not None and high < limits.min:
            raise RuntimeError(f"{operation}: {high} cannot be converted to {dtype} without overflow")
        low = None if low is None else max(low, limits.min)
        high = None if high is None else min(high, limits.max)
    return low, high


@spelled("clamp clip")
def _clamp(input: Value, min: Any = None, max: Any = None) -> Value:
    if min is None and max is None:
        raise RuntimeError("clamp: at least one of min and max must be given")
    if isinstance(min, Tensor | Value) or isinstance(max, Tensor | Value):
        if min is not None and max is not None:
            return record(clamp, input, min, max)
        extremum = record(minimum, input, max) if min is None else record(maximum, input, min)
        if _CLAMP_IS_STRICT or extremum.dtype == torch.bool:  # it shares the gradient at a tie, as these do
            return extremum
    else:
        min, max = number_bounds("clamp", input.dtype, min, max)
    for op, bound in ((clamp_min, min), (clamp_max, max)):
        if bound is not None:
            input = record(op, input, bound)
    check_fits("clamp", input, min, max, cpu_only=True)
    return input


spelled("clamp_min")(lambda input, min: _clamp(input, min=min))
spelled("clamp_max")(lambda input, max: _clamp(input, max=max))


@composition(types=of_first, rounds_operands=True)
def nan_to_num(x: Node, nan: Node, posinf: Node, neginf: Node) -> Node:
    return where(isnan(x), nan, where(eq(x, math.inf), posinf, where(eq(x, -math.inf), neginf, x)))


@spelled("nan_to_num")
def _nan_to_num(input: Value, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Value:
    if not input.dtype.is_floating_point:
        return record(copy, input)
    largest = torch.finfo(input.dtype).max
    posinf = largest if posinf is None else posinf
    neginf = -largest if neginf is None else neginf
    return record(nan_to_num, input, nan or 0.0, posinf, neginf)


def _is_refused_by_lerp(types: Sequence[Type], dtype: torch.dtype) -> bool:
    start, end, share = types
    if start.dtype != end.dtype:
        return True
    if share.weight == Weight.TENSOR and share.dtype != start.dtype:
        return True
    # Integers pass only where a float tensor without dimensions promotes them.
    is_promoted = dtype.is_floating_point and share.weight != Weight.NUMBER
    return not (start.dtype.is_floating_point or is_promoted)


@composition(
    spellings="lerp",
    types=refusing(_is_refused_by_lerp, "the tensors must be of one floating-point type"),
    pullback=lambda g, start, end, weight: (g * (1 - weight), g * weight, g * (end - start)),
)
def lerp(start: Node, end: Node, weight: Node) -> Node:
    """From whichever end is nearer, so that a weight of 1 gives `end` exactly."""
    return where(abs(weight) < 0.5, start + weight * (end - start), end - (end - start) * (1 - weight))
