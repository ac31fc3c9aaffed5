"""Views that no kernel computes: reshapes, transposes, expansions and slices of the leading dimensions.

Such a view stays *pending*. If it is a result, it is taken of the computed tensor. If a step uses it,
it is moved out of the way, in one of two directions:

    pushed down to the leaves, where it is torch's own view     (a + b).T * c  →  (a.T + b.T) * c
    lifted over the step, where a reduction blocks the way      x.sum(-1) * 2  →  (x.sum(-1, True) * 2).squeeze(-1)

Where neither works, the step is refused.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from operator import is_not
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._compat import without_modes
from .._ir.dtypes import TENSOR_TYPES
from .._ir.frames import resized
from .._ir.op import OPS, Kind, Op
from .._ir.shapes import Shape, broadcast, dense, is_row_major, memory_order, result_strides
from .._ir.value import Refusal, Value, leaf, record, refuse, upstream
from .casts import laid_out

Operand = Value | float
_EMPTY = 2**61 - 1  # a prime that stands for size 0 where sizes are factored


def _cannot() -> NoReturn:
    refuse(
        "a step on a view that moves, regroups or expands the rows of a reduction, or the elements of noise",
        "take the view of the arguments or of the result; after a reduction, use keepdim=True and let it broadcast",
    )


def _shape_of(operand: Operand) -> Shape:
    return tuple(map(int, operand.shape)) if isinstance(operand, Value) else ()


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + shape


class View:
    def of(self, tensor: Tensor) -> Tensor:
        raise NotImplementedError

    def shape_after(self, shape: Shape) -> Shape:
        raise NotImplementedError

    def keeps_rows(self, shape: Shape) -> bool:
        """Whether it leaves the last dimension as it is."""
        raise NotImplementedError

    def for_operand(self, whole: Shape, own: Shape) -> View | None:
        """The same view of an operand that broadcasts to `whole`, or None if the operand can stay as it is."""
        raise NotImplementedError


@dataclass(frozen=True)
class Reshape(View):
    shape: Shape

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.shape)

    def shape_after(self, shape: Shape) -> Shape:
        return self.shape

    def keeps_rows(self, shape: Shape) -> bool:
        return bool(shape) and shape[-1:] == self.shape[-1:]

    def changes_only_rank(self, shape: Shape) -> bool:
        """Whether it only adds or drops leading dimensions of size 1."""
        return _padded(shape, len(self.shape)) == _padded(self.shape, len(shape))

    def for_operand(self, whole: Shape, own: Shape) -> View | None:
        padded = _padded(own, len(whole))
        if self.keeps_rows(whole):
            shape = _regrouped(whole[:-1], self.shape[:-1], padded[:-1]) + padded[-1:]
        else:
            shape = _regrouped(whole, self.shape, padded)
        broadcasts_anyway = len(own) < len(whole) and shape == _padded(own, len(shape))
        return None if broadcasts_anyway else Reshape(shape)


@dataclass
class _Run:
    """Neighbouring dimensions that an operand either has all of, or is broadcast along all of."""

    is_present: bool
    size: int


def _runs(whole: Shape, own: Shape) -> list[_Run]:
    runs: list[_Run] = []
    for size, own_size in zip(whole, own, strict=True):
        if size == 1:
            continue
        if not runs or runs[-1].is_present != (own_size != 1):
            runs.append(_Run(own_size != 1, 1))
        runs[-1].size *= size or _EMPTY
    return runs


def _regrouped(before: Shape, after: Shape, own: Shape) -> Shape:
    """`after`, with size 1 wherever an operand of shape `own` is broadcast.

    Reshaping (6, 4) to (2, 3, 4) takes an operand of (6, 1) to (2, 3, 1). Reshaping it to (24,) is refused, since that
    one dimension would be half present.
    """
    runs = _runs(before, own)
    is_mixed = len(runs) > 1
    shape = []
    for size in reversed(after):
        if size == 1:
            shape.append(1)
            continue
        if not runs or runs[-1].size % (size or _EMPTY):
            _cannot()
        shape.append(size if runs[-1].is_present else 1)
        runs[-1].size //= size or _EMPTY
        if runs[-1].size == 1:
            runs.pop()
    if runs and is_mixed:  # only an empty tensor leaves runs over
        _cannot()
    return tuple(reversed(shape))


@dataclass(frozen=True)
class Permute(View):
    order: tuple[int, ...]

    def of(self, tensor: Tensor) -> Tensor:
        lacking = len(self.order) - tensor.ndim
        return (tensor[(None,) * lacking] if lacking else tensor).permute(self.order)

    def shape_after(self, shape: Shape) -> Shape:
        padded = _padded(shape, len(self.order))
        return tuple(padded[d] for d in self.order)

    def keeps_rows(self, shape: Shape) -> bool:
        return self.order[-1] == len(self.order) - 1

    def for_operand(self, whole: Shape, own: Shape) -> View | None:
        first = len(self.order) - len(own)
        moves_only_others = first > 0 and self.order[first:] == tuple(range(first, len(self.order)))
        return None if moves_only_others else self


@dataclass(frozen=True)
class Slice(View):
    dim: int  # counted from the end
    indices: range

    def of(self, tensor: Tensor) -> Tensor:
        later_dims = [slice(None)] * (-self.dim - 1)
        index: Any = (..., slice(self.indices.start, self.indices.stop, self.indices.step), *later_dims)
        return tensor[index]

    def shape_after(self, shape: Shape) -> Shape:
        return resized(shape, {self.dim: len(self.indices)})

    def keeps_rows(self, shape: Shape) -> bool:
        return self.dim < -1

    def for_operand(self, whole: Shape, own: Shape) -> View | None:
        has_dim = len(own) >= -self.dim and own[self.dim] == whole[self.dim]
        return self if has_dim else None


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
        expanded = {dim: self.shape[dim] for dim in range(-len(own), 0) if whole[dim] != self.shape[dim]}
        gained = self.shape[: len(self.shape) - len(own)]
        return Expand(gained + resized(own, expanded))


def pending(value: Value, view: View) -> Value:
    shape = torch.Size(view.shape_after(tuple(value.shape)))
    return Value(PENDING, (value,), TENSOR_TYPES[value.dtype][len(shape) > 0], shape, view, value.depth)


def reshaped(value: Value | Tensor, shape: Sequence[int]) -> Value:
    value = leaf(value)
    shape = tuple(map(int, shape))
    assert math.prod(shape) == value.shape.numel()
    if isinstance(value.detail, Reshape):
        (value,) = value.operands
    return value if value.shape == shape else pending(value, Reshape(shape))


def permuted(value: Value, order: Sequence[int]) -> Value:
    """Two permutations in a row make one, or none."""
    if isinstance(value.detail, Permute) and len(value.detail.order) == value.operands[0].ndim == len(order):
        order = [value.detail.order[dim] for dim in order]
        (value,) = value.operands
    return value if [*order] == [*range(value.ndim)] else pending(value, Permute(tuple(order)))


def view_in(value: Value) -> View | None:
    """What makes this value of its operand, if that is a view in torch."""
    if value.op is PENDING:
        return value.detail
    return Slice(-1, value.detail) if value.op is OPS["take"] else None


def tensor_of(value: Value, computed: Mapping[Value, Tensor] = {}) -> Tensor | None:
    """The value's tensor, if it is a leaf, one of `computed`, or a view of those."""
    tensor = computed.get(value, value.tensor)
    view = view_in(value)
    if tensor is not None or view is None:
        return tensor
    base = tensor_of(value.operands[0], computed)
    return None if base is None else view.of(base)


