"""Reductions over the last dimension, what is made of them, and the total that may end a loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._ir.dtypes import HALVES, Type
from .._ir.graph import Node
from .._ir.op import Kind, Op, floating, of_first
from .._ir.value import Value, record, refuse
from .arithmetic import div, eq, isinf, mul, neg
from .casts import detach, to_dtype
from .records import composition, primitive
from .reshaping import View, pending, reshaped
from .selection import where
from .spelling import retyped, spelled
from .unary import exp, log, recip

_REDUCES: dict[str, Any] = {
    "kind": Kind.REDUCTION,
    "is_contiguous": True,
    "shape": lambda shapes, _: (*shapes[0][:-1], 1),
}
reduction = partial(composition, **_REDUCES)
normalisation = partial(composition, kind=Kind.REDUCTION, shape=lambda shapes, _: shapes[0], types=of_first)


def _of_sum(types: Sequence[Type], *_: Any) -> torch.dtype:
    return types[0].dtype if types[0].dtype.is_floating_point else torch.int64


@primitive(
    "row_reductions.row_sum",
    types=_of_sum,
    autocast="sum.dim_IntList",
    pullback=lambda g, x: (g,),
    pushforward=lambda tangents, x: row_sum(tangents[0]),
    **_REDUCES,
)
def row_sum(x: Tensor) -> Tensor:
    return x.contiguous().sum(-1, keepdim=True)  # torch's order of summation depends on the layout


def _share_of_max(x: Node) -> Node:
    """Ties share evenly."""
    is_max = eq(x, row_max(x)).to(x.dtype)
    return is_max * recip(row_sum(is_max))


@primitive(
    "row_reductions.row_max",
    types=of_first,
    pullback=lambda g, x: (g * _share_of_max(x),),
    pushforward=lambda tangents, x: row_sum(tangents[0] * _share_of_max(x)),
    **_REDUCES,
)
def row_max(x: Tensor) -> Tensor:
    return x.amax(-1, keepdim=True) if x.shape[-1:] != (0,) else x.new_full((*x.shape[:-1], 1), -math.inf)


@reduction(types=of_first, on_integers=lambda x: ~row_max(~x))
def row_min(x: Node) -> Node:
    return -row_max(-x)


@reduction()
def mean(x: Node) -> Node:
    return row_sum(x) / x.width


def shifted_exponentials(x: Node) -> tuple[Node, Node]:
    """A shift, which is the row's maximum unless that is infinite, and the sum of exp(x − shift)."""
    largest = detach(row_max(x))
    shift = where(isinf(largest), 0, largest)
    return shift, row_sum(exp(x - shift))


@reduction(types=floating, autocast="logsumexp")
def logsumexp(x: Node) -> Node:
    shift, powers = shifted_exponentials(x)
    return log(powers) + shift


def _through_softmax(g: Node, x: Node) -> Node:
    """The Jacobian is symmetric, so this serves both ways."""
    y = softmax(x)
    return y * (g - row_sum(g * y))


@normalisation(
    is_contiguous=True,
    autocast="softmax.int",
    pullback=lambda g, x: (_through_softmax(g, x),),
    pushforward=lambda tangents, x: _through_softmax(tangents[0], x),
)
def softmax(x: Node) -> Node:
    powers = exp(x - row_max(x))
    return powers * recip(row_sum(powers))


@normalisation(
    is_contiguous=True,
    autocast="log_softmax.int",
    pullback=lambda g, x: (g - softmax(x) * row_sum(g),),
    pushforward=lambda tangents, x: tangents[0] - row_sum(softmax(x) * tangents[0]),
)
def log_softmax(x: Node) -> Node:
    shifted = x - row_max(x)
    return shifted - log(row_sum(exp(shifted)))


def _scaled(x: Node, factor: Node | None = None) -> Node:
    return x * factor if factor else x


def _after_total(op: Op, operands: Sequence[Any], _: Any) -> Value:
    """A sign or a number moves into the sum, as losses often end in one."""
    values, numbers = ([each for each in operands if isinstance(each, Value) == wanted] for wanted in (True, False))
    scales = op is neg or (op is mul and numbers) or (op is div and any(numbers) and operands[0] is values[0])
    if scales and values[0].dtype.is_floating_point:
        summed, *factor = values[0].operands
        scale = -1.0 if op is neg else numbers[0] if op is mul else 1 / numbers[0]
        return record(total, summed, math.prod(factor) * scale)
    refuse(
        "a step after a sum or mean of all elements",
        "return that and go on outside, or reduce the last dimension with dim=-1, keepdim=True",
    )


