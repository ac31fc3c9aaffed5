"""One column of each row, on the CPU.

A program picks it by comparing every column with the row's index. Torch's `gather` and `scatter_` touch only that one:

    row_sum(where(column == index, x, 0))    x.gather(-1, index)
    where(column == index, g, 0)             zeros.scatter_(-1, index, g), if g is one number a row
    y + that                                 y.scatter_add_(-1, index, g)
"""

from collections.abc import Sequence

from torch import Tensor

from ..._ir.factoring import is_broadcast
from ..._ir.graph import Node
from ..._ir.op import Kind
from ..._ir.shapes import Shape, broadcast
from ..._ops.arithmetic import add
from ..._ops.gather import OutOfRange, checked_index, selection_in
from ..._ops.rows import row_sum
from .kernels import exact
from .rewriting import like


def _check(index: Tensor, count: Tensor, out: Tensor | None = None) -> Tensor:
    is_outside = (index < 0) | (index >= count)
    if is_outside.any():
        raise OutOfRange(f"nvops: index {index[is_outside][0]} is out of bounds for a row of {count} columns")
    return index.clone()


def _rows_of(shapes: Sequence[Sequence[int]], width: int) -> Shape:
    return *broadcast(shape[:-1] for shape in shapes), width


def _gather(x: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    rows = _rows_of([x.shape, index.shape], 1)
    return x.expand(*rows[:-1], -1).gather(-1, index.expand(rows))


def _scatter(value: Tensor, index: Tensor, width: int, out: Tensor | None = None) -> Tensor:
    shape = _rows_of([value.shape, index.shape], width)
    column = *shape[:-1], 1
    out = value.new_zeros(shape) if out is None else out.zero_()
    return out.scatter_(-1, index.expand(column), value.expand(column))


def _scatter_add(rows: Tensor, value: Tensor, index: Tensor, out: Tensor | None = None) -> Tensor:
    shape = _rows_of([rows.shape, value.shape, index.shape], rows.shape[-1])
    column = *shape[:-1], 1
    if out is not rows:
        out = (rows.new_empty(shape) if out is None else out).copy_(rows)
    return out.scatter_add_(-1, index.expand(column), value.expand(column))


_SCATTER_ADD = exact(_scatter_add, kind=Kind.VIEW, shape=lambda shapes, _: _rows_of(shapes, shapes[0][-1]))
_CHECK = exact(_check, fills_out=False)
_GATHER = exact(_gather, fills_out=False, kind=Kind.REDUCTION, shape=lambda shapes, _: _rows_of(shapes, 1))
_SCATTER = exact(_scatter, kind=Kind.VIEW, shape=_rows_of)


def by_index(node: Node) -> Node:
    """A rule for `rewritten`."""
    if node.op is row_sum:
        found = selection_in(node.operands[0])
        return like(node, [*found], op=_GATHER) if found else node
    if node.op is add:
        for scattered, rows in (node.operands, node.operands[::-1]):
            if scattered.op is _SCATTER and rows.width == node.width:
                return like(node, [rows, *scattered.operands], op=_SCATTER_ADD)
    found = selection_in(node)
    if found is None:
        return node
    values = found.values.operands[0] if is_broadcast(found.values) else found.values
    return like(node, [values, found.column], op=_SCATTER, detail=node.width) if values.width == 1 else node


def with_checks(node: Node) -> Node:
    """A rule for `rewritten`, after `by_index`. An index out of range then raises."""
    return like(node, node.operands, op=_CHECK) if node.op is checked_index else node
