"""How the row kernel walks a task's rows: which of them a block visits, and where they lie in each tensor.

A block keeps its sums in registers. So it visits rows only along the dimensions that every summed
output is summed over, and stays put in the others. For rows (B, T) of C columns:

    no sums                     each block takes one tile of the B · T rows
    the gradient of a (C,)      all blocks share the B · T rows, and each leaves C partial sums
    that of a (B, 1, C)         there are B groups of blocks, and each group shares its T rows
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._caching import cached_method
from ..._ir.dtypes import computed_in
from ..._ir.shapes import Shape, Strides, dense
from ..task import Buffer, Task
from .blocks import GROUP, multiprocessors
from .launch import Dividers, dividers
from .operands import Input, merged_dimensions
from .partials import Partials, PartialSums, partial_sums
from .row_tiling import Tiling, blocks_sharing


def width_of(buffer: Buffer) -> int:
    return buffer.shape[-1] if buffer.shape else 1


class Operand(NamedTuple):
    """A tensor as the kernel addresses it."""

    buffer: Buffer
    step: int  # from column to column
    row_strides: Strides  # along the dimensions that a block visits
    block_strides: Strides = ()  # where blocks sum: among those of a group, then from group to group

    @property
    def strides(self) -> Strides:
        return self.row_strides + self.block_strides

    @property
    def is_transposed(self) -> bool:
        return self.step > 1 and self.row_strides[0] == 1

    @property
    def is_fixed(self) -> bool:
        """Whether all of a block's rows are one, as a weight's are."""
        return not any(self.row_strides)

    def access(self, columns: range) -> str:
        """How this piece of it lies. The kernel's `Piece` explains the names."""
        if len(columns) == 1 or self.step == 0:
            return "uniform"
        if self.step * columns.step != 1:
            return "transposed" if self.is_transposed else "strided"
        in_groups = not any(each % GROUP for each in (columns.start, len(columns), *self.strides))
        return "wide" if in_groups and self.buffer.aligned else "contiguous"

    def pairs(self, columns: range) -> range | None:
        """Every other column together with its neighbour, if wide accesses can then be used."""
        start = columns.start - columns.start % 2
        both = range(start, start + 2 * len(columns))
        if columns.step == 2 and both.stop <= width_of(self.buffer) and self.access(both) == "wide":
            return both
        return None


class Blocks(NamedTuple):
    """What their number decides of a launch."""

    number: int
    dividers: Dividers  # for a block's coordinates
    hop: int  # rows, from one of a block's tiles to its next
    operands: list[Operand]  # with partial sums in the place of a summed output
    strides: tuple[Strides, ...]  # those of the operands
    sums: list[PartialSums]


class RowWalk:
    def __init__(self, task: Task, inputs: Sequence[Input]) -> None:
        buffers = [*(each.buffer for each in inputs), *task.outputs]
        sizes, strides = merged_dimensions(task, buffers)
        if sizes == (1,):  # a lone row
            strides = [(0,)] * len(buffers)
        self._task = task
        self._first_output = len(inputs)
        self._inner_sizes = sizes[:-1]  # the outermost size may change
        self._multiprocessors = multiprocessors(task.device)
        self._blocks = cached_method(self._make_blocks)

        self.summed = [i for i, output in enumerate(task.outputs, len(inputs)) if task.is_summed(output)]
        self._group_dims = [dim for dim in range(len(sizes)) if any(strides[i][dim] for i in self.summed)]
        visited = [dim for dim in range(len(sizes)) if dim not in self._group_dims]
        self.row_dividers = dividers([sizes[dim] for dim in visited])

        self.operands: list[Operand] = []  # the inputs, then the outputs
        for buffer, own in zip(buffers, strides, strict=True):
            step = buffer.strides[-1] if width_of(buffer) != 1 else 0
            row_strides = tuple(own[dim] for dim in visited) or (0,)
            block_strides = (0, *(own[dim] for dim in self._group_dims)) if self.summed else ()
            self.operands.append(Operand(buffer, step, row_strides, block_strides))

    def at(self, all_rows: int, tiles: Tiling) -> tuple[int, Blocks]:
        """For a task of this many rows: the rows of each group, and the blocks."""
        sizes = (*self._inner_sizes, all_rows // math.prod(self._inner_sizes))
        group_sizes = [sizes[dim] for dim in self._group_dims]
        groups = math.prod(group_sizes)
        rows = all_rows // groups
        groups *= tiles.columns.chunks
        sums = len(self.summed)
        sharing = blocks_sharing(tiles, rows, groups=groups, sums=sums, multiprocessors=self._multiprocessors)
        return rows, self._blocks(tiles, (sharing, *group_sizes))

    def _make_blocks(self, tiles: Tiling, counts: Shape) -> Blocks:
        """`counts` are the blocks of a group, then the groups along each of their dimensions."""
        operands = list(self.operands)
        sums = []
        for i in self.summed:
            partials = _partials(operands[i], counts)
            operands[i] = _as_operand(partials, operands[i])
            sums.append(partial_sums(self._task, i - self._first_output, partials))
        grid = (tiles.columns.chunks, *counts) if tiles.columns.chunks > 1 else counts
        strides = tuple(each.strides for each in operands)
        return Blocks(math.prod(grid), dividers(grid), counts[0] * tiles.rows, operands, strides, sums)


def _partials(output: Operand, counts: Shape) -> Partials:
    """A row for each block. They lie as the output does, with what is still to be summed outermost."""
    sizes = (width_of(output.buffer), *counts)
    result_strides = (output.step, *output.block_strides)
    order = sorted(range(len(sizes)), key=lambda dim: (dim > 0 and not result_strides[dim], result_strides[dim]))
    return Partials(sizes, dense(sizes, order), result_strides)


def _as_operand(partials: Partials, output: Operand) -> Operand:
    (width, *counts), (step, *block_strides) = partials.sizes, partials.strides
    buffer = Buffer(computed_in(output.buffer.dtype), (*counts, width), (*block_strides, step))
    return Operand(buffer, step, (0,) * len(output.row_strides), tuple(block_strides))