def in_any_order(value: Value) -> Value:
    """The same elements without the views that only rearrange them, for a reduction of them all."""
    while isinstance(value.detail, Reshape | Permute):
        (value,) = value.operands
    return value


def before_reshape(value: Value, dims: Collection[int]) -> tuple[Value, list[int]]:
    """Lifts a reshape over a reduction along these dimensions: gives what to reduce instead, and along which.

    So `x.sum(-1).mean(-1)` reduces dimension −2 of `x.sum(-1, keepdim=True)`.
    """
    if not _is_blocked_reshape(value):
        return value, list(dims)
    (base,) = value.operands
    whole, before = _shape_of(value), _shape_of(base)
    left = _regrouped(whole, before, resized(whole, dict.fromkeys(dims, 1)))
    return base, [dim for dim in range(-len(before), 0) if left[dim] != before[dim]]


# Pushing a view down

# Operations whose value is computed on the spot if a view cannot be pushed through it, each with what computes it.
WRITTEN_FOR_VIEWS: dict[Op, Callable[[Value], Tensor]] = {}


def _promoting_as(original: Value, view: Value) -> Value:
    """An operand promotes as it did, even if the view gives it its first dimension or takes its last."""
    if view.type is original.type:
        return view
    return Value(OPS["copy"], (view,), original.type, view.shape, None, view.depth)


