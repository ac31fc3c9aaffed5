"""Runs a task with reductions or views as one launch of the row kernel."""

import math
from dataclasses import replace
from functools import partial

import torch

from ..._ir.dtypes import computed_in
from ..._ir.graph import Instruction
from ..._ir.op import TENSOR
from ..._ir.shapes import dense, reach
from ...triton_kernels.rows import Carry, Read, Rows, rows
from ...triton_kernels.steps import Body
from ..task import Buffer, Launcher, Sizer, Task
from . import maxout, side_by_side
from .launch import TRITON_TYPES, Kernel, Pointer, index_type, load, served_counts, typed
from .launcher import launcher_of
from .maxout_steps import without_maxout
from .pieces import Carried, Inside, Pieces, Source, cut
from .row_tables import Tables, passes_of
from .row_tiling import Footprint, Mode, Tiling, columns_for, tiling
from .row_walk import Operand, RowWalk, width_of
from .slabs import in_slabs
from .steps import UNUSED_POINTER, Unrolled, unroll

Places = dict[
    Instruction, int
]  # of the inputs and the indices among the kernel's tensors, where the outputs come first


def _buffer_of(task: Task, read: Instruction) -> Buffer:
    if read.op is TENSOR:
        return task.inputs[read.detail]
    shape = task.noise_shape(read)
    return Buffer(torch.int64, shape, dense(shape))


def _tiling(
    task: Task, pieces: Pieces, places: Places, operands: list[Operand], sums: dict[int, bool], chunks: int
) -> Tiling:
    footprints = []
    for source in pieces.sources:
        instruction, columns = source.instruction, source.columns
        dtype = instruction.dtype if instruction.op is TENSOR else torch.bool  # an index takes no memory
        footprints.append(Footprint(len(columns), dtype, fixed=operands[places[instruction]].is_fixed))
    for target in pieces.targets:
        dtype, summed = operands[target.output].buffer.dtype, target.output in sums
        footprints.append(Footprint(target.length, computed_in(dtype) if summed else dtype, summed))
    reduces = any(isinstance(each, Carried) for each in pieces.reads)
    held = columns_for(
        footprints, pieces.longest, reduces=reduces, chunks=chunks, is_derived=getattr(task, "is_derived", False)
    )
    return tiling(footprints, pieces.longest, held, transposed=any(each.is_transposed for each in operands))


def _specialisation(
    pieces: Pieces,
    unrolled: Unrolled,
    places: Places,
    tables: Tables,
    tiles: Tiling,
    sums: dict[int, bool],
    index: torch.dtype,
) -> Rows:
    reads, carries = [], dict[int, Carry]()
    for place, instruction in enumerate(unrolled.reads):
        match pieces.reads[instruction.detail]:
            case Source() as source:
                reads.append(tables.read(places[source.instruction], source))
            case Inside(length, slab):
                reads.append(Read("inside", tables.extent(length, tiles.columns.slabs(length)), slab))
            case Carried(_, start):
                reads.append(Read("carried", len(carries)))
                carries[place] = Carry(TRITON_TYPES[instruction.dtype], start)
    results = {target: result for result, target in enumerate(pieces.targets)}
    writes = dict.fromkeys(tables.write(target, results, target.output in sums) for target in results)
    looped = tiles.columns.mode is Mode.LOOPED
    body = Body(tuple(TRITON_TYPES[number.dtype] for number in unrolled.numbers), unrolled.steps, unrolled.results)
    return Rows(
        rows=tiles.rows,
        extents=tuple(extent for extent, _ in tables.extents),
        pieces=tuple(piece for piece, _ in tables.pieces),
        reads=tuple(reads),
        writes=tuple(writes),
        carries=tuple(carries.values()),
        passes=passes_of(body, len(reads) + len(unrolled.numbers), list(carries)) if looped else (body,),
        looped=looped,
        spread=tiles.columns.mode is Mode.SPREAD,
        keeps_weights=tiles.keeps_weights,
        summing=bool(sums),
        index_type=TRITON_TYPES[index],
    )


def _prepare(task: Task, pieces: Pieces, sums: dict[int, bool], chunks: int) -> Sizer:
    first, height = len(task.outputs), math.prod(task.shape)
    places = {read: t for t, read in enumerate(dict.fromkeys(each.instruction for each in pieces.sources), first)}
    walk = RowWalk(task, [*task.outputs, *(_buffer_of(task, read) for read in places)], sums)
    tiles = _tiling(task, pieces, places, walk.operands, sums, chunks)
    count, grid = walk.at(height, tiles)
    buffers = [each.buffer for each in grid.operands]
    largest = max(count + grid.hop, pieces.longest, *(reach(each.shape, each.strides) for each in buffers))
    index, heights = index_type(largest), served_counts(height, largest)

    pieces = in_slabs(pieces, tiles.columns.slabs)
    unrolled = unroll(pieces.code, tuple(task.outputs[target.output].dtype for target in pieces.targets))
    tables = Tables(grid.operands, tiles.columns)
    specialisation = _specialisation(pieces, unrolled, places, tables, tiles, sums, index)
    table = tuple(place for _, place in tables.pieces), tuple(length for _, length in tables.extents)
    indices = {t for read, t in places.items() if read.op is not TENSOR}
    wide = {piece.tensor for piece in specialisation.pieces if piece.access == "wide"} - indices
    arguments = (
        tuple(Pointer(each.dtype, t in wide) for t, each in enumerate(buffers)),
        tuple(number.dtype for number in unrolled.numbers),
        *typed((table, grid.strides, walk.dividers, grid.dividers, count, grid.hop, tiles.columns.chunks), index),
    )
    launch = load(Kernel(rows, arguments, (specialisation,), tiles.warps, tiles.resident), task.device)
    inputs = [first + read.detail if read.op is TENSOR else UNUSED_POINTER for read in places]
    run = launcher_of(launch, [*range(first), *inputs], unrolled)

    def sizer(height: int) -> Launcher | None:
        if height not in heights:
            return None
        count, grid = walk.at(height, tiles)
        geometry = table, grid.strides, walk.dividers, grid.dividers, count, grid.hop, tiles.columns.chunks
        return partial(run, grid.blocks, geometry, grid.sums)

    return sizer


def prepare(task: Task, *, in_chunks: bool = False) -> Sizer | None:
    """None, if the views cut a row into too many pieces, or a result has no columns.

    With `in_chunks`, each block takes `TUNING.chunk` columns of every piece, and a reduction is of those alone. A
    result of width 1 then has a column for each chunk in its buffer.
    """
    lone_maxout = None if in_chunks else maxout.prepare(task)
    if lone_maxout:
        return lone_maxout
    code = without_maxout(task.code)
    if code is None:
        return None
    task = replace(task, code=code)
    widths = task.code.widths
    outputs = list(zip(task.outputs, widths, strict=True))
    chunks = max((width_of(output) for output, width in outputs if width == 1), default=1) if in_chunks else 0
    totals = tuple(width_of(output) < width for output, width in outputs)
    if 0 in widths or not (pieces := cut(task.code, totals, in_chunks)):
        return None
    height = math.prod(task.shape)
    sums = {i: totals[i] for i, each in enumerate(task.outputs) if totals[i] or math.prod(each.shape[:-1]) != height}
    if not sums and not in_chunks and side_by_side.suits(pieces):
        return side_by_side.prepare(task, pieces)
    return _prepare(task, pieces, sums, chunks)
