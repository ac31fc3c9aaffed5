"""Views that no kernel computes: reshapes, transposes, expansions and slices of the leading dimensions.

Such a view stays *pending*. As a result, it is taken of the computed tensor. As an operand, it is pushed down to the
leaves, where it is torch's own view: the transpose of a + b is the sum of their transposes.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from operator import is_not
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._ir.dtypes import TENSOR_TYPES
from .._ir.op import OPS, Kind, Op
from .._ir.shapes import Shape, broadcast
from .._ir.value import Refusal, Value, leaf, record, refuse, upstream

_EMPTY = 2**61 - 1  # a prime that stands for size 0 where sizes are factored


def _cannot() -> NoReturn:
    refuse(
        "a step on a view that moves, regroups or expands the rows of a reduction, or the elements of noise",
        "take the view of the arguments or of the result; after a reduction, use keepdim=True and let it broadcast",
    )


class View:
    def of(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def shape_after(self, shape: Shape) -> Shape:
        return shape

    def keeps_rows(self, shape: Shape) -> bool:
        """Whether it leaves the last dimension as it is."""
        return False

    def for_operand(self, whole: Shape, own: Shape) -> View | None:
        """The same view of an operand that broadcasts to `whole`, or None if the operand can stay as it is."""
        _cannot()


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.shape)

    def shape_after(self, shape: Shape) -> Shape:
        return self.shape

    def keeps_rows(self, shape: Shape) -> bool:
        return bool(shape) and shape[-1:] == self.shape[-1:]

    def for_operand(self, whole: Shape, own: Shape) -> View | None:
        padded = (1,) * (len(whole) - len(own)) + own
        if self.keeps_rows(whole):
            shape = _regrouped(whole[:-1], self.shape[:-1], padded[:-1]) + padded[-1:]
        else:
            shape = _regrouped(whole, self.shape, padded)
        return None if len(own) < len(whole) and shape == (1,) * (len(shape) - len(own)) + own else Reshape(shape)


def _regrouped(before: Shape, after: Shape, own: Shape) -> Shape:
    """`after`, with size 1 wherever an operand of shape `own` is broadcast."""
    runs: list[
        list[int]
    ] = []  # of neighbouring dimensions that the operand has or lacks alike: whether it has, their size
    for size, own_size in zip(before, own, strict=True):
        if runs and size != 1 and runs[-1][0] == (own_size != 1):
            runs[-1][1] *= size or _EMPTY
        elif size != 1:
            runs.append([own_size != 1, size or _EMPTY])
    shape, is_mixed = [], len(runs) > 1
    for size in reversed(after):
        if size != 1 and (not runs or runs[-1][1] % (size or _EMPTY)):
            _cannot()
        shape.append(size if size != 1 and runs[-1][0] else 1)
        if size != 1:
            runs[-1][1] //= size or _EMPTY
            runs = runs[:-1] if runs[-1][1] == 1 else runs
    return _cannot() if runs and is_mixed else tuple(reversed(shape))  # only an empty tensor leaves runs over


@dataclass(frozen=True)
class Permute(View):
    order: tuple[int, ...]

    def of(self, tensor: Tensor) -> Tensor:
        lacking = len(self.order) - tensor.ndim
        return (tensor[(None,) * lacking] if lacking else tensor).permute(self.order)

    def shape_after(self, shape: Shape) -> Shape:
        padded = (1,) * (len(self.order) - len(shape)) + shape
        return tuple(padded[d] for d in self.order)

    def keeps_rows(self, shape: Shape) -> bool:
        return self.order[-1] == len(self.order) - 1

    def for_operand(self, whole: Shape, own: Shape) -> View | None:
        first = len(self.order) - len(own)
        return None if first and self.order[first:] == tuple(range(first, len(self.order))) else self


@dataclass(frozen=True)
class Slice(View):
    dim: int  # counted from the end
    indices: range

    def of(self, tensor: Tensor) -> Tensor:
        index: Any = (..., slice(self.indices.start, self.indices.stop, self.indices.step), *[slice(None)] * ~self.dim)
        return tensor[index]

    def shape_after(self, shape: Shape) -> Shape:
        return (*shape[: self.dim], len(self.indices), *shape[self.dim :][1:])

    def keeps_rows(self, shape: Shape) -> bool:
        return self.dim < -1

    def for_operand(self, whole: Shape, own: Shape) -> View | None:
        return self if len(own) >= -self.dim and own[self.dim] == whole[self.dim] else None


@dataclass(frozen=True)
class Expand(View):
    shape: Shape

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.expand(self.shape)

    def shape_after(self, shape: Shape) -> Shape:
        return self.shape

    def keeps_rows(self, shape: Shape) -> bool:
        return bool(shape) and shape[-1] == self.shape[-1]

    def for_operand(self, whole: Shape, own: Shape) -> View | None:
        if len(own) < len(whole):
            return None
        sizes = zip(whole, own, self.shape[len(self.shape) - len(own) :], strict=True)
        return Expand((*self.shape[: len(self.shape) - len(own)], *(n if old == new else new for old, n, new in sizes)))


def pending(value: Value, view: View) -> Value:
    shape = torch.Size(view.shape_after(tuple(value.shape)))
    return Value(PENDING, (value,), TENSOR_TYPES[value.dtype][len(shape) > 0], shape, view, value.depth)


def view_in(value: Value) -> View | None:
    """What makes this value of its operand, if that is a view in torch."""
    return value.detail if value.op is PENDING else Slice(-1, value.detail) if value.op is OPS["take"] else None


def tensor_of(value: Value, computed: Mapping[Value, Tensor] = {}) -> Tensor | None:
    """The value's tensor, if it is a leaf, one of `computed`, or a view of those."""
    tensor = computed.get(value, value.tensor)
    if tensor is None and (view := view_in(value)) and (base := tensor_of(value.operands[0], computed)) is not None:
        return view.of(base)
    return tensor


