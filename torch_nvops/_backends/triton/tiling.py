"""Chooses a walk, by weighing a few tilings' narrow accesses, idle lanes and partial sums against each other."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

import torch

from ..._ir.shapes import Shape, Strides
from .blocks import ceil_div, power_above, power_below
from .sums import STATE_SIZES, most_terms
from .walk import COLUMNS, LANES, ROWS, Tiling, Walk

_SMALL = 2**21  # elements. Smaller tasks are tiled as if they had this many, so that they share their kernels.
_LARGE = 2**26  # elements. From here on, partial sums add at most `_PARTIALS` to the traffic.
_PARTIALS = 0.04
_NARROW = {"gather": 2, "uniform": 0.25, "per_row": 0.25}  # such an access's instructions, as bytes an element


class Use(NamedTuple):
    """What the choice needs to know of an operand."""

    strides: Strides
    dtype: torch.dtype  # for a sum, that of its partial sums
    content: str  # as the kernel's operands have it, or "written bits"
    fold: str = "sum"  # how a sum's terms are merged
    is_staged: bool = False  # a later stage finishes the sum, however few parts it has

    @property
    def part_bytes(self) -> int:
        return self.dtype.itemsize * STATE_SIZES[self.fold]

    @property
    def is_sum(self) -> bool:
        return self.content == "sums"


class Goals(NamedTuple):
    groups: int  # in a tile
    width: int  # groups: a narrower tile makes poor use of memory
    repeats: int  # tiles for each block, where a loop helps
    blocks: int  # repeats are given up to have this many


def is_plain(sizes: Sequence[int], uses: Sequence[Use]) -> bool:
    """Whether one tile for each block is best, whatever the outermost size."""
    plain = Walk(sizes, Tiling(len(sizes), (), 1))
    return not any(use.is_sum or _is_narrow_broadcast(plain, use) for use in uses)


def walks(sizes: Sequence[int], uses: tuple[Use, ...], goals: Goals) -> Callable[[int], Walk]:
    """The walk for each number of elements that another outermost size gives. Near sizes share one, a little larger."""
    inner, per_outermost = tuple(sizes[:-1]), math.prod(sizes[:-1])
    plain = Tiling(len(sizes), (), goals.groups) if is_plain(sizes, uses) else None
    keeps_outermost = any(use.is_sum and use.strides[-1] for use in uses)

    @cache
    def choice(outermost: int) -> tuple[Tiling, int, int]:
        """The tiling, its blocks, and the outermost sizes that have the same tiles."""
        tiling = plain or _best((*inner, max(outermost, _rounded_up(_SMALL // per_outermost))), uses, goals)
        walk = _walk((*inner, outermost), tiling, uses, goals)
        if tiling.loops_along < 0:
            alike = outermost
        elif tiling.rows == (len(walk.sizes) - 1,) and not keeps_outermost:
            alike = tiling.height * tiling.band
        else:
            alike = 1 if inner else tiling.width * LANES
        return tiling, math.prod(walk.blocks), alike

    @lru_cache(maxsize=256)
    def walk_of(outermost: int, tiling: Tiling, blocks: int) -> Walk:
        walk = Walk((*inner, outermost), tiling)
        if tiling.loops_along >= 0:
            walk.limit_blocks(blocks)
        return walk

    def walk_for(count: int) -> Walk:
        outermost = count // per_outermost
        tiling, blocks, alike = choice(_rounded_up(outermost))
        return walk_of(outermost + -outermost % alike, tiling, blocks)

    return walk_for


def _rounded_up(size: int) -> int:
    """By less than a quarter, so that near sizes share one choice."""
    return size + -size % power_below(size // 4)


def _is_narrow_broadcast(walk: Walk, use: Use) -> bool:
    return 0 in use.strides and any(use.strides) and walk.access(use.strides).name in _NARROW


def _traffic(uses: Sequence[Use]) -> int:
    """Bytes for each element."""
    return sum(use.dtype.itemsize for use in uses if 0 not in use.strides and use.content == "values") or 1


def _walk(sizes: Sequence[int], tiling: Tiling, uses: Sequence[Use], goals: Goals) -> Walk:
    walk, along = Walk(sizes, tiling), tiling.loops_along
    if along < 0:
        return walk
    walk.limit_blocks(max(math.prod(walk.tiles) // goals.repeats, goals.blocks))
    running = [use for use in uses if use.is_sum and walk.is_broadcast(use.strides, along)]
    for use in running:  # each leaves partial sums in proportion to the blocks
        partials, blocks = walk.partials(use.strides), math.prod(walk.blocks)
        allowed = 0.4 * _PARTIALS * _traffic(uses) * max(math.prod(sizes), _LARGE) / len(running)
        moved = 2 * math.prod(partials.sizes) * use.part_bytes
        walk.limit_blocks(int(blocks * min(most_terms(use.dtype, use.fold) / partials.terms, allowed / moved)))
    return walk


def _axes(sizes: Shape, uses: Sequence[Use], width: int) -> Iterator[tuple[int, tuple[int, ...], int]]:
    """Columns, rows and band."""
    rank = len(sizes)
    yield rank, (), 1
    for columns in range(1, rank):
        rest = tuple(range(columns, rank))
        broadcast = (tuple(d for d in rest if not use.strides[d]) for use in uses)
        yield from ((columns, rows, 1) for rows in dict.fromkeys((rest, *broadcast)) if rows)
    if rank > 1 and not any(use.is_sum and use.strides[-1] for use in uses):
        inner = math.prod(sizes[:-1])
        whole_groups, whole_tiles = (math.lcm(inner, multiple) // inner for multiple in (LANES, LANES * width))
        long_enough = power_above(ceil_div(16 * LANES * width, inner))  # that the last tile's idle lanes hardly count
        bands = dict.fromkeys((whole_groups, max(whole_groups, min(whole_tiles, long_enough))))
        yield from ((rank, (rank,), band) for band in bands if band > 1)


def _tilings(sizes: Shape, uses: Sequence[Use], goals: Goals) -> Iterator[Tiling]:
    groups, sums = goals.groups, [use for use in uses if use.is_sum]
    for columns, rows, band in _axes(sizes, uses, goals.width):
        if not rows:
            yield Tiling(columns, rows, groups, loops_along=COLUMNS if sums else -1)
            continue
        walk = Walk(sizes, Tiling(columns, rows, groups, band=band))
        if any(use.content == "written bits" and walk.access(use.strides).name in _NARROW for use in uses):
            continue
        widest = min(groups, power_above(ceil_div(walk.lengths[COLUMNS], LANES)))
        for_few_rows = max(groups // power_above(walk.lengths[ROWS]), goals.width)
        widths = (widest, for_few_rows, 2 * goals.width, goals.width, goals.width // 4 or 1)
        sums_columns = band == 1 and any(walk.is_broadcast(use.strides, COLUMNS) for use in sums)
        for width in dict.fromkeys(min(width, widest) for width in widths):
            for along in (ROWS, COLUMNS) if sums_columns else (ROWS,):
                yield Tiling(columns, rows, width, groups // width, along, band)


def _cost(walk: Walk, uses: Sequence[Use], goals: Goals) -> tuple[bool, float, float]:
    """Whether a sum needs a third launch; how far partial sums pass their limit; and bytes, or their like in time."""
    tiling, elements = walk.tiling, walk.elements
    work, moved, too_long = float(_traffic(uses)), 0.0, False
    for use in uses:
        once = 1 / walk.repeats if walk.is_broadcast(use.strides, tiling.loops_along) else 1
        if use.is_sum:
            partials = walk.partials(use.strides)
            work += 0.5 * once + 0.05 * (partials.terms > 1)  # summing across threads, and another launch
            moved += 2 * math.prod(partials.sizes) * use.part_bytes if partials.terms > 1 else 0
            too_long |= partials.terms > most_terms(use.dtype, use.fold)
        elif any(use.strides):
            work += _NARROW.get(walk.access(use.strides).name, 0) * once
    work *= (1 + walk.padded / elements) / 2
    if walk.tiles[COLUMNS] > 1 and tiling.width < goals.width:
        work *= (goals.width / tiling.width) ** 0.25
    work *= max(min(goals.blocks, math.prod(walk.tiles)) / math.prod(walk.blocks), 1) ** 0.25
    excess = moved / (_traffic(uses) * max(elements, _LARGE)) - 0.8 * _PARTIALS
    return too_long, max(excess, 0), work + moved / elements


@lru_cache(maxsize=1024)
def _best(sizes: Shape, uses: tuple[Use, ...], goals: Goals) -> Tiling:
    return min(_tilings(sizes, uses, goals), key=lambda each: _cost(_walk(sizes, each, uses, goals), uses, goals))
