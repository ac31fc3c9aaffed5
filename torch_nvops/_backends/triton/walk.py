"""How the pointwise kernel walks a task's elements: its tiles, its blocks, and how each operand then lies.

The task's dimensions, which count from the innermost, are sorted into three *axes*. A tile spans
some columns and some rows, and lies in one place of the batch. For a tensor (B, T, C) and the
gradient of a (B, 1, C) beside it, the sizes are (C, T, B), and a good walk is:

    columns   C     a tile is 16 groups wide
    rows      T     and 16 rows high. A block loops along here, and sums as it goes.
    batch     B     each block stays in one place
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..._ir.shapes import Strides, dense
from .blocks import GROUP, ceil_div
from .blocks import TUNING as BLOCKS
from .launch import Dividers, Integers, dividers
from .partials import Partials

COLUMNS, ROWS, BATCH = range(3)
NO_LOOP = -1


class Tiling(NamedTuple):
    """The dimensions that are in neither the columns nor the rows are the batch."""

    columns: int  # how many dimensions, from the innermost
    rows: tuple[int, ...]  # which dimensions
    width: int  # of a tile, in groups
    height: int = 1
    loops_along: int = NO_LOOP
    # The outermost dimension is cut into bands of so many, and a band goes into the columns. Rows of
    # 33 then fill whole groups, 8 at a time.
    band: int = 1
    transposed: tuple[Strides, ...] = ()  # those of the operands whose neighbours in memory lie along the rows

    @property
    def loops(self) -> bool:
        return self.loops_along != NO_LOOP


class Access(NamedTuple):
    """How an operand lies. The kernel's `Operand` explains the names."""

    name: str
    strides: Strides  # those that the kernel needs for it


