"""`gather` of one column a row, as a sum over the row.

    x                           [0.5, 2.0, -1.0]
    columns_of(x) == 1          [no,  yes,  no ]
    row_sum(where(.., x, 0))    2.0

So x may be an intermediate that is never written, the sum shares its pass with the row's other sums, and the gradient
needs no rule of its own.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ir.dtypes import Type, computed_in
from .._ir.graph import Node
from .._ir.keeping import Kept, keeps_operands
from .._ir.op import of_first
from .._ir.shapes import Shape, broadcast
from .._ir.value import Value, leaf, record, refuse
from .arithmetic import eq, isinf
from .casts import convert
from .index import columns_of
from .index import index as index_leaf
from .records import primitive
from .reshaping import PENDING, Reshape, permuted, reshaped
from .rows import log_softmax, reduction, row_sum, shifted_exponentials
from .selection import where
from .spelling import retyped, spelled
from .unary import log


class OutOfRange(IndexError, RuntimeError):
    """Torch's losses raise the first for a bad index, and its `gather` the second."""


@primitive("arithmetic.checked_index", types=of_first, pullback=lambda *_: (None, None))
def checked_index(index: Tensor, count: Tensor) -> Tensor:
    """The index, or −1 if it is outside [0, count). The CPU's kernel for this raises instead."""
    return torch.where((index >= 0) & (index < count), index, -1)


def _picked(x: Node, index: Node) -> Node:
    """x at the index, or 0 if that is out of range."""
    dtype = torch.int32 if x.width < 2**31 else torch.int64  # a GPU compares 64 bits in two instructions
    is_picked = eq(columns_of(x).to(dtype), checked_index(index, x.width).to(dtype))
    return row_sum(where(is_picked, x, 0))


class Selection(NamedTuple):
    """The operands of `where(columns_of(x) == column, values, 0)`."""

    values: Node
    column: Node  # int64. It is within the row, or −1.


def _unconverted(node: Node) -> Node:
    while node.op is convert:
        (node,) = node.operands
    return node


def selection_in(node: Node) -> Selection | None:
    """Finds what `_picked` and its gradient have written, for a back end that can do it by one access a row."""
    if node.op is not where:
        return None
    condition, values, otherwise = node.operands
    if condition.op is not eq or condition.width == 1 or otherwise.known != 0:
        return None
    column, index = map(_unconverted, condition.operands)
    is_of_columns = column.op is index_leaf and not column.instruction.detail.parts
    return Selection(values, index) if is_of_columns and index.op is checked_index else None


def _nan_if_out_of_range(value: Node, index: Node, width: int) -> Node:
    """A product, so that the gradient is NaN too."""
    return value * where(checked_index(index, width) < 0, value.constant(math.nan), 1)


def log_normaliser(x: Node) -> tuple[Node, Node]:
    """The two numbers that `log_softmax` subtracts from a row. A z-loss's `logsumexp` shares their sums."""
    largest, powers = shifted_exponentials(x)
    return largest, log(where(isinf(powers), math.nan, powers))  # as in torch, for a row that holds +inf


def _one_for_each_row(shapes: Sequence[Shape], _: Any) -> Shape:
    return *broadcast(shape[:-1] for shape in shapes), 1


def _values_and_index(_: Sequence[Type], dtype: torch.dtype) -> list[torch.dtype]:
    return [computed_in(dtype), torch.int64]


_picking = partial(reduction, types=of_first, shape=_one_for_each_row, operands_as=_values_and_index)


@_picking()
def gather(x: Node, index: Node) -> Node:
    return _nan_if_out_of_range(_picked(x, index), index, x.width)


@_picking()
def log_probability(x: Node, index: Node) -> Node:
    """`gather` of `log_softmax`. It picks from x itself, which need not wait for the row's other sums."""
    largest, log_sum = log_normaliser(x)
    return _nan_if_out_of_range((_picked(x, index) - largest) - log_sum, index, x.width)


