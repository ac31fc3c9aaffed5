"""Reductions over any dimensions, and over all.

They are *staged*: one launch reduces, and a later one reads the result as a broadcast operand. Each
takes an `Over` as its last argument, which says from what shape it reduces to what shape:

    softmax over dim 0 of (8, 3)      largest = max_over(x, over)                (1, 3)
                                      powers  = exp(x − largest)                 (8, 3)
                                      result  = powers / sum_over(powers, over)  (8, 3)

Where a size shrinks to more than 1, neighbours are reduced in groups, as a group norm's channels are.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._ir.dtypes import Type
from .._ir.frames import Dims, Over, resized
from .._ir.graph import Node
from .._ir.keeping import keeps_operands, keeps_result
from .._ir.op import COUNT, Kind, Op, floating, of_first
from .._ir.shapes import Shape, broadcast
from .._ir.value import Value, leaf, record
from .arithmetic import eq, isinf
from .casts import detach
from .records import composition, primitive
from .reshaping import in_any_order, reshaped
from .selection import where
from .unary import exp, log, recip


def _shape_after(shapes: Sequence[Shape], detail: Any) -> Shape:
    if isinstance(detail, Dims):
        return detail.shape_after(shapes[0])
    _, groups = detail  # it was raised from code, and its last operand gives the shape
    return resized(shapes[-1], dict(groups))


_REDUCES: dict[str, Any] = {"kind": Kind.STAGED, "is_contiguous": True, "shape": _shape_after}
_primitive = partial(primitive, None, **_REDUCES)
staged_reduction = partial(composition, **_REDUCES)
staged_normalisation = partial(composition, kind=Kind.STAGED, types=of_first)


def type_of_sum(types: Sequence[Type], *_: Any) -> torch.dtype:
    return types[0].dtype if types[0].dtype.is_floating_point else torch.int64


def _reduce(reduce: Callable[[Tensor, list[int]], Tensor], x: Tensor, source: Shape, target: Shape) -> Tensor:
    """A reduction's formula. `reduce` keeps the dimensions that it is given, and is given at least one."""
    x = x.expand(1, *broadcast([x.shape, source]))
    sizes = (1,) * (len(source) - len(target)) + target
    dims = [dim for dim in range(-len(source), 0) if source[dim] != sizes[dim]]
    if dims and sizes[dims[0]] != 1:  # only the first is ever cut into groups, so the others keep their places
        x = x.unflatten(dims[0], (sizes[dims[0]], -1))
    return reduce(x, dims or [0]).reshape(target)


def count_of(x: Node, over: Over) -> Node:
    """How many elements are reduced together, in the type of x."""
    return x.graph.add(COUNT, (), x.dtype, over)


@_primitive(
    types=type_of_sum,
    autocast="sum.dim_IntList",
    pullback=lambda g, x, over: (repeated(g, over),),
    pushforward=lambda tangents, x, over: sum_over(tangents[0], detail=over),
)
def sum_over(x: Tensor, source: Shape, target: Shape) -> Tensor:
    return _reduce(partial(torch.sum, keepdim=True), x, source, target)


