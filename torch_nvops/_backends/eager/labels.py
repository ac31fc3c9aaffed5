"""One column of each row, on the CPU.

A program picks it by comparing every column with the row's index. Torch's `gather` and `scatter_` touch only that one:

    row_sum(where(column == index, x, 0))    x.gather(-1, index)
    where(column == index, g, 0)             zeros.scatter_(-1, index, g), if g is one number a row
"""

from collections.abc import Sequence

from torch import Tensor

from ..._ir.graph import Node
from ..._ir.op import Kind
from ..._ir.shapes import Shape, broadcast
from ..._ops.arithmetic import eq
from ..._ops.casts import convert
from ..._ops.gather import OutOfRange, checked_index
from ..._ops.index import index as index_leaf
from ..._ops.rows import row_sum
from ..._ops.selection import where
from .kernels import exact
from .rewriting import like, operands_of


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


_CHECK = exact(_check, fills_out=False)
_GATHER = exact(_gather, fills_out=False, kind=Kind.REDUCTION, shape=lambda shapes, _: _rows_of(shapes, 1))
_SCATTER = exact(_scatter, kind=Kind.VIEW, shape=_rows_of)


def _unconverted(node: Node) -> Node:
    return operands_of(node)[0] if node.instruction.op is convert else node


def _selection(node: Node) -> tuple[Node, Node] | None:
    """The x and the index of `where(column == index, x, 0)`, where the index has been checked."""
    if node.instruction.op is not where:
        return None
    condition, x, otherwise = operands_of(node)
    if condition.instruction.op is not eq or otherwise.known != 0 or condition.width == 1:
        return None
    column, index = map(_unconverted, operands_of(condition))
    is_of_columns = column.instruction.op is index_leaf and index.instruction.op is _CHECK
    return (x, index) if is_of_columns else None


def by_index(node: Node) -> Node:
    """A rule for `rewritten`."""
    op = node.instruction.op
    if op is checked_index:
        return like(node, operands_of(node), op=_CHECK)
    if op is row_sum:
        found = _selection(operands_of(node)[0])
        return like(node, [*found], op=_GATHER) if found else node
    found = _selection(node)
    if found and found[0].width == 1:
        return like(node, [*found], op=_SCATTER, detail=node.width)
    return node
