"""Runs a task with reductions or views as one launch of the row kernel.

pieces.py        resolves the views, so that what is left is evenly spaced columns of tensors
row_walk.py      says which rows a block visits
row_tiling.py    shapes the tiles, and counts the blocks
slabs.py         cuts long pieces into several tiles
row_tables.py    describes the result to the kernel
"""

import math
from dataclasses import replace
from functools import partial

from ..._ir.dtypes import computed_in
from ..._ir.graph import Instruction
from ..._ir.op import TENSOR
from ..._ir.shapes import reach
from ...triton_kernels.rows import Rows, rows
from ..task import Launcher, Sizer, Task
from . import maxout, side_by_side
from .launch import TRITON_TYPES, Pointer, index_type, served_counts
from .launcher import Grid, Specialised, load_run
from .maxout_steps import without_maxout
from .operands import input_of, places_of
from .pieces import Pieces, Source, cut
from .row_tables import Tables
from .row_tiling import Footprint, Tiling, columns_for, tiling
from .row_walk import RowWalk, width_of
from .slabs import in_slabs
from .steps import Unrolled, unroll


def prepare(task: Task, *, in_chunks: bool = False) -> Sizer | None:
    """None, if the views cut a row into too many pieces, or a result has no columns.

    With `in_chunks`, each block takes `TUNING.chunk` columns of every piece, and a reduction is of
    those alone. A result of width 1 then has a column for each chunk in its buffer.
    """
    lone_maxout = None if in_chunks else maxout.prepare(task)
    if lone_maxout:
        return lone_maxout
    code = without_maxout(task.code)
    if code is None:
        return None
    task = replace(task, code=code)

    pieces = None if 0 in task.code.widths else cut(task.code, in_chunks)
    if pieces is None:
        return None
    if in_chunks:
        outputs = zip(task.outputs, task.code.widths, strict=True)
        chunks = max((width_of(output) for output, width in outputs if width == 1), default=1)
        return _Prepared(task, pieces, chunks).size
    if side_by_side.suits(task, pieces):
        return side_by_side.prepare(task, pieces)
    return _Prepared(task, pieces, chunks=0).size


class _Prepared:
    """The kernel for a task, and its grids for other numbers of rows."""

    def __init__(self, task: Task, pieces: Pieces, chunks: int) -> None:
        # The kernel's tensors are these, then the outputs.
        reads = dict.fromkeys(source.instruction for source in pieces.sources)
        self._tensor_of: dict[Instruction, int] = {read: tensor for tensor, read in enumerate(reads)}
        self._inputs = [input_of(task, read) for read in reads]
        self._walk = RowWalk(task, self._inputs)
        self._tiles = self._tiling(pieces, chunks, task.is_derived)

        all_rows = math.prod(task.shape)
        group_rows, blocks = self._walk.at(all_rows, self._tiles)
        offsets = [reach(each.buffer.shape, each.buffer.strides) for each in blocks.operands]
        largest = max(group_rows + blocks.hop, pieces.longest, *offsets)
        self._index_type = index_type(largest)
        self._served = served_counts(all_rows, largest)

        pieces = in_slabs(pieces, self._tiles.columns.slabs)
        unrolled = unroll(pieces.code, tuple(task.outputs[target.output].dtype for target in pieces.targets))
        tables = Tables(blocks.operands, self._tiles)
        constant = self._constant(pieces, unrolled, tables)
        self._geometry = tables.geometry

        # Only wide accesses claim alignment, so that a tensor's place seldom causes a compile.
        wide = {piece.tensor for piece in constant.pieces if piece.access == "wide"}
        wide -= {tensor for tensor, each in enumerate(self._inputs) if each.is_index}
        pointers = [Pointer(each.buffer.dtype, tensor in wide) for tensor, each in enumerate(blocks.operands)]
        kernel = Specialised(rows, constant, pointers, self._index_type, self._tiles.warps, self._tiles.resident)
        self._run = load_run(task, kernel, unrolled, places_of(task, self._inputs), self._grid(all_rows))

    def _tiling(self, pieces: Pieces, chunks: int, is_derived: bool) -> Tiling:
        operands = self._walk.operands
        footprints = []
        for source in pieces.sources:
            if source.instruction.op is TENSOR:  # an index is neither moved nor held
                operand = operands[self._tensor_of[source.instruction]]
                footprints.append(Footprint(len(source.columns), operand.buffer.dtype, fixed=operand.is_fixed))
        for target in pieces.targets:
            tensor = len(self._inputs) + target.output
            is_summed = tensor in self._walk.summed
            dtype = operands[tensor].buffer.dtype
            footprints.append(Footprint(target.length, computed_in(dtype) if is_summed else dtype, is_summed))

        columns = columns_for(footprints, pieces.longest, reduces=pieces.reduces, chunks=chunks, is_derived=is_derived)
        return tiling(footprints, pieces.longest, columns, transposed=any(each.is_transposed for each in operands))

    def _constant(self, pieces: Pieces, unrolled: Unrolled, tables: Tables) -> Rows:
        """All that the kernel is specialised on. It fills the tables."""
        reads = []
        for instruction in unrolled.reads:
            read = pieces.reads[instruction.detail]
            if isinstance(read, Source):
                reads.append(tables.read(self._tensor_of[read.instruction], read))
            else:
                reads.append(tables.inside(read))

        results = {target: result for result, target in enumerate(pieces.targets)}
        writes = []
        for target in results:
            tensor = len(self._inputs) + target.output
            writes.append(tables.write(tensor, target, results, summed=tensor in self._walk.summed))

        return Rows(
            **vars(unrolled.body),
            rows=self._tiles.rows,
            extents=tables.extents,
            pieces=tables.pieces,
            reads=tuple(reads),
            writes=tuple(dict.fromkeys(writes)),  # evens and odds may have the same one
            has_chunks=self._tiles.columns.chunks > 1,
            index_type=TRITON_TYPES[self._index_type],
        )

    def _grid(self, all_rows: int) -> Grid:
        group_rows, blocks = self._walk.at(all_rows, self._tiles)
        integers = self._geometry, blocks.strides, self._walk.row_dividers, blocks.dividers, group_rows, blocks.hop
        return Grid(blocks.number, integers, blocks.sums)

    def size(self, all_rows: int) -> Launcher | None:
        return partial(self._run, *self._grid(all_rows)) if all_rows in self._served else None
