"""How the row kernel shares a task among blocks and threads.

A block holds whole rows if it can, and otherwise a *chunk* of each. In bfloat16, RMSNorm at a width of 5,120 gets:

    forward     4 warps, 1 row, 5 slabs of 1,024    40 elements of each tensor in a thread
    backward    8 warps, 1 row, 3 slabs of 2,048    24, since it holds more tensors

None of this depends on the number of rows, so that causes no compiles, and changes no bits.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from .blocks import GROUP, WARP, blocks_per_group, ceil_div, power_above, power_below
from .blocks import TUNING as BLOCKS
from .slabs import Slabs


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    widest: int = 8192  # the most columns that are reduced whole
    chunk: int = 4096  # columns, where a wider row is reduced in chunks
    spread_columns: int = 1024  # a block's chunk, in code with no reduction
    most_warps: int = 8
    most_slabs: int = 7  # of a piece
    fewest_slabs: int = 3  # that a backward may have. With two, nearly half of a row could be padding.
    backward_slabs: int = 14  # of all tensors but one, at most
    # Other lengths take one padded tile, so that lengths which keep changing compile few kernels.
    slabs_for_multiples_of: int = 32
    # What a thread holds of all pieces, in bytes of registers:
    bytes_per_thread: int = 512
    most_bytes_per_thread: int = 1280  # beyond this, narrower accesses cost less than spills
    least_bytes_per_column: int = 16  # however few the pieces are, since the steps need some too
    transposed_rows: int = 16  # in a tile. Of a 16-bit type, they fill the least that memory delivers.
    # Where a block visits many tiles:
    summing_warps: int = 4
    other_registers: int = 24  # of a thread: for addresses, and for the values inside a formula
    rows_per_sum: int = 32  # a block leaves partial sums, so fewer blocks share few rows
    rows_per_weight: int = 32  # that a block visits with its chunk of a weight


TUNING = Tuning()
_REGISTERS_PER_SM = 2**16
_MOST_REGISTERS = 255  # of a thread


class Footprint(NamedTuple):
    """Of one piece that is read or written."""

    length: int
    dtype: torch.dtype
    summed: bool = False
    fixed: bool = False  # it is the same in all of a block's rows

    @property
    def held(self) -> int:
        """The bytes of registers for an element. Float64's formulas take more, and so does a mask for each column."""
        return 16 if self.dtype.itemsize == 8 else 6 if self.length % GROUP else 4


class Columns(NamedTuple):
    """How a block holds the columns of a row."""

    chunk: int  # the most that it holds at once
    chunks: int
    most_slabs: int

    def slabs(self, length: int) -> Slabs:
        """For a piece of this length: the narrowest slabs that are few enough, and that still fill a warp."""
        in_chunk = min(length, self.chunk)
        narrowest, widest = WARP * GROUP, WARP * GROUP * TUNING.most_warps
        if in_chunk <= narrowest or length % TUNING.slabs_for_multiples_of:
            return Slabs(1, power_above(in_chunk))
        columns = power_above(ceil_div(in_chunk, self.most_slabs))
        columns = min(max(columns, narrowest), widest)
        return Slabs(ceil_div(in_chunk, columns), columns)


class Tiling(NamedTuple):
    columns: Columns
    rows: int  # in a tile
    warps: int
    small_rows: int  # the most in a block that moves no more than a small block may
    keeps_weights: bool  # a block reads its chunk of them once, and visits many tiles
    resident: int | None  # blocks on an SM, if the assembler is to use all the registers that this leaves them


def columns_for(pieces: Sequence[Footprint], longest: int, *, reduces: bool, chunks: int, is_derived: bool) -> Columns:
    """`chunks` is 0, unless the reductions are of so many chunks each.

    The slabs decide the order of a sum. A forward's depend on the width alone, since `nv.recompute` runs a part of it
    and must get the same bits. A backward holds more tensors, and takes fewer and wider slabs to have room for them.
    """
    most_slabs = TUNING.most_slabs
    if is_derived:
        tensors = ceil_div(sum(each.length for each in pieces if each.length > 1), longest)
        with_room = TUNING.backward_slabs // max(tensors - 1, 1)  # a result takes an input's place
        most_slabs = min(most_slabs, max(with_room, TUNING.fewest_slabs))

    if chunks:
        chunk = TUNING.chunk
    else:
        chunk = TUNING.widest if reduces else TUNING.spread_columns
        assert longest <= chunk or not reduces
    return Columns(chunk, max(chunks, ceil_div(longest, chunk)), most_slabs)


