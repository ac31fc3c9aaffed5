"""Runs a task with reductions or views as one launch of the row kernel."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from itertools import compress
from typing import Any, NamedTuple

import torch

from ..._ir.dtypes import computed_in
from ..._ir.graph import Instruction
from ..._ir.op import TENSOR
from ..._ir.shapes import coalesce, dense, expanded, reach
from ...triton_kernels.arithmetic import convert
from ...triton_kernels.rows import Carry, Extent, Piece, Read, Rows, Write, rows
from ...triton_kernels.steps import Body, Statement
from ..task import Buffer, Launcher, Sizer, Task
from . import side_by_side
from .launch import TRITON_TYPES, Kernel, Pointer, dividers, index_type, load, served_counts, typed
from .launcher import PartialSums, launcher_of
from .pieces import Carried, Inside, Pieces, Source, cut
from .row_tiling import Footprint, Tiling, shares, tiling
from .steps import unroll
from .sums import finisher

_GROUP = 8  # columns: 16 bytes of a 16-bit type


class _Operand(NamedTuple):
    """A tensor as the kernel addresses it."""

    buffer: Buffer
    step: int  # from column to column
    strides: tuple[int, ...]  # for the coordinates of a row, and then of a block that sums

    @property
    def is_transposed(self) -> bool:
        return self.step > 1 and self.strides[0] == 1

    def access(self, columns: range) -> str:
        if len(columns) == 1 or self.step == 0:
            return "uniform"
        if self.step * columns.step != 1:
            return "transposed" if self.is_transposed else "strided"
        in_groups = not any(each % _GROUP for each in (columns.start, len(columns), *self.strides))
        return "wide" if in_groups and self.buffer.aligned else "contiguous"

    def pairs(self, columns: range) -> range | None:
        """Every other column, together with its neighbour, if wide accesses can then be used."""
        start = columns.start - columns.start % 2
        both = range(start, start + 2 * len(columns))
        return both if columns.step == 2 and both.stop <= _width(self.buffer) and self.access(both) == "wide" else None


class _Grid(NamedTuple):
    """What the number of blocks decides of a launch."""

    blocks: int
    operands: list[_Operand]  # with partial sums in the place of a summed output
    strides: tuple[tuple[int, ...], ...]
    dividers: tuple[Any, ...]
    hop: int
    sums: list[PartialSums]


def _width(buffer: Buffer) -> int:
    return buffer.shape[-1] if buffer.shape else 1


class _Tables:
    """Numbers the pieces and extents of a launch. Each has a part to specialise on, and a part that is an argument."""

    def __init__(self, operands: Sequence[_Operand], tiles: Tiling) -> None:
        self.operands, self.tiles = operands, tiles
        self.extents: dict[tuple[Extent, int], int] = {}
        self.pieces: dict[tuple[Piece, tuple[int, int]], int] = {}

    def extent(self, length: int, in_tile: int) -> int:
        ends = "tile" if length == in_tile * self.tiles.chunks else "anywhere" if length % _GROUP else "group"
        return self.extents.setdefault((Extent(in_tile, ends), length), len(self.extents))

    def piece(self, tensor: int, columns: range, in_tile: int, access: str) -> int:
        step = self.operands[tensor].step
        piece = Piece(tensor, self.extent(len(columns), in_tile), access)
        return self.pieces.setdefault((piece, (columns.start * step, columns.step * step)), len(self.pieces))

    def read(self, tensor: int, columns: range, instruction: Instruction) -> Read:
        operand, in_tile = self.operands[tensor], self.tiles.columns(len(columns))
        content = "values" if instruction.op is TENSOR else instruction.op.name
        if content == "values" and (pairs := operand.pairs(columns)):
            content, columns, in_tile = ("evens", "odds")[columns.start % 2], pairs, 2 * in_tile
        piece = self.piece(tensor, columns, in_tile, operand.access(columns))
        return Read(content, piece, TRITON_TYPES[instruction.dtype])

    def writes(self, tensor: int, results: dict[range | None, int], summed: bool) -> list[Write]:
        """`results` says which of the code's results each piece of this tensor gets."""
        operand, found = self.operands[tensor], []
        for own, result in results.items():
            columns, in_tile = (own, self.tiles.columns(len(own))) if own else (range(self.tiles.chunks), 1)
            parts: tuple[int, ...] = (result,)
            if (pairs := operand.pairs(columns)) and pairs[::2] in results and pairs[1::2] in results:
                columns, in_tile, parts = pairs, 2 * in_tile, (results[pairs[::2]], results[pairs[1::2]])
            access = operand.access(columns).replace("uniform", "contiguous")  # only the first chunk writes one column
            found.append(Write(self.piece(tensor, columns, in_tile, access), parts, summed))
        return list(dict.fromkeys(found))