def _typed(view: Value, original: Value) -> Value:
    """An operand promotes as it did, even if the view gives it its first dimension or takes its last."""
    return (
        view if view.type is original.type else Value(OPS["copy"], (view,), original.type, view.shape, None, view.depth)
    )


def _pushed(value: Value, view: View) -> Value:
    """The view, as the same steps on views of the leaves."""
    if value.views is None:
        value.views = {}
    if view not in value.views:
        shape, kind = tuple(map(int, value.shape)), value.op.kind
        if kind is Kind.LEAF or (kind.is_by_rows and not view.keeps_rows(shape)):
            tensor = tensor_of(value)
            value.views[view] = _cannot() if tensor is None else leaf(view.of(tensor))
        elif kind is Kind.RANDOM and not isinstance(view, Reshape):  # any other would change the elements' indices
            _cannot()
        else:
            owns = [
                type(each) is Value and view.for_operand(shape, tuple(map(int, each.shape))) for each in value.operands
            ]
            operands = [
                _typed(_pushed(each, own), each) if own else each
                for each, own in zip(value.operands, owns, strict=True)
            ]
            model = pending(value, view)
            value.views[view] = Value(value.op, operands, model.type, model.shape, value.detail, value.depth)
    return value.views[view]


def _resolved(operand: Any) -> Any:
    is_pending = type(operand) is Value and operand.op is PENDING
    return _pushed(_resolved(operand.operands[0]), operand.detail) if is_pending else operand


def _lifted(op: Op, operands: Sequence[Any], detail: Any, reshape: Value) -> Value:
    """The step, done in the shape that one of its operands had before a reshape. So `x.sum(-1) * 2` stays a row's."""
    shapes = [tuple(getattr(each, "shape", ())) for each in operands]
    whole, back = tuple(reshape.shape), Reshape(tuple(reshape.operands[0].shape))
    if broadcast(shapes) != whole:
        _cannot()
    views = [type(each) is Value and back.for_operand(whole, own) for each, own in zip(operands, shapes, strict=True)]
    before = [
        reshaped(each, view.shape_after(whole)) if view else each for each, view in zip(operands, views, strict=True)
    ]
    return reshaped(record(op, *map(_resolved, before), detail=detail), whole)


def _regroups_rows(value: Any) -> bool:
    if not (type(value) is Value and isinstance(value.detail, Reshape)):
        return False
    (base,) = value.operands
    return not value.detail.keeps_rows(tuple(base.shape)) and any(
        each.op.kind.is_by_rows for each in upstream([base]) if each.op is not PENDING
    )


def _before_broadcast(operand: Any) -> Any:
    """What an expansion was made of; or for a reduction of one row to no dimensions, that row's value."""
    if type(operand) is not Value or operand.op is not PENDING:
        return operand
    (base,) = operand.operands
    if not operand.shape and _regroups_rows(operand):  # it still promotes as a tensor without dimensions
        return Value(base.op, base.operands, operand.type, base.shape, base.detail, base.depth)
    return base if isinstance(operand.detail, Expand) and base.shape else operand


def _shape_of(operands: Sequence[Any]) -> Shape:
    return broadcast(getattr(each, "shape", ()) for each in operands)


def _with_pending_operand(op: Op, operands: Sequence[Any], detail: Any) -> Value:
    if op is OPS["total"] and isinstance(operands[0].detail, Reshape | Permute):
        return record(op, operands[0].operands[0], *operands[1:])
    if not op.kind.is_by_rows:
        bases = [*map(_before_broadcast, operands)]
        if op.reads_first and any(map(is_not, bases, operands)) and _shape_of(bases) == _shape_of(operands):
            operands = bases  # the step broadcasts anyway
        for each in filter(_regroups_rows, operands):
            try:
                return _lifted(op, operands, detail, each)
            except Refusal:
                continue
    return record(op, *map(_resolved, operands), detail=detail)


PENDING = Op("view", Kind.VIEW, intercept=_with_pending_operand)


def reshaped(value: Value | Tensor, shape: Sequence[int]) -> Value:
    value, shape = leaf(value), tuple(map(int, shape))
    assert math.prod(shape) == value.shape.numel()
    if isinstance(value.detail, Reshape):
        (value,) = value.operands
    return value if value.shape == shape else pending(value, Reshape(shape))
