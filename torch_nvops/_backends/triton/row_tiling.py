"""How the row kernel shares a task among blocks and threads."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import torch

from .blocks import ENOUGH_BLOCKS, SMALL_BLOCK, ceil_div, power_above, power_below


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    bytes_per_thread: int = 512  # of all pieces, as registers hold them
    widest: int = 8192  # a longer row is reduced in chunks of half this
    spread_columns: int = 1024  # a block's chunk, in code with no reduction
    summing_warps: int = 4  # at least
    summing_threads: int = 132 * 512  # how many share a gradient's sum, at least


TUNING = Tuning()
_WARP, _MAX_WARPS = 32, 8
_REGISTER_FILE = 2**18  # bytes
_ROWS_PER_SUM, _MAX_SUMMING_BLOCKS = 48, 4096  # so that partial sums stay small beside the tensor
_TILES_PER_SUM = 16  # so that adding up a tile's rows, at the end, costs little
_LEAST_HELD = 16  # bytes for each column: the steps need some too
_TRANSPOSED_ROWS = 16  # of a 16-bit type, they fill the least that memory delivers


class Footprint(NamedTuple):
    """Of one piece that is read or written."""

    length: int
    dtype: torch.dtype
    summed: bool = False
    fixed: bool = False  # it is the same in all of a block's rows

    @property
    def held(self) -> int:
        """The bytes of registers for an element. Float64's formulas take more, and so does a mask for each column."""
        return 16 if self.dtype.itemsize == 8 else 6 if self.length % 8 else 4


class Tiling(NamedTuple):
    chunk: int  # the most columns in a tile
    chunks: int
    looped: bool
    rows: int
    warps: int
    small_rows: int  # the most in a block that moves no more than SMALL_BLOCK
    is_heavy: bool  # the assembler would rather spill a little than use all registers

    @property
    def spread(self) -> bool:
        return self.chunks > 1 and not self.looped

    def columns(self, length: int) -> int:
        return min(power_above(length), self.chunk)


def tiling(pieces: Sequence[Footprint], longest: int, *, reduces: bool, transposed: bool) -> Tiling:
    """The kernel that it asks for does not depend on the number of rows, so that causes no compiles."""

    def held(chunk: int) -> int:
        """The bytes of registers that a row takes. A saved statistic does not count, since it must change no bits."""
        sizes = [min(power_above(each.length), chunk) * each.held for each in pieces if each.length > 1]
        return max(sum(sizes), _LEAST_HELD * min(power_above(longest), chunk), 4 * len(pieces))

    fits = longest <= TUNING.widest and held(TUNING.widest) <= _REGISTER_FILE
    chunk = TUNING.spread_columns if not reduces else TUNING.widest if fits else TUNING.widest // 2
    looped = reduces and longest > chunk

    per_warp = _WARP * TUNING.bytes_per_thread
    warps = power_above(ceil_div(held(chunk) * (_TRANSPOSED_ROWS if transposed else 1), per_warp))
    warps = max(warps, TUNING.summing_warps if any(each.summed for each in pieces) else 1)
    warps = _MAX_WARPS if looped else min(warps, _MAX_WARPS)

    def small_rows(once: list[bool]) -> int:
        """`once` marks the pieces that a block moves only once."""
        moved = [min(each.length, chunk) * each.dtype.itemsize for each in pieces]
        per_block = sum(compress(moved, once))
        return (SMALL_BLOCK - per_block) // max(sum(moved) - per_block, 1)

    rows = min(warps * per_warp // held(chunk), small_rows([each.summed for each in pieces]))
    return Tiling(
        chunk,
        ceil_div(longest, chunk),
        looped,
        1 if looped else power_below(rows),
        warps,
        0 if looped else small_rows([each.summed or each.fixed for each in pieces]),
        any(each.held > 4 for each in pieces if each.length > 1),
    )


def shares(tiling: Tiling, rows: int, groups: int, sums: int) -> int:
    """How many blocks share each of `groups` sums over this many rows."""
    blocks = max(
        TUNING.summing_threads // (_WARP * tiling.warps),
        min(rows * groups // max(_ROWS_PER_SUM * sums, _TILES_PER_SUM * tiling.rows), _MAX_SUMMING_BLOCKS),
    )
    in_small_block = max(tiling.small_rows // tiling.rows, 1) * tiling.rows
    return min(ceil_div(rows, in_small_block), max(blocks // groups, ceil_div(ENOUGH_BLOCKS, groups)))