class Walk:
    """A tiling of certain sizes. Each tile has a block of its own, until `limit_blocks` is called."""

    def __init__(self, sizes: Sequence[int], tiling: Tiling) -> None:
        self.tiling = tiling
        self.elements = math.prod(sizes)
        self.sizes = tuple(sizes)
        if tiling.band > 1:
            self.sizes = (*sizes[:-1], tiling.band, ceil_div(sizes[-1], tiling.band))
        # Whether every group lies along the innermost dimension, and so has one set of coordinates.
        self.grouped = tiling.columns == 1 or sizes[0] % GROUP == 0

        # By axis:
        batch = tuple(dim for dim in range(tiling.columns, len(self.sizes)) if dim not in tiling.rows)
        self.dims = (tuple(range(tiling.columns)), tiling.rows, batch)
        self.lengths = [math.prod(self.sizes[dim] for dim in dims) for dims in self.dims]
        tile = (tiling.width * GROUP, tiling.height, 1)
        self.tiles = list(map(ceil_div, self.lengths, tile))
        self.blocks = list(self.tiles)

    @property
    def padded(self) -> int:
        """The elements of all tiles."""
        return math.prod(self.tiles) * self.tiling.width * self.tiling.height * GROUP

    @property
    def all_blocks(self) -> int:
        return math.prod(self.blocks)

    @property
    def blocks_across(self) -> int:
        """Those along the axes that the loop does not follow."""
        return self.all_blocks // self.blocks[self.tiling.loops_along]

    @property
    def repeats(self) -> float:
        """Tiles for each block."""
        return math.prod(self.tiles) / self.all_blocks

    def limit_blocks(self, most: int) -> None:
        """Has blocks take several tiles, as long as there are still enough blocks."""
        axis, across = self.tiling.loops_along, self.blocks_across
        along = max(most // across, ceil_div(BLOCKS.enough, across))
        self.blocks[axis] = min(self.blocks[axis], along)

    def ragged(self, elements: int) -> str:
        """Where a group may be cut short, if the task has this many elements."""
        if self.tiling.rows and self.lengths[COLUMNS] % GROUP:
            return "every_row"
        return "end" if elements // self.lengths[BATCH] % GROUP else "nowhere"

    def _banded(self, strides: Strides) -> Strides:
        """An operand's strides, with one more from band to band."""
        return strides if self.tiling.band == 1 else (*strides, strides[-1] * self.tiling.band)

    def is_broadcast(self, strides: Strides, axis: int) -> bool:
        strides = self._banded(strides)
        return axis != NO_LOOP and not any(strides[dim] for dim in self.dims[axis])

    def access(self, strides: Strides) -> Access:
        if strides in self.tiling.transposed:
            return Access("transposed", _in_groups(tuple(strides[dim] for dim in (0, *self.dims[BATCH]))))
        strides = self._banded(strides)
        columns = self.tiling.columns
        inner = strides[:columns]
        outer = tuple(strides[dim] for dim in (*self.dims[ROWS], *self.dims[BATCH]))
        if _are_whole_groups(outer):
            if inner == dense(self.sizes[:columns], range(columns)):
                return Access("dense", _in_groups(outer))
            if self.grouped and inner[0] == 1 and _are_whole_groups(inner[1:]):
                return Access("aligned", (1, *_in_groups(inner[1:] + outer)))
        if outer and not any(inner):
            return Access("per_row", outer)
        return Access("uniform" if self.grouped and inner[0] == 0 else "gather", inner + outer)

    def partials(self, strides: Strides) -> Partials:
        """What the kernel leaves of a sum over the dimensions where these strides are 0.

        Along an axis that is summed over whole, that is one number for each block.
        """
        sizes = list(self.sizes)
        for axis in (COLUMNS, ROWS):
            if self.dims[axis] and self.is_broadcast(strides, axis):
                first, *others = self.dims[axis]
                sizes[first] = self.blocks[axis]
                for dim in others:
                    sizes[dim] = 1
        order = [dim for dims in self.dims for dim in dims]
        return Partials(tuple(sizes), dense(tuple(sizes), order), self._banded(strides))

    # The kernel's arguments

    def strides_of(self, partials: Partials) -> Strides:
        """From row to row, and along the batch."""
        return tuple(partials.strides[dims[0]] for dims in self.dims[ROWS:] if dims)

    def column_dividers(self) -> Dividers:
        innermost, *others = self.sizes[: self.tiling.columns]
        return dividers([ceil_div(innermost, GROUP) if self.grouped else innermost, *others])

    def rows_argument(self) -> tuple[Integers, ...]:
        if not self.tiling.rows:
            return ()
        of_rows, of_batch = (dividers([self.sizes[dim] for dim in dims]) for dims in self.dims[ROWS:])
        return self.lengths[COLUMNS], of_rows, of_batch, dividers(self.blocks)

    def loop_argument(self) -> tuple[int, ...]:
        axis = self.tiling.loops_along
        return (self.tiles[axis], self.blocks[axis]) if self.tiling.loops else ()


class Crosswise(NamedTuple):
    """The columns and rows of a tiling in which an operand is transposed."""

    columns: int
    rows: tuple[int, ...]


def crosswise(sizes: Sequence[int], strides: Strides) -> Crosswise | None:
    """None, unless the operand's neighbours in memory lie along outer dimensions, and in whole groups."""
    if 1 not in strides[1:] or not strides[0]:
        return None
    first = strides.index(1, 1)
    rows = [first]
    for dim in range(first + 1, len(sizes)):
        if strides[dim] != strides[dim - 1] * sizes[dim - 1]:
            break
        rows.append(dim)
    others = tuple(stride for dim, stride in enumerate(strides) if dim not in rows)
    if math.prod(sizes[dim] for dim in rows) % GROUP or not _are_whole_groups(others):
        return None
    are_evenly_spaced = all(strides[dim] == strides[dim - 1] * sizes[dim - 1] for dim in range(1, first))
    return Crosswise(first if are_evenly_spaced else 1, tuple(rows))


def _are_whole_groups(strides: Strides) -> bool:
    return not any(stride % GROUP for stride in strides)


def _in_groups(strides: Strides) -> Strides:
    return tuple(stride // GROUP for stride in strides)