def tiling(pieces: Sequence[Footprint], longest: int, columns: Columns, *, transposed: bool) -> Tiling:
    # A saved statistic has length 1. It does not count, so that it changes nothing for the other results.
    wide = [each for each in pieces if each.length > 1]
    sums = any(each.summed for each in pieces)
    slabs = columns.slabs(longest)
    of_pieces = sum(columns.slabs(each.length).padded * each.held for each in wide)
    held = max(of_pieces, TUNING.least_bytes_per_column * slabs.padded, 4 * len(pieces))  # by one row

    per_row = _warps_per_row(wide, slabs, held)
    warps = max(per_row, TUNING.summing_warps if sums else 1)
    if transposed:
        warps = max(warps, _warps_to_hold(TUNING.transposed_rows * held, TUNING.bytes_per_thread))
    warps = min(warps, TUNING.most_warps)

    rows = max(warps * WARP * TUNING.bytes_per_thread // held, warps // per_row)
    rows = power_below(min(rows, _small_rows(pieces, columns, keeps_weights=False)))
    if slabs.number > 1 and not transposed:  # warps that have no row of their own would split the groups
        warps = min(warps, rows * per_row)

    if sums:
        resident: int | None = _resident(rows * held, warps, len(wide))
    else:  # with masks or float64, the assembler would rather spill a little than use all registers
        resident = 1 if any(each.held > 4 for each in wide) else None
    keeps_weights = columns.chunks > 1 and any(each.fixed for each in wide)
    return Tiling(columns, rows, warps, _small_rows(pieces, columns, keeps_weights=True), keeps_weights, resident)


def _warps_to_hold(held: int, per_thread: int) -> int:
    return power_above(ceil_div(held, WARP * per_thread))


def _warps_per_row(wide: Sequence[Footprint], slabs: Slabs, held: int) -> int:
    """As many as its bytes call for, but no more than keep 16-byte accesses, unless a thread would overflow."""
    itemsize = min((each.dtype.itemsize for each in wide if each.dtype != torch.bool), default=2)
    with_wide_accesses = max(slabs.columns * itemsize // (16 * WARP), 1)
    usual = min(_warps_to_hold(held, TUNING.bytes_per_thread), with_wide_accesses)
    return max(usual, _warps_to_hold(held, TUNING.most_bytes_per_thread))


def _resident(held: int, warps: int, pieces: int) -> int:
    """How many blocks that hold so many bytes can share an SM. The kernel is then compiled to fit."""
    threads = WARP * warps
    others = max(TUNING.other_registers, 2 * pieces)  # an address takes two
    registers = min(others + held // (4 * threads), _MOST_REGISTERS)
    resident_threads = min(_REGISTERS_PER_SM // registers, BLOCKS.resident_threads)
    return max(resident_threads // threads, 1)


def _small_rows(pieces: Sequence[Footprint], columns: Columns, *, keeps_weights: bool) -> int:
    """How many rows a block can take, and still move no more than a small block may."""
    per_block = per_row = 0
    for each in pieces:
        moved = min(each.length, columns.chunk) * each.dtype.itemsize
        if each.summed or (each.fixed and keeps_weights):
            per_block += moved
        else:
            per_row += moved
    return (BLOCKS.small_bytes - per_block) // max(per_row, 1)


def blocks_sharing(tiles: Tiling, rows: int, *, groups: int, sums: int, multiprocessors: int) -> int:
    """How many blocks share the rows of each group. A group has partial sums of its own, or is a chunk."""
    if not sums and not tiles.keeps_weights:
        return ceil_div(rows, tiles.rows)
    small_blocks = ceil_div(rows, max(tiles.small_rows, tiles.rows))  # on average: they take turns at the tiles
    usual_wave = multiprocessors * max(BLOCKS.resident_threads // (WARP * tiles.warps), 1)
    if not sums:
        by_weights = rows // max(TUNING.rows_per_weight, tiles.rows)
        return min(small_blocks, max(by_weights, blocks_per_group(groups, usual_wave)))

    # Every SM gets as many blocks as it holds at once. If their partial sums would then rival the rows,
    # it gets fewer, down to half of the usual threads.
    assert tiles.resident
    in_full_waves = blocks_per_group(groups, tiles.resident * multiprocessors)
    fewest = ceil_div(max(BLOCKS.enough, usual_wave // 2), groups)
    return min(small_blocks, in_full_waves, max(rows // TUNING.rows_per_sum, fewest))