def _passes(body: Body, leaves: int, carries: list[int]) -> tuple[Body, ...]:
    """One for each round of reductions, and one to write. `carries` are the places of those reads among the leaves."""
    rounds, closers = [0] * leaves, {}  # how many reductions lie upstream of a value, one after the other
    for place, step in enumerate(body.steps, leaves):
        if closes := step.operands[-1] in carries:
            closers[step.operands[-1]] = place
        rounds.append(max(rounds[operand] for operand in step.operands) + closes)

    def pass_after(done: int) -> Body:
        finished = {place for place in closers.values() if rounds[place] <= done}
        steps = tuple(
            Statement(convert, step.operands[-1:], step.dtype) if place in finished else step
            for place, step in enumerate(body.steps, leaves)
        )
        updated = tuple(closers[carry] if rounds[closers[carry]] == done + 1 else carry for carry in carries)
        return replace(body, steps=steps, results=updated if done < max(rounds) else body.results)

    return tuple(map(pass_after, range(max(rounds) + 1)))


def _partial_sums(
    task: Task, i: int, sizes: Sequence[int], strides: Sequence[int], row_dims: int
) -> tuple[_Operand, PartialSums]:
    """A row of partial sums of output i for each block.

    `sizes` are those of the columns and of a block's coordinates, and `strides` are the output's for them.
    """
    order = sorted(range(len(sizes)), key=lambda d: (d > 0 and strides[d] == 0, strides[d]))
    step, *own = dense(tuple(sizes), order)
    shape, dtype = tuple(sizes[d] for d in order), task.outputs[i].dtype
    partials = Buffer(computed_in(dtype), shape, dense(shape, range(len(shape))))
    finish = finisher(partials, [strides[d] == 0 for d in order], dtype, task.device)
    by_blocks = Buffer(partials.dtype, (*sizes[1:], sizes[0]), (*own, step))
    return _Operand(by_blocks, step, (*[0] * row_dims, *own)), PartialSums(i, by_blocks.allocator(task.device), finish)


def _buffer_of(task: Task, instruction: Instruction) -> Buffer:
    if instruction.op is TENSOR:
        return task.inputs[instruction.detail]
    shape = task.noise_shape(instruction)
    return Buffer(torch.int64, shape, dense(shape))


def prepare(task: Task) -> Sizer | None:
    """None, if the views cut a row into too many pieces, or a result has no columns."""
    widths = [task.code.instructions[result].width for result in task.code.results]
    totals = tuple(_width(output) != width for output, width in zip(task.outputs, widths, strict=True))
    if 0 in widths or not (pieces := cut(task.code, totals)):
        return None
    height = math.prod(task.shape)
    summed = [
        total or math.prod(output.shape[:-1]) != height for output, total in zip(task.outputs, totals, strict=True)
    ]
    if not any(summed) and side_by_side.suits(pieces):
        return side_by_side.prepare(task, pieces)
    return _prepare(task, pieces, summed, totals)


