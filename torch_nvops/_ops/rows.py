"""Reductions over the last dimension, and torch's spellings of the plain reductions over any.

A spelling records a step along rows where it can, since a kernel then reads each row only once.
Over other dimensions it records the staged form, from `reductions.py`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ir.frames import resized
from .._ir.graph import Node
from .._ir.keeping import keeps_operands, keeps_result
from .._ir.op import Kind, Op, floating, of_first
from .._ir.value import Value, leaf, record
from . import reductions
from .arithmetic import eq, isinf
from .casts import detach, to_dtype
from .records import composition, primitive
from .reductions import record_over, type_of_sum
from .reshaping import before_reshape, reshaped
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


@primitive(
    "row_reductions.row_sum",
    types=type_of_sum,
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
    torch_keeps=keeps_operands,
    **_REDUCES,
)
def row_max(x: Tensor) -> Tensor:
    return x.amax(-1, keepdim=True) if x.shape[-1:] != (0,) else x.new_full((*x.shape[:-1], 1), -math.inf)


@reduction(types=of_first, on_integers=lambda x: ~row_max(~x), torch_keeps=keeps_operands)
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


@reduction(types=floating, autocast="logsumexp", torch_keeps=keeps_operands)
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
    torch_keeps=keeps_result,
)
def softmax(x: Node) -> Node:
    powers = exp(x - row_max(x))
    return powers * recip(row_sum(powers))


@normalisation(
    is_contiguous=True,
    autocast="log_softmax.int",
    pullback=lambda g, x: (g - softmax(x) * row_sum(g),),
    pushforward=lambda tangents, x: tangents[0] - row_sum(softmax(x) * tangents[0]),
    torch_keeps=keeps_result,
)
def log_softmax(x: Node) -> Node:
    shifted = x - row_max(x)
    return shifted - log(row_sum(exp(shifted)))


class Forms(NamedTuple):
    """The two forms of one reduction or normalisation."""

    along_rows: Op
    staged: Op


def dimensions(name: str, input: Value, dim: int | Sequence[int] | None) -> list[int]:
    """Those that torch's `dim` names, counted from the end."""
    rank = max(input.ndim, 1)
    given = [*dim] if isinstance(dim, Sequence) else [] if dim is None else [dim]
    for each in given:
        if not -rank <= each < rank:
            raise IndexError(f"{name}: dim must be in [{-rank}, {rank - 1}], not {each}")
    found = {each % rank - rank for each in given}
    if len(found) < len(given):
        raise RuntimeError(f"{name}: a dimension appears twice in {dim}")
    return sorted(found or range(-rank, 0)) if input.ndim else []


def reduced(forms: Forms, name: str, input: Value, dim: Any, keepdim: bool, *others: Any) -> Value:
    """Records the form that suits the dimensions. `others` are its further operands."""
    input = leaf(input)
    dims = dimensions(name, input, dim)
    is_reduction = forms.staged.shape is not None
    is_total = is_reduction and len(dims) == input.ndim and (dim is None or input.ndim != 1)
    if is_total:
        result = record_over(forms.staged, input, dims, False, *others)
        return reshaped(result, [1] * input.ndim) if keepdim else result

    base, own_dims = before_reshape(input, dims)
    if own_dims == [-1]:
        result = record(forms.along_rows, base, *others)
    elif base is input:
        return record_over(forms.staged, input, dims, keepdim, *others)
    else:
        result = record_over(forms.staged, base, own_dims, True, *others)

    if not is_reduction:
        shape = input.shape
    elif keepdim:
        shape = resized(input.shape, dict.fromkeys(dims, 1))
    else:
        shape = [input.shape[each] for each in range(-input.ndim, 0) if each not in dims]
    return result if result.shape == shape else reshaped(result, shape)


def in_dtype(input: Value, dtype: torch.dtype | None, reduce: Callable[[Value], Value]) -> Value:
    return reduce(input) if dtype is None else retyped(reduce(to_dtype(input, dtype)), dtype)


def check_float(name: str, input: Value) -> None:
    if not input.dtype.is_floating_point:
        raise RuntimeError(f"{name}: the input must be a float, not {input.dtype}")


def _summing(name: str, forms: Forms) -> None:
    @spelled(name)
    def spelling(input: Value, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Value:
        if name == "mean":
            check_float(name, input if dtype is None else to_dtype(input, dtype))
        return in_dtype(input, dtype, lambda x: reduced(forms, name, x, dim, keepdim))


_summing("sum", Forms(row_sum, reductions.sum_over))
_summing("mean", Forms(mean, reductions.mean_over))


def _extreme(name: str, forms: Forms) -> None:
    @spelled(name)
    def spelling(input: Value, dim: Any = (), keepdim: bool = False) -> Value:
        if any(input.shape[each] == 0 for each in dimensions(name, input, dim)):
            error = IndexError if dim not in ((), [], None) else RuntimeError  # as in torch
            raise error(f"{name}: a dimension to reduce is empty, in shape {tuple(input.shape)}")
        return reduced(forms, name, input, None if dim in ((), []) else dim, keepdim)


_extreme("amax", Forms(row_max, reductions.max_over))
_extreme("amin", Forms(row_min, reductions.min_over))


@spelled("logsumexp")
def _logsumexp(input: Value, dim: Any, keepdim: bool = False) -> Value:
    return reduced(Forms(logsumexp, reductions.logsumexp_over), "logsumexp", input, dim, keepdim)


def _exponential(forms: Forms) -> None:
    name = forms.along_rows.name

    def spelling(input: Value, dim: int | None, dtype: torch.dtype | None = None) -> Value:
        check_float(name, input if dtype is None else to_dtype(input, dtype))
        return in_dtype(input, dtype, lambda x: reduced(forms, name, x, dim, True))

    @spelled(f"F.{name}")
    def functional(input: Value, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Value:
        implicit = 0 if input.ndim in (0, 1, 3) else 1
        return spelling(input, implicit if dim is None else dim, dtype)

    spelled(f"torch.{name} Tensor.{name} special.{name}")(spelling)


_exponential(Forms(softmax, reductions.softmax_over))
_exponential(Forms(log_softmax, reductions.log_softmax_over))