# A total's code computes its terms. They are summed as they are written, like the gradient of a broadcast operand.
terms = Op("terms", definition=_scaled, types=_of_sum)
total = Op("total", Kind.REDUCTION, definition=_scaled, types=_of_sum, shape=lambda *_: (), intercept=_after_total)


def sum_of_all(input: Value) -> Value:
    if (
        input.dtype in HALVES
        and (device := input.device.type) in row_sum.widened_on
        and torch.is_autocast_enabled(device)
    ):
        input = retyped(input, torch.float32)
    return record(total, input)


@dataclass(frozen=True)
class _OverZero(View):
    def of(self, tensor: Tensor) -> Tensor:
        return tensor / 0


def mean_of_all(input: Value) -> Value:
    count = input.shape.numel()
    return record(total, input, 1 / count) if count else pending(record(total, input), _OverZero())


def _dimensions(name: str, input: Value, dim: Any) -> set[int]:
    rank = max(input.ndim, 1)
    if type(dim) is int and -rank <= dim < rank:
        return {dim % rank}
    dims = [*dim] if isinstance(dim, Sequence) else [] if dim is None else [dim]
    for each in dims:
        if not -rank <= each < rank:
            raise IndexError(f"{name}: dim must be in [{-rank}, {rank - 1}], not {each}")
    if len(found := {each % rank for each in dims}) < len(dims):
        raise RuntimeError(f"{name}: a dimension appears twice in {dim}")
    return found or set(range(rank))


def over_rows(op: Op, name: str, input: Value, dim: Any, keepdim: bool, *others: Any, detail: Any = None) -> Value:
    if _dimensions(name, input, dim) != {max(input.ndim, 1) - 1}:
        refuse(
            f"{name} over {'all dimensions' if dim is None else f'dim {dim}'}",
            "only the last dimension can be reduced, so move or flatten yours to the end before the call",
        )
    result = record(op, input if input.ndim else reshaped(input, (1,)), *others, detail=detail)
    return result if keepdim and input.ndim else reshaped(result, result.shape[:-1])


def in_dtype(input: Value, dtype: torch.dtype | None, reduce: Callable[[Value], Value]) -> Value:
    return reduce(input) if dtype is None else retyped(reduce(to_dtype(input, dtype)), dtype)


def check_float(name: str, input: Value) -> None:
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"{name}: the input must be a float, not {input.dtype}")


def _summing(name: str, op: Op, of_all: Callable[[Value], Value]) -> None:
    @spelled(name)
    def spelling(input: Value, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
        input = input if dtype is None else to_dtype(input, dtype)
        if op is mean:
            check_float(name, input)
        if dim is None or len(_dimensions(name, input, dim)) == input.ndim > 1:
            result = of_all(input)
            if dtype not in (None, result.dtype):
                refuse(f"{name} of all elements into {dtype}", "cast the result outside")
            return reshaped(result, [1] * input.ndim) if keepdim else result
        return retyped(result := over_rows(op, name, input, dim, keepdim), dtype or result.dtype)


_summing("sum", row_sum, sum_of_all)
_summing("mean", mean, mean_of_all)


def _extreme(name: str, op: Op) -> None:
    @spelled(name)
    def spelling(input: Value, dim: Any = (), keepdim: bool = False) -> Value:
        result = over_rows(op, name, input, dim, keepdim)
        if input.shape[-1:] == (0,):
            raise IndexError(f"{name}: the last dimension is empty")
        return result


_extreme("amax", row_max)
_extreme("amin", row_min)


@spelled("logsumexp")
def _logsumexp(input: Value, dim: Any, keepdim: bool = False) -> Value:
    return over_rows(logsumexp, "logsumexp", input, dim, keepdim)


def _exponential(op: Op) -> None:
    def spelling(input: Value, dim: int | None, dtype: torch.dtype | None = None) -> Value:
        check_float(op.name, input if dtype is None else to_dtype(input, dtype))
        return in_dtype(input, dtype, lambda x: over_rows(op, op.name, x, dim, True))

    @spelled(f"F.{op.name}")
    def functional(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
        return spelling(input, int(input.ndim not in (0, 1, 3)) if dim is None else dim, dtype)

    spelled(" ".join(f"{place}.{op.name}" for place in ("torch", "Tensor", "special")))(spelling)


_exponential(softmax)
_exponential(log_softmax)