def _push(value: Value, view: View) -> Value:
    shape, kind = _shape_of(value), value.op.kind
    if kind is Kind.LEAF or (kind.is_by_rows and not view.keeps_rows(shape)):
        tensor = tensor_of(value)
        return _cannot() if tensor is None else leaf(view.of(tensor))
    if kind is Kind.RANDOM and not isinstance(view, Reshape):  # any other would change the elements' indices
        _cannot()

    model = pending(value, view)
    if kind is Kind.STAGED:
        if not (value.op.shape and isinstance(view, Reshape) and view.changes_only_rank(shape)):
            _cannot()
        detail = replace(value.detail, rank=len(view.shape))
        return Value(value.op, value.operands, model.type, model.shape, detail, value.depth)

    operands = []
    for each in value.operands:
        own_view = view.for_operand(shape, _shape_of(each)) if isinstance(each, Value) else None
        operands.append(_promoting_as(each, _pushed(each, own_view)) if own_view else each)
    if value.op is laid_out:
        return _in_order_of_view(operands[0], value, view)
    pushed = Value(value.op, operands, model.type, model.shape, value.detail, value.depth)
    return _in_order_of_view(pushed, value, view) if value.op.is_contiguous else pushed


def _in_order_of_view(pushed: Any, original: Value, view: View) -> Value:
    """Keeps the strides of a step that does not follow its operands'.

    `x.softmax(-1)` is contiguous, so its transpose is not, while the softmax of the transposed x would be.
    """
    shape = _shape_of(original)
    strides = dense(shape, original.detail if original.op is laid_out else None)
    with without_modes():
        seen = view.of(torch.empty_strided(shape, strides, device="meta"))
    new_shape = tuple(seen.shape)
    new_strides = result_strides(new_shape, [(new_shape, seen.stride())])
    if original.op is not laid_out and is_row_major(new_shape, new_strides):
        return pushed
    model = pending(original, view)
    return Value(laid_out, (pushed,), model.type, model.shape, tuple(memory_order(new_strides)), original.depth)


def _pushed(value: Value, view: View) -> Value:
    """The view, as the same steps on views of the leaves. Equal views of a value give one value."""
    if value.views is None:
        value.views = {}
    if view not in value.views:
        try:
            value.views[view] = _push(value, view)
        except Refusal:
            if value.op not in WRITTEN_FOR_VIEWS:
                raise
            value.views[view] = leaf(view.of(WRITTEN_FOR_VIEWS[value.op](value)))
    return value.views[view]


def _resolved(operand: Any) -> Any:
    """The operand without a pending view."""
    if isinstance(operand, Value) and operand.op is PENDING:
        return _pushed(_resolved(operand.operands[0]), operand.detail)
    return operand


