"""Turns a short reduction over other dimensions into one along rows, which takes one launch and not three.

A softmax over the channels of (N, C, H, W) is a softmax along the rows of (N, H, W, C). Nothing is
moved: the kernel is only told other shapes and strides.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._ir.frames import Frame, Over, Part
from ..._ir.graph import Code, Graph, Node
from ..._ir.op import Kind, Op
from ..._ir.shapes import Shape, coalesce, expanded
from ..._ops.reductions import centre_over, max_over, sum_over
from ..._ops.rows import row_max, row_sum
from ..task import Buffer
from .operations import is_fold
from .sizes import Sized, without_idle_folds


class LongestRows(NamedTuple):
    side_by_side: int  # elements, where they are neighbours in memory
    apart: int  # where they are not, so that a block must take many rows to use what it reads


class _Rows(NamedTuple):
    """The dimensions that become the last one. All of a task's shapes have been padded to one rank."""

    dims: tuple[int, ...]  # from the end
    sizes: Shape
    rank: int

    @property
    def width(self) -> int:
        return math.prod(self.sizes)

    @property
    def others(self) -> list[int]:
        return [dim for dim in range(-self.rank, 0) if dim not in self.dims]

    def width_in(self, shape: Shape) -> int | None:
        """None, unless the shape has the dimensions whole or not at all."""
        own = tuple(shape[dim] for dim in self.dims)
        return self.width if own == self.sizes else 1 if math.prod(own) == 1 else None

    def shape_of(self, shape: Shape) -> Shape:
        return *(shape[dim] for dim in self.others), math.prod(shape[dim] for dim in self.dims)

    def buffer_of(self, buffer: Buffer, shape: Shape) -> Buffer | None:
        """None, unless its columns are evenly spaced."""
        strides = expanded(buffer.shape, buffer.strides, self.rank)
        _, (steps,) = coalesce(shape, reversed(self.dims), [strides])
        if len(steps) > 1:
            return None
        return buffer._replace(shape=self.shape_of(shape), strides=(*(strides[dim] for dim in self.others), *steps))

    def frame_of(self, frame: Frame, width: int) -> Frame:
        moved = {old: new for new, old in enumerate(self.others, -len(self.others) - 1)}

        def part_of(part: Part) -> Part:
            return Part(part.slot).resized({moved[dim]: size for dim, size in part.sizes if dim in moved} | {-1: 1})

        return Frame(frozenset(map(part_of, frame.parts)), width)


def _rows_of(over: Over, sized: Sized) -> _Rows | None:
    """None for a fold over the first dimension: that may grow from call to call, while a row's width is fixed."""
    source, target = sized.shape(over.source), sized.shape(over.target)
    dims = tuple(dim for dim in range(-len(source), 0) if source[dim] != target[dim])
    if dims[0] == -len(over.source.shape(sized.shapes)):
        return None
    return _Rows(dims, tuple(source[dim] for dim in dims), len(source))


def _along_rows(op: Op, x: Node) -> Node:
    if op is sum_over:
        return row_sum(x)
    if op is max_over:
        return row_max(x)
    # A large mean is off by its rounding. So it only serves as a shift, and the mean of what is left corrects it.
    share = 1 / x.width
    shift = row_sum(x) * share
    rest = row_sum(x - shift) * share
    deviations = x - shift - rest
    return shift + rest if op is centre_over else row_sum(deviations * share * deviations)


def _code_by_rows(sized: Sized, rows: _Rows) -> Code:
    def frame_of(frame: Frame) -> Frame:
        return rows.frame_of(frame, rows.width_in(sized.shape(frame)) or 1)

    def by_rows(graph: Graph, position: int, operands: list[Node]) -> Node:
        each = sized.code.instructions[position]
        frame = frame_of(sized.code.frames[position])
        if each.op.kind is Kind.RANDOM:
            return graph.copy(each._replace(detail=frame, width=frame.width), operands)
        if not is_fold(each.op):
            return graph.copy(each._replace(width=frame.width), operands)
        over = Over(frame_of(each.detail.source), frame)
        terms = operands[0].with_width(over.source.width)
        return _along_rows(each.op, terms) if _rows_of(each.detail, sized) == rows else each.op(terms, detail=over)

    computed = sized.code.rebuilt(by_rows)
    graph = Graph(computed.instructions)
    widths = [rows.width_in(sized.padded(output.shape)) or 1 for output in sized.outputs.values()]
    results = [Node(graph, result).with_width(width) for result, width in zip(computed.results, widths, strict=True)]
    return graph.extract([each.position for each in results], is_exact=computed.is_exact)


def _with_rows(sized: Sized, rows: _Rows, folds: Sequence[Over], longest: LongestRows) -> Sized | None:
    shapes = [sized.padded(shape) for shape in sized.shapes]
    frames = [frame for over in folds for frame in (over.source, over.target)]
    if None in map(rows.width_in, (*shapes, *map(sized.shape, frames))):
        return None
    keeps_order = rows.dims[0] == -len(rows.dims)  # or noise would number its elements differently
    if not keeps_order and any(each.op.kind is Kind.RANDOM for each in sized.code.instructions):
        return None

    buffers = {}
    for slot, buffer in (sized.inputs | sized.outputs).items():
        moved = rows.buffer_of(buffer, shapes[slot]) if buffer.shape else buffer
        if moved is None:
            return None
        buffers[slot] = moved
    largest = max(buffers.values(), key=lambda each: each.nbytes)
    if rows.width > (longest.side_by_side if largest.strides[-1:] == (1,) else longest.apart):
        return None

    result = sized._replace(
        code=_code_by_rows(sized, rows),
        inputs={slot: buffers[slot] for slot in sized.inputs},
        outputs={slot: buffers[slot] for slot in sized.outputs},
        shapes=[rows.shape_of(shape) for shape in shapes],
    )
    return result._replace(code=without_idle_folds(result))


def as_rows(sized: Sized, longest: LongestRows) -> Sized:
    """By the dimensions of the first fold that allows it. Other folds stay as they are."""
    if sized.code.by_rows:
        return sized
    folds = [each.detail for each in sized.code.instructions if is_fold(each.op)]
    for rows in dict.fromkeys(_rows_of(over, sized) for over in folds):
        result = rows and _with_rows(sized, rows, folds, longest)
        if result:
            return result
    return sized
