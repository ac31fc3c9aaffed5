"""Chooses the pointwise kernel's walk.

Most tasks are *plain*: one flat run of elements, with a block for each tile. That fails where an
operand is summed, or is broadcast or transposed, and would be read an element at a time. Then a few
tilings are listed, each is given its number of blocks, and the cheapest wins. For the gradient of a bias of
1,024 beside 65,536 rows, in bfloat16:

    one flat run of columns             reads the bias by gathering, and sums nothing in registers
    tiles of 2 rows × 1,024 columns     leaves 1,024 partial sums for each block
    tiles of 16 rows × 128 columns      leaves an eighth as many, and so is chosen
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._caching import cached_method
from ..._ir.shapes import Shape, Strides
from .blocks import GROUP, blocks_per_group, ceil_div, power_above, power_below
from .blocks import TUNING as BLOCKS
from .sums import STATE_SIZES, most_terms
from .walk import COLUMNS, NO_LOOP, ROWS, Crosswise, Tiling, Walk


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    tile_width: int = 128  # elements. A narrower tile makes poor use of memory.
    repeats: int = 16  # tiles for each block, where a loop helps
    looping_blocks: int = 528  # repeats are given up to have this many
    transposed_bytes: int = 32  # of a tile's column, at least: the least that memory delivers
    tiles_per_band: int = 16  # so many that the idle lanes of the last hardly count
    small_task: int = 2**21  # elements. Smaller tasks are tiled like this one, to share its kernel.
    large_task: int = 2**26  # elements. Smaller tasks may leave as many partial sums as this one.
    partial_sums: float = 0.016  # the share of a large task's traffic to aim at

    # What an element costs beside its bytes, in bytes that take as long:
    gathering: float = 2.0  # an access for each element
    repeating: float = 0.25  # an access for each group, of one element
    summing: float = 0.5  # across threads. Turning a transposed tile goes the same way.


TUNING = Tuning()
_ANOTHER_LAUNCH = 0.05  # in the same units. It only breaks ties.


class Use(NamedTuple):
    """What the choice needs to know of an operand."""

    strides: Strides
    dtype: torch.dtype  # for a sum, that of its partial sums
    content: str  # as the kernel's operands have it
    is_output: bool = False
    fold: str = "sum"  # how a sum's terms are merged
    is_staged: bool = False  # a later stage finishes the sum, however few parts it has
    crosswise: Crosswise | None = None  # where it can be read as transposed

    @property
    def is_sum(self) -> bool:
        return self.content == "sums"

    @property
    def part_bytes(self) -> int:
        return self.dtype.itemsize * STATE_SIZES[self.fold]


class Problem(NamedTuple):
    """All that a walk is chosen from."""

    sizes: Shape
    uses: tuple[Use, ...]
    groups: int  # in a tile
    wave: int  # the blocks that are sure to be resident at once

    @property
    def sums(self) -> list[Use]:
        return [use for use in self.uses if use.is_sum]

    @property
    def sums_over_outermost(self) -> bool:
        """Whether every sum does, so that the outermost size changes no result's shape."""
        return not any(use.strides[-1] for use in self.sums)

    @property
    def traffic(self) -> int:
        """Bytes for each element."""
        whole = [use for use in self.uses if use.content == "values" and 0 not in use.strides]
        return sum(use.dtype.itemsize for use in whole) or 1

    @property
    def large_traffic(self) -> int:
        """The bytes that partial sums are measured against."""
        return self.traffic * max(math.prod(self.sizes), TUNING.large_task)

    def with_outermost(self, size: int) -> "Problem":
        return self._replace(sizes=(*self.sizes[:-1], size))


class _Choice(NamedTuple):
    tiling: Tiling
    blocks: int
    step: int  # outermost sizes have the same tiles, up to each multiple of this