# Lifting a view


def _is_blocked_reshape(operand: Operand) -> bool:
    """Whether it is a reshape that a step along rows, or a staged one, may keep from being pushed down."""
    if not (isinstance(operand, Value) and isinstance(operand.detail, Reshape)):
        return False
    (base,) = operand.operands
    steps = [each for each in upstream([base]) if each.op is not PENDING]
    if any(each.op.kind is Kind.STAGED and each.shape for each in steps):
        return True
    return not operand.detail.keeps_rows(tuple(base.shape)) and any(each.op.kind.is_by_rows for each in steps)


def _lifted(op: Op, operands: Sequence[Operand], detail: Any, reshape: Value) -> Value:
    """The step, done in the shape that one of its operands had before a reshape."""
    whole = _shape_of(reshape)
    if broadcast(map(_shape_of, operands)) != whole:
        _cannot()
    back = Reshape(_shape_of(reshape.operands[0]))
    before = []
    for each in operands:
        view = back.for_operand(whole, _shape_of(each)) if isinstance(each, Value) else None
        before.append(_resolved(reshaped(each, view.shape_after(whole))) if view else _resolved(each))  # type: ignore[arg-type]
    return reshaped(record(op, *before, detail=detail), whole)


def _is_blocked_permutation(operand: Operand) -> bool:
    """Whether it moves the last dimension of a step along rows, as maxout over channels does."""
    if not (isinstance(operand, Value) and isinstance(operand.detail, Permute)):
        return False
    (base,) = operand.operands
    if operand.detail.keeps_rows(tuple(base.shape)) or tensor_of(base) is not None:
        return False
    return any(each.op.kind.is_by_rows for each in upstream([base]) if each.op is not PENDING)


def _lifted_over_permutation(op: Op, operands: Sequence[Operand], detail: Any, moved: Value) -> Value:
    """The step, done in the order that one of its operands had before a permutation."""
    order = moved.detail.order
    if any(len(_shape_of(each)) > len(order) for each in operands):
        _cannot()
    back = [order.index(dim) for dim in range(len(order))]
    before = [permuted(each, back) if isinstance(each, Value) and each.ndim else each for each in operands]
    return permuted(record(op, *map(_resolved, before), detail=detail), order)


def _before_broadcast(operand: Operand) -> Operand:
    """What an expansion was made of; or for a reduction of one row to no dimensions, that row's value."""
    if not isinstance(operand, Value) or operand.op is not PENDING:
        return operand
    (base,) = operand.operands
    if not operand.shape and _is_blocked_reshape(operand):  # it still promotes as a tensor without dimensions
        return Value(base.op, base.operands, operand.type, base.shape, base.detail, base.depth)
    return base if isinstance(operand.detail, Expand) and base.shape else operand


def _with_pending_operand(op: Op, operands: Sequence[Any], detail: Any) -> Value:
    """Records a step that has a pending view among its operands."""
    if op.kind in (Kind.ELEMENTWISE, Kind.RANDOM):
        bases = [*map(_before_broadcast, operands)]
        is_simpler = op.reads_first and any(map(is_not, bases, operands))
        if is_simpler and broadcast(map(_shape_of, bases)) == broadcast(map(_shape_of, operands)):
            operands = bases  # the step broadcasts anyway
        for each in filter(_is_blocked_reshape, operands):
            try:
                return _lifted(op, operands, detail, each)
            except Refusal:
                continue
    if op.kind is Kind.ELEMENTWISE:
        for each in filter(_is_blocked_permutation, operands):
            with suppress(Refusal):
                return _lifted_over_permutation(op, operands, detail, each)
    return record(op, *map(_resolved, operands), detail=detail)


PENDING = Op("view", Kind.VIEW, has_torchs_bits=True, intercept=_with_pending_operand)