@_primitive(
    types=of_first,
    pullback=lambda g, x, over: (sum_over(g, detail=over.reversed()),),
    pushforward=lambda tangents, x, over: repeat_over(tangents[0], detail=over),
)
def repeat_over(x: Tensor, source: Shape, target: Shape) -> Tensor:
    """Gives each member of a group the group's value, which broadcasting cannot."""
    x = x.expand(broadcast([x.shape, source]))
    for dim in range(-len(source), 0):
        if source[dim] not in (1, target[dim]):
            x = x.repeat_interleave(target[dim] // source[dim], dim)
    return x


def repeated(statistic: Node, over: Over) -> Node:
    """A reduction's result, in a shape that broadcasts to its operand's."""
    members = over.target.ungrouped()
    return statistic if members == over.target else repeat_over(statistic, detail=Over(over.target, members))


def _share_of_max(x: Node, over: Over) -> Node:
    """Ties share evenly."""
    is_max = eq(x, max_over(x, detail=over)).to(x.dtype)
    return is_max * recip(sum_over(is_max, detail=over))


@_primitive(
    types=of_first,
    pullback=lambda g, x, over: (g * _share_of_max(x, over),),
    pushforward=lambda tangents, x, over: sum_over(tangents[0] * _share_of_max(x, over), detail=over),
    torch_keeps=keeps_operands,
)
def max_over(x: Tensor, source: Shape, target: Shape) -> Tensor:
    if 0 in source:
        return x.new_full(target, -math.inf if x.is_floating_point() else 0)
    return _reduce(partial(torch.amax, keepdim=True), x, source, target)


@staged_reduction(types=of_first, on_integers=lambda x, over: ~max_over(~x, detail=over), torch_keeps=keeps_operands)
def min_over(x: Node, over: Over) -> Node:
    return -max_over(-x, detail=over)


@staged_reduction()
def mean_over(x: Node, over: Over) -> Node:
    return sum_over(x, detail=over) / count_of(x, over)


# A mean and a variance that a kernel finds together, in one pass.


@_primitive(
    pullback=lambda g, x, over: (repeated(g / count_of(x, over), over),),
    pushforward=lambda tangents, x, over: mean_over(tangents[0], detail=over),
)
def centre_over(x: Tensor, source: Shape, target: Shape) -> Tensor:
    return _reduce(partial(torch.mean, keepdim=True), x, source, target)


def deviations(x: Node, over: Over) -> Node:
    return x - repeated(centre_over(x, detail=over), over)


def _variance(x: Tensor, dims: list[int]) -> Tensor:
    if x.numel() == 0:
        return x.mean(dims, keepdim=True)  # NaN, without torch's warning
    return x.var(dims, correction=0, keepdim=True)


@_primitive(
    pullback=lambda g, x, over: (repeated(2 * g / count_of(x, over), over) * deviations(x, over),),
    pushforward=lambda tangents, x, over: 2 * mean_over(tangents[0] * deviations(x, over), detail=over),
)
def variance_over(x: Tensor, source: Shape, target: Shape) -> Tensor:
    """The mean of the squared deviations."""
    return _reduce(_variance, x, source, target)


@staged_reduction(types=floating, autocast="logsumexp", torch_keeps=keeps_operands)
def logsumexp_over(x: Node, over: Over) -> Node:
    largest = detach(max_over(x, detail=over))
    shift = where(isinf(largest), 0, largest)
    return log(sum_over(exp(x - shift), detail=over)) + shift


@staged_normalisation(is_contiguous=True, autocast="softmax.int", torch_keeps=keeps_result)
def softmax_over(x: Node, over: Over) -> Node:
    powers = exp(x - detach(max_over(x, detail=over)))
    return powers * recip(sum_over(powers, detail=over))


@staged_normalisation(is_contiguous=True, autocast="log_softmax.int", torch_keeps=keeps_result)
def log_softmax_over(x: Node, over: Over) -> Node:
    shifted = x - detach(max_over(x, detail=over))
    return shifted - log(sum_over(exp(shifted), detail=over))


def record_over(op: Op, input: Value, dims: Sequence[int], keepdim: bool, *others: Any) -> Value:
    """A staged step over these dimensions, which count from the end."""
    detail = Dims(tuple(sorted(dims)))
    if keepdim or op.shape is None:
        return record(op, input, *others, detail=detail)
    kept = [dim for dim in range(-input.ndim, 0) if dim not in dims]
    if all(dim < other for dim in dims for other in kept):  # only leading dimensions go, which needs no view
        input = input if kept else in_any_order(input)
        dims = range(-input.ndim, -len(kept))
        return record(op, input, *others, detail=replace(detail, dims=tuple(dims), rank=len(kept)))
    return reshaped(record(op, input, *others, detail=detail), [input.shape[dim] for dim in kept])


def _of_all(op: Op, input: Value | Tensor) -> Value:
    input = leaf(input)
    return record_over(op, input, range(-input.ndim, 0), keepdim=False)


sum_of_all = partial(_of_all, sum_over)
mean_of_all = partial(_of_all, mean_over)