@_picking(types=lambda *_: torch.int64, operands_as=lambda types, _: [each.dtype for each in types])
def from_the_start(x: Node, index: Node) -> Node:
    """A negative index counts from the end of x's rows."""
    return where(index < 0, index + x.width, index)


def column_of(rows: Value, index: Value, dtype: torch.dtype) -> Value:
    """For each row, the column that `index` names, as this type. The last dimension of `index` has size 1."""
    if rows.op is log_softmax:
        return record(log_probability, retyped(rows.operands[0], dtype), index)
    return record(gather, retyped(rows, dtype), index)


def moved_last(value: Value, dim: int) -> Value:
    """The view in which this dimension makes the rows."""
    return permuted(leaf(value), (*range(dim), *range(dim + 1, value.ndim), dim))


def before_flattening(rows: Value) -> Value:
    """The same rows, as they were before `view(-1, width)` or the like.

    Reshaping the indices to suit them is free. Reshaping a slice of the rows would copy it.
    """
    is_reshape = rows.op is PENDING and isinstance(rows.detail, Reshape)
    if is_reshape and rows.detail.keeps_rows(tuple(rows.operands[0].shape)):
        return rows.operands[0]
    return rows


def _check_gather(name: str, input: Value, dim: int, index: Value) -> None:
    rank = max(input.ndim, 1)
    if not -rank <= dim < rank:
        raise IndexError(f"{name}: dim must be in [{-rank}, {rank - 1}], not {dim}")
    if index.ndim != input.ndim:
        raise RuntimeError(f"{name}: the index must have the input's {input.ndim} dimensions, not {index.ndim}")
    if not input.dtype.is_floating_point:
        refuse(f"{name} of {input.dtype}, which has no NaN for an index out of range", "gather before the call")
    if not input.ndim or index.shape[dim] != 1 or input.shape[dim] == 0:
        refuse(f"{name} of other than one column a row", "gather before the call, or once for each column")


def are_within(indices: Tensor, allowed: range, ignored: int | None = None) -> bool:
    return all(each in allowed or each == ignored for each in indices.unique(sorted=False).tolist())


def _can_gather(input: Tensor, dim: int, index: Tensor, **_: Any) -> bool:
    return are_within(index, range(input.shape[dim]))


def _can_take(input: Tensor, indices: Tensor, dim: int, **_: Any) -> bool:
    return are_within(indices, range(-input.shape[dim], input.shape[dim]))


@spelled("gather", keeps=keeps_operands, has_valid_indices=_can_gather)
def _gather(input: Value, dim: int, index: Value, *, sparse_grad: bool = False) -> Value:
    if index.dtype not in (torch.int32, torch.int64):
        raise RuntimeError(f"gather: the index must be int32 or int64, not {index.dtype}")
    if sparse_grad:
        refuse("gather with sparse_grad", "leave it out")
    _check_gather("gather", input, dim, index)
    rows = moved_last(input, dim % input.ndim)
    if rows.shape[:-1] != moved_last(index, dim % input.ndim).shape[:-1]:
        refuse("gather with an index for other rows than the input's", "slice the input to the index's rows")
    rows = before_flattening(rows)
    return reshaped(column_of(rows, reshaped(index, (*rows.shape[:-1], 1)), input.dtype), index.shape)


@spelled("take_along_dim", keeps=lambda call: Kept([0]), has_valid_indices=_can_take)  # it keeps a copy of the indices
def _take_along_dim(input: Value, indices: Value, dim: int | None = None) -> Value:
    if indices.dtype != torch.int64:
        raise RuntimeError(f"take_along_dim: the indices must be int64, not {indices.dtype}")
    if dim is None:
        refuse("take_along_dim without dim", "name the dimension of the rows")
    _check_gather("take_along_dim", input, dim, indices)
    dim %= input.ndim
    rows = moved_last(input, dim)
    picked = column_of(rows, record(from_the_start, rows, moved_last(indices, dim)), input.dtype)
    return reshaped(picked, (*picked.shape[:dim], 1, *picked.shape[dim:-1]))