class Walks:
    """The walk for each size that the outermost dimension may take. Near sizes share one, a little larger."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._per_outermost = math.prod(problem.sizes[:-1])
        self._plain = Tiling(len(problem.sizes), (), problem.groups)
        flat = Walk(problem.sizes, self._plain)
        self.is_always_plain = not any(
            use.is_sum or use.crosswise or _is_narrow_broadcast(flat, use) for use in problem.uses
        )
        self._choice = cached_method(self._choose)
        self._walk = cached_method(self._make_walk)

    def of(self, elements: int) -> Walk:
        outermost = elements // self._per_outermost
        choice = self._choice(_rounded_up(outermost))
        return self._walk(ceil_div(outermost, choice.step) * choice.step, choice)

    def _choose(self, outermost: int) -> _Choice:
        problem = self._problem.with_outermost(outermost)
        if self.is_always_plain:
            tiling = self._plain
        else:
            least = _rounded_up(TUNING.small_task // self._per_outermost)
            tiling = _cheapest(problem.with_outermost(max(outermost, least)))
        walk = _with_blocks(problem, tiling)

        if not tiling.loops:
            step = outermost
        elif tiling.rows == (len(walk.sizes) - 1,) and problem.sums_over_outermost:
            step = tiling.height * tiling.band
        else:
            step = tiling.width * GROUP if len(problem.sizes) == 1 else 1
        return _Choice(tiling, walk.all_blocks, step)

    def _make_walk(self, outermost: int, choice: _Choice) -> Walk:
        walk = Walk(self._problem.with_outermost(outermost).sizes, choice.tiling)
        if choice.tiling.loops:
            walk.limit_blocks(choice.blocks)
        return walk


def _rounded_up(size: int) -> int:
    """By less than a quarter, so that near sizes share one choice."""
    step = power_below(size // 4)
    return ceil_div(size, step) * step


def _narrowness(walk: Walk, use: Use) -> float:
    """What an operand's accesses cost beside their bytes. It is 0 if they move whole groups."""
    access = walk.access(use.strides).name
    if access == "gather":
        # Across a transposed operand, each access also wastes most of what memory delivers.
        return TUNING.gathering * (GROUP if use.crosswise else 1)
    if access == "transposed":
        return TUNING.summing
    return TUNING.repeating if access in ("uniform", "per_row") else 0


def _is_narrow_broadcast(walk: Walk, use: Use) -> bool:
    return 0 in use.strides and any(use.strides) and _narrowness(walk, use) > 0


# The candidates


def _axes(problem: Problem) -> Iterator[Tiling]:
    """The ways to sort the dimensions into columns and rows. The tiles are still to be shaped."""
    rank = len(problem.sizes)
    for columns in range(1, rank):
        # The rows are all other dimensions, or those along which some operand is broadcast.
        others = tuple(range(columns, rank))
        broadcast = [tuple(dim for dim in others if not use.strides[dim]) for use in problem.uses]
        for rows in dict.fromkeys([others, *broadcast]):
            if rows:
                yield Tiling(columns, rows, problem.groups)

    if rank > 1 and problem.sums_over_outermost:
        for band in _bands(row=math.prod(problem.sizes[:-1])):
            yield Tiling(rank, (rank,), problem.groups, band=band)


def _bands(row: int) -> list[int]:
    """How many rows of this length make whole groups, and how many make whole tiles or enough of them."""
    whole_groups = math.lcm(row, GROUP) // row
    whole_tiles = math.lcm(row, TUNING.tile_width) // row
    long_enough = power_above(ceil_div(TUNING.tiles_per_band * TUNING.tile_width, row))
    longer = max(whole_groups, min(whole_tiles, long_enough))
    return [band for band in dict.fromkeys([whole_groups, longer]) if band > 1]


