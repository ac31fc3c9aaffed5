"""How the pointwise kernel walks a task's elements: its tiles, its blocks, and how each operand then lies."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._ir.shapes import Shape, Strides, dense
from .blocks import ENOUGH_BLOCKS, ceil_div
from .launch import dividers

LANES = 8
COLUMNS, ROWS, BATCH = range(3)


class Tiling(NamedTuple):
    """Dimensions count from the innermost. Those that are in neither the columns nor the rows are the batch."""

    columns: int  # how many dimensions, from the innermost
    rows: tuple[int, ...]
    width: int  # in groups
    height: int = 1
    loops_along: int = -1
    # The outermost dimension is cut into bands of so many, and a band goes into the columns. Rows of 33 then fill
    # whole groups, 8 at a time.
    band: int = 1


class Access(NamedTuple):
    """How an operand lies, in the kernel's terms."""

    name: str
    strides: Strides


class Partials(NamedTuple):
    """What the kernel leaves of a sum. The dimensions are the walk's."""

    sizes: Shape
    strides: Strides
    summed: tuple[bool, ...]
    outer_strides: Strides  # the kernel's: from row to row, and along the batch

    @property
    def terms(self) -> int:
        return math.prod(size for size, summed in zip(self.sizes, self.summed, strict=True) if summed)


class Walk:
    """A tiling of certain sizes. At first each tile has a block of its own."""

    def __init__(self, sizes: Sequence[int], tiling: Tiling) -> None:
        self.tiling, columns, band = tiling, tiling.columns, tiling.band
        self.sizes = tuple(sizes) if band == 1 else (*sizes[:-1], band, ceil_div(sizes[-1], band))
        batch = tuple(d for d in range(columns, len(self.sizes)) if d not in tiling.rows)
        self.axes = tuple(range(columns)), tiling.rows, batch
        self.lengths = [math.prod(self.sizes[d] for d in axis) for axis in self.axes]
        self.elements = math.prod(sizes)
        self.tiles = *map(ceil_div, self.lengths, (tiling.width * LANES, tiling.height)), self.lengths[BATCH]
        self.blocks = list(self.tiles)
        self.grouped = columns == 1 or sizes[0] % LANES == 0

    def ragged(self, elements: int) -> str:
        if self.tiling.rows and self.lengths[COLUMNS] % LANES:
            return "every_row"
        return "end" if elements // self.lengths[BATCH] % LANES else "nowhere"

    @property
    def padded(self) -> int:
        """The elements of all tiles."""
        return math.prod(self.tiles) * self.tiling.width * self.tiling.height * LANES

    @property
    def repeats(self) -> float:
        """Tiles for each block."""
        return math.prod(self.tiles) / math.prod(self.blocks)

    def limit_blocks(self, most: int) -> None:
        """Has blocks take several tiles, as long as there are still enough blocks."""
        along = self.tiling.loops_along
        across = math.prod(self.blocks) // self.blocks[along]
        self.blocks[along] = min(self.blocks[along], max(most // across, ceil_div(ENOUGH_BLOCKS, across)))

    def _banded(self, strides: Sequence[int]) -> Sequence[int]:
        return strides if self.tiling.band == 1 else (*strides, strides[-1] * self.tiling.band)

    def is_broadcast(self, strides: Sequence[int], axis: int) -> bool:
        strides = self._banded(strides)
        return axis >= 0 and not any(strides[d] for d in self.axes[axis])

    def access(self, strides: Sequence[int]) -> Access:
        strides, columns = self._banded(strides), self.tiling.columns
        inner, outer = strides[:columns], tuple(strides[d] for d in (*self.axes[ROWS], *self.axes[BATCH]))
        if not any(stride % LANES for stride in outer):
            in_groups = tuple(stride // LANES for stride in outer)
            if tuple(inner) == dense(self.sizes[:columns], range(columns)):
                return Access("dense", in_groups)
            if self.grouped and inner[0] == 1 and not any(stride % LANES for stride in inner[1:]):
                return Access("aligned", (1, *(stride // LANES for stride in inner[1:]), *in_groups))
        if outer and not any(inner):
            return Access("per_row", outer)
        return Access("uniform" if self.grouped and inner[0] == 0 else "gather", (*inner, *outer))

    def partials(self, strides: Sequence[int]) -> Partials:
        """For a sum over the dimensions where these strides are 0."""
        sizes = list(self.sizes)
        for axis in (COLUMNS, ROWS):
            if self.is_broadcast(strides, axis):
                for i, d in enumerate(self.axes[axis]):
                    sizes[d] = 1 if i else self.blocks[axis]
        own = dense(tuple(sizes), [d for axis in self.axes for d in axis])
        outer = tuple(own[axis[0]] for axis in self.axes[ROWS:] if axis)
        return Partials(tuple(sizes), own, tuple(stride == 0 for stride in self._banded(strides)), outer)

    def column_dividers(self) -> tuple[Any, ...]:
        sizes = self.sizes[: self.tiling.columns]
        return dividers((ceil_div(sizes[0], LANES), *sizes[1:]) if self.grouped else sizes)

    def rows_and_loop(self) -> tuple[tuple[Any, ...], tuple[int, ...]]:
        """The kernel's arguments of those names."""
        along = self.tiling.loops_along
        loop = (self.tiles[along], self.blocks[along]) if along >= 0 else ()
        if not self.tiling.rows:
            return (), loop
        outer = (dividers([self.sizes[d] for d in axis]) for axis in self.axes[ROWS:])
        return (self.lengths[COLUMNS], *outer, dividers(self.blocks)), loop