def _prepare(task: Task, pieces: Pieces, summed: list[bool], totals: tuple[bool, ...]) -> Sizer:
    code, outputs = pieces.code, task.outputs
    sources = [each for each in pieces.reads if isinstance(each, Source)]
    inputs = list(dict.fromkeys(source.instruction for source in sources))
    buffers = [*outputs, *(_buffer_of(task, each) for each in inputs)]

    # A block visits rows along the dimensions that every summed output is summed over, and stays put in the others.
    full = [expanded(buffer.shape, buffer.strides, len(task.shape)) for buffer in buffers]
    sizes, strides = coalesce(task.shape, task.order, full)
    if sizes == [1]:
        strides = [[0] for _ in buffers]
    sums = [own for own, is_summed in zip(strides, summed, strict=False) if is_summed]
    fixed = [d for d in range(len(sizes)) if any(own[d] for own in sums)]
    visited = [d for d in range(len(sizes)) if d not in fixed]
    wholes = [
        _Operand(
            buffer,
            along[-1],
            (*([own[d] for d in visited] or [0]), *([0, *(own[d] for d in fixed)] if sums else ())),
        )
        for buffer, along, own in zip(buffers, full, strides, strict=True)
    ]

    stored = [computed_in(each.dtype) if own else each.dtype for each, own in zip(outputs, summed, strict=True)]
    footprints = [Footprint(len(source.columns), source.instruction.dtype) for source in sources]
    footprints += [Footprint(len(columns or "1"), stored[i], summed[i]) for i, columns in pieces.targets]
    carried = [each for each in pieces.reads if isinstance(each, Carried)]
    longest = max(*(each.width for each in code.instructions), *(each.length for each in footprints))
    tiles = tiling(footprints, longest, reduces=bool(carried), transposed=any(each.is_transposed for each in wholes))
    spread, height = tiles.chunks > 1 and not tiles.looped, math.prod(sizes)
    row_dims, per_outermost = len(visited) or 1, height // sizes[-1]

    @lru_cache(maxsize=256)
    def grid_of(sharing: int, group_sizes: tuple[int, ...]) -> _Grid:
        operands, pending = [*wholes], []
        for i in compress(range(len(outputs)), summed):
            own_sizes = (tiles.chunks if totals[i] else _width(outputs[i]), sharing, *group_sizes)
            own_strides = (wholes[i].step, *wholes[i].strides[row_dims:])
            operands[i], partials = _partial_sums(task, i, own_sizes, own_strides, row_dims)
            pending.append(partials)
        block_sizes = (*[tiles.chunks] * spread, sharing, *group_sizes)
        own = tuple(each.strides for each in operands)
        return _Grid(math.prod(block_sizes), operands, own, dividers(block_sizes), sharing * tiles.rows, pending)

    def walk(height: int) -> tuple[int, _Grid]:
        """The rows that each group of blocks visits, and the blocks."""
        group_sizes = tuple([sizes[d] if d < len(sizes) - 1 else height // per_outermost for d in fixed])
        count = height // (groups := math.prod(group_sizes))
        return count, grid_of(shares(tiles, count, groups, len(sums)) if sums else -(-count // tiles.rows), group_sizes)

    count, grid = walk(height)
    operands = grid.operands
    unrolled, tables = unroll(code, tuple(outputs[i].dtype for i, _ in pieces.targets)), _Tables(operands, tiles)
    reads, carries = [], {}
    for place, instruction in enumerate(unrolled.reads):
        leaf = instruction if instruction.op is TENSOR else code.instructions[instruction.operands[0]]
        dtype = TRITON_TYPES[instruction.dtype]
        match pieces.reads[leaf.detail]:
            case Source(original, columns):
                reads.append(tables.read(len(outputs) + inputs.index(original), columns, original))
            case Inside(length):
                reads.append(Read("inside", tables.extent(length, tiles.columns(length)), dtype))
            case Carried(_, start):
                reads.append(Read("carried", len(carries), dtype))
                carries[place] = Carry(dtype, start)
    writes = []
    for i, is_summed in enumerate(summed):
        results = {columns: r for r, (output, columns) in enumerate(pieces.targets) if output == i}
        writes += tables.writes(i, results, is_summed)

    body = Body(tuple(TRITON_TYPES[number.dtype] for number in unrolled.numbers), unrolled.steps, unrolled.results)
    largest = max(count + grid.hop, longest, *(reach(each.buffer.shape, each.buffer.strides) for each in operands))
    index, heights = index_type(largest), served_counts(height, largest)
    specialisation = Rows(
        rows=tiles.rows,
        extents=tuple(extent for extent, _ in tables.extents),
        pieces=tuple(piece for piece, _ in tables.pieces),
        reads=tuple(reads),
        writes=tuple(writes),
        carries=tuple(carries.values()),
        passes=_passes(body, len(reads) + len(unrolled.numbers), list(carries)) if tiles.looped else (body,),
        looped=tiles.looped,
        spread=spread,
        summing=bool(sums),
        index_type=TRITON_TYPES[index],
    )
    table = tuple(place for _, place in tables.pieces), tuple(length for _, length in tables.extents)
    row_dividers = dividers([sizes[d] for d in visited])  # the outermost size has none
    geometry = table, grid.strides, row_dividers, grid.dividers, count, grid.hop, tiles.chunks
    noise = {t for t, each in enumerate(inputs, len(outputs)) if each.op is not TENSOR}
    wide = {piece.tensor for piece in specialisation.pieces if piece.access == "wide"} - noise
    arguments = (
        tuple(Pointer(each.buffer.dtype, t in wide) for t, each in enumerate(operands)),
        tuple(number.dtype for number in unrolled.numbers),
        *typed(geometry, index),
    )
    launch = load(Kernel(rows, arguments, (specialisation,), tiles.warps), task.device)
    leaves = [each if each.op is TENSOR else task.code.instructions[each.operands[0]] for each in inputs]
    run = launcher_of(launch, [*range(len(outputs)), *(len(outputs) + each.detail for each in leaves)], unrolled)

    def sizer(height: int) -> Launcher | None:
        if height not in heights:
            return None
        count, grid = walk(height)
        geometry = table, grid.strides, row_dividers, grid.dividers, count, grid.hop, tiles.chunks
        return partial(run, grid.blocks, geometry, grid.sums)

    return sizer