def _widths(walk: Walk, groups: int) -> list[int]:
    """Of a tile that has so many groups in all."""
    usual = TUNING.tile_width // GROUP
    widest = min(groups, power_above(ceil_div(walk.lengths[COLUMNS], GROUP)))
    for_few_rows = max(groups // power_above(walk.lengths[ROWS]), usual)
    widths = [widest, for_few_rows, 2 * usual, usual, max(usual // 4, 1)]
    return list(dict.fromkeys(min(width, widest) for width in widths))


def _transposing(problem: Problem) -> Iterator[Tiling]:
    """Tiles that are high enough to use what is read of a transposed operand."""
    only_gathered = {use.strides for use in problem.uses if use.content in ("bits", "index")}
    uses = [use for use in problem.uses if use.crosswise and use.strides not in only_gathered]
    for axes in dict.fromkeys(use.crosswise for use in uses):
        assert axes
        own = [use for use in uses if use.crosswise == axes]
        height = max(GROUP, TUNING.transposed_bytes // min(use.dtype.itemsize for use in own))
        transposed = tuple(use.strides for use in own)
        for axis in (ROWS, COLUMNS) if height <= problem.groups else ():
            yield Tiling(*axes, problem.groups // height, height, axis, transposed=transposed)


def _tilings(problem: Problem) -> Iterator[Tiling]:
    yield Tiling(len(problem.sizes), (), problem.groups, loops_along=COLUMNS if problem.sums else NO_LOOP)

    written_bits = [use for use in problem.uses if use.content == "bits" and use.is_output]
    if not written_bits:
        yield from _transposing(problem)
    for axes in _axes(problem):
        walk = Walk(problem.sizes, axes)
        if any(_narrowness(walk, use) for use in written_bits):  # a group must be a byte of a mask
            continue
        sums_columns = axes.band == 1 and any(walk.is_broadcast(use.strides, COLUMNS) for use in problem.sums)
        for width in _widths(walk, problem.groups):
            for axis in (ROWS, COLUMNS) if sums_columns else (ROWS,):
                yield axes._replace(width=width, height=problem.groups // width, loops_along=axis)


# Their blocks and their costs


def _partial_traffic(walk: Walk, use: Use) -> int:
    """Partial sums are written once and read once."""
    return 2 * walk.partials(use.strides).count * use.part_bytes


def _with_blocks(problem: Problem, tiling: Tiling) -> Walk:
    walk = Walk(problem.sizes, tiling)
    if not tiling.loops:
        return walk
    walk.limit_blocks(max(math.prod(walk.tiles) // TUNING.repeats, TUNING.looping_blocks))

    # A sum along the loop leaves partial sums in proportion to the blocks.
    running = [use for use in problem.sums if walk.is_broadcast(use.strides, tiling.loops_along)]
    for use in running:
        allowed_traffic = TUNING.partial_sums * problem.large_traffic / len(running)
        by_traffic = allowed_traffic / _partial_traffic(walk, use)
        together = len(running) if use.is_staged else 1  # one launch finishes all of a stage's folds
        by_terms = most_terms(use.dtype, use.fold) / together / walk.partials(use.strides).terms
        walk.limit_blocks(int(walk.all_blocks * min(by_traffic, by_terms)))

    # Among many waves, a last one that is nearly empty does not show. Among few it does.
    if problem.wave < walk.all_blocks < BLOCKS.many_waves * problem.wave:
        across = walk.blocks_across
        walk.limit_blocks(across * blocks_per_group(across, problem.wave))
    return walk


class _Cost(NamedTuple):
    """Compared field by field."""

    needs_third_launch: bool
    excess_of_partial_sums: float
    time: float  # for each element, in bytes that take as long


def _cost(problem: Problem, tiling: Tiling) -> _Cost:
    walk = _with_blocks(problem, tiling)
    time = float(problem.traffic)
    partial_traffic = 0
    needs_third_launch = False
    for use in problem.uses:
        # What stays the same along the loop is read, or summed across threads, once for each block.
        how_often = 1 / walk.repeats if walk.is_broadcast(use.strides, tiling.loops_along) else 1
        if use.is_sum:
            terms = walk.partials(use.strides).terms
            time += TUNING.summing * how_often + (_ANOTHER_LAUNCH if terms > 1 else 0)
            partial_traffic += _partial_traffic(walk, use) if terms > 1 else 0
            needs_third_launch |= terms > most_terms(use.dtype, use.fold)
        elif any(use.strides):
            time += _narrowness(walk, use) * how_often

    # A tiling that leaves over twice the partial sums that are aimed at is a last resort.
    excess = max(partial_traffic / problem.large_traffic - 2 * TUNING.partial_sums, 0)
    time = time * _slowdown(problem, walk) + partial_traffic / walk.elements
    return _Cost(needs_third_launch, excess, time)


def _slowdown(problem: Problem, walk: Walk) -> float:
    """A rough model: idle lanes count half, and a shortfall in width or in blocks by its fourth root."""
    idle_lanes = (1 + walk.padded / walk.elements) / 2
    too_narrow = TUNING.tile_width / (walk.tiling.width * GROUP) if walk.tiles[COLUMNS] > 1 else 1
    too_few_blocks = min(TUNING.looping_blocks, math.prod(walk.tiles)) / walk.all_blocks
    return idle_lanes * max(too_narrow, 1) ** 0.25 * max(too_few_blocks, 1) ** 0.25


def _cheapest(problem: Problem) -> Tiling:
    return min(_tilings(problem), key=lambda tiling: _cost(problem, tiling))
