"""How the row kernel walks a task's rows: which dimensions a block visits, and where each tensor's rows then lie."""

import math
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

from ..._ir.dtypes import computed_in
from ..._ir.shapes import Shape, coalesce, dense, expanded
from ..task import Buffer, Task
from .blocks import GROUP, multiprocessors
from .launch import dividers
from .launcher import PartialSums
from .row_tiling import Mode, Tiling, blocks_sharing
from .sums import finisher


def width_of(buffer: Buffer) -> int:
    return buffer.shape[-1] if buffer.shape else 1


class Operand(NamedTuple):
    """A tensor as the kernel addresses it."""

    buffer: Buffer
    step: int  # from column to column
    strides: tuple[int, ...]  # for the coordinates of a row, and then of a block that sums
    row_dims: int

    @property
    def is_transposed(self) -> bool:
        return self.step > 1 and self.strides[0] == 1

    @property
    def is_fixed(self) -> bool:
        """Whether all of a block's rows are one, as a weight's are."""
        return not any(self.strides[: self.row_dims])

    def access(self, columns: range) -> str:
        if len(columns) == 1 or self.step == 0:
            return "uniform"
        if self.step * columns.step != 1:
            return "transposed" if self.is_transposed else "strided"
        in_groups = not any(each % GROUP for each in (columns.start, len(columns), *self.strides))
        return "wide" if in_groups and self.buffer.aligned else "contiguous"

    def pairs(self, columns: range) -> range | None:
        """Every other column, together with its neighbour, if wide accesses can then be used."""
        start = columns.start - columns.start % 2
        both = range(start, start + 2 * len(columns))
        return (
            both if columns.step == 2 and both.stop <= width_of(self.buffer) and self.access(both) == "wide" else None
        )


class Grid(NamedTuple):
    """What the number of blocks decides of a launch."""

    blocks: int
    operands: list[Operand]  # with partial sums in the place of a summed output
    strides: tuple[tuple[int, ...], ...]
    dividers: tuple[Any, ...]
    hop: int
    sums: list[PartialSums]


def _partial_sums(task: Task, i: int, output: Operand, sizes: Shape) -> tuple[Operand, PartialSums]:
    """A row of partial sums of output i for each block. `sizes` are those of the columns and of the blocks."""
    strides = (output.step, *output.strides[output.row_dims :])
    order = sorted(range(len(sizes)), key=lambda d: (d > 0 and strides[d] == 0, strides[d]))
    step, *own = dense(sizes, order)
    shape, dtype = tuple(sizes[d] for d in order), output.buffer.dtype
    partials = Buffer(computed_in(dtype), shape, dense(shape, range(len(shape))))
    finish = finisher(partials, [strides[d] == 0 for d in order], dtype, task.device)
    by_blocks = Buffer(partials.dtype, (*sizes[1:], sizes[0]), (*own, step))
    operand = Operand(by_blocks, step, (*[0] * output.row_dims, *own), output.row_dims)
    return operand, PartialSums(i, by_blocks.allocator(task.device), finish)


def _grid(task: Task, wholes: Sequence[Operand], sums: dict[int, bool], tiles: Tiling, blocks: Shape) -> Grid:
    """`blocks` counts the blocks that share the rows, and then those along each dimension that they stay put in."""
    operands, pending = [*wholes], []
    for i, is_total in sums.items():
        width = tiles.columns.chunks if is_total else width_of(wholes[i].buffer)
        operands[i], partials = _partial_sums(task, i, wholes[i], (width, *blocks))
        pending.append(partials)
    sizes = (tiles.columns.chunks, *blocks) if tiles.columns.mode is Mode.SPREAD else blocks
    strides = tuple(each.strides for each in operands)
    return Grid(math.prod(sizes), operands, strides, dividers(sizes), blocks[0] * tiles.rows, pending)


class RowWalk:
    """A block visits rows along the dimensions that every summed output is summed over, and stays put in the others.

    `buffers` are the outputs, then the inputs. `sums` has the summed outputs, each with whether it is a total.
    """

    def __init__(self, task: Task, buffers: Sequence[Buffer], sums: dict[int, bool]) -> None:
        full = [expanded(buffer.shape, buffer.strides, len(task.shape)) for buffer in buffers]
        sizes, strides = coalesce(task.shape, task.order, full)
        strides = [[0] for _ in buffers] if sizes == [1] else strides
        fixed = [d for d in range(len(sizes)) if any(strides[i][d] for i in sums)]
        visited = [d for d in range(len(sizes)) if d not in fixed]
        self.operands = []
        for buffer, along, own in zip(buffers, full, strides, strict=True):
            of_rows, of_blocks = [own[d] for d in visited] or [0], [0, *(own[d] for d in fixed)] if sums else []
            self.operands.append(Operand(buffer, along[-1], (*of_rows, *of_blocks), len(of_rows)))
        self.dividers = dividers([sizes[d] for d in visited])  # the outermost size has none, so it may change
        self._inner, self._fixed, self._sums = sizes[:-1], fixed, len(sums)
        self._multiprocessors = multiprocessors(task.device)
        self._grid = lru_cache(maxsize=256)(partial(_grid, task, self.operands, sums))

    def at(self, height: int, tiles: Tiling) -> tuple[int, Grid]:
        """For this many rows in all: the rows that each group of blocks visits, and the blocks."""
        sizes = (*self._inner, height // math.prod(self._inner))
        group_sizes = [sizes[d] for d in self._fixed]
        count = height // (groups := math.prod(group_sizes))
        if tiles.columns.mode is Mode.SPREAD:
            groups *= tiles.columns.chunks
        sharing = blocks_sharing(tiles, count, groups=groups, sums=self._sums, multiprocessors=self._multiprocessors)
        return count, self._grid(tiles, (sharing, *group_sizes))
