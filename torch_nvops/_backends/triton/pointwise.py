"""Runs a task as one launch of the pointwise kernel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from ..._ir.dtypes import computed_in
from ..._ir.graph import Instruction
from ..._ir.op import TENSOR, Kind
from ..._ir.shapes import Strides, coalesce, dense, expanded, reach
from ..._ops.reductions import centre_over, max_over, sum_over, variance_over
from ...triton_kernels.pointwise import Operand, Pointwise, pointwise
from ...triton_kernels.steps import Body
from ..task import Buffer, Launcher, Sizer, Task
from .blocks import SMALL_BLOCK, power_below
from .launch import TRITON_TYPES, Kernel, Pointer, index_type, load, served_counts, typed
from .launcher import PartialSums, launcher_of
from .registers import fit
from .steps import UNUSED_POINTER, unroll
from .sums import STATE_SIZES, finisher
from .tiling import Goals, Use, is_plain, walks
from .walk import BATCH, COLUMNS, LANES, ROWS, Partials, Walk


@dataclass
class Tuning:
    """Chosen once, from the benchmark's sweep. Nothing is tuned at run time."""

    warps: int = 4
    bytes_per_thread: int = 32  # of the widest operand
    # Where an operand is broadcast:
    tile_width: int = 128  # elements
    repeats: int = 16  # tiles for each block
    looping_blocks: int = 528  # repeats are given up to have this many


TUNING = Tuning()
_FOLDS = {sum_over: "sum", max_over: "max", centre_over: "moments", variance_over: "moments"}


class _Source(NamedTuple):
    slot: int | None  # an index has none
    content: str
    buffer: Buffer  # for an index, bytes whose offsets are its values


class _Grid(NamedTuple):
    """What a walk decides of a launch."""

    blocks: int
    strides: tuple[Strides, ...]
    rows: tuple[Any, ...]
    loop: tuple[int, ...]
    sums: list[PartialSums]


def _source(task: Task, read: Instruction) -> _Source:
    if read.op.kind is not Kind.RANDOM:
        return _Source(read.detail, "values" if read.op is TENSOR else "bits", task.inputs[read.detail])
    shape = task.noise_shape(read)
    return _Source(None, "index", Buffer(torch.uint8, shape, dense(shape), aligned=False))


def _block(task: Task, sources: list[_Source], most_per_thread: int) -> tuple[int, int]:
    """Warps and elements. A block that takes one tile is small, however many tensors there are."""
    numel = math.prod(task.shape)
    sizes = [
        b.dtype.itemsize for b in (*(each.buffer for each in sources), *task.outputs) if math.prod(b.shape) == numel
    ]
    writes_bytes = any(output.dtype.itemsize == 1 and not output.packed for output in task.outputs)
    per_thread = 2 if 8 in sizes else 16 if writes_bytes else TUNING.bytes_per_thread // max([2, *sizes])

    in_memory = [source.buffer for source in sources if source.slot is not None]
    scalars = sum(buffer.dtype.itemsize for buffer in in_memory if not buffer.shape)
    each = sum(buffer.dtype.itemsize for buffer in in_memory if buffer.shape)
    each += sum((computed_in(b.dtype) if task.is_summed(b) else b.dtype).itemsize for b in task.outputs)
    per_thread = min(per_thread, most_per_thread, power_below((SMALL_BLOCK // 32 - scalars) // each))
    warps = min(TUNING.warps, power_below(SMALL_BLOCK // (32 * (scalars + each * per_thread))))
    return warps, 32 * warps * per_thread


def _operand(walk: Walk, use: Use, is_output: bool) -> tuple[Operand, Strides]:
    """How it lies in this walk, and the kernel's strides for it."""
    along = walk.tiling.loops_along
    fixed = walk.is_broadcast(use.strides, along)
    if use.is_sum:
        summed_over = walk.is_broadcast(use.strides, COLUMNS), walk.is_broadcast(use.strides, ROWS)
        return Operand("sums", "dense", fixed, summed_over, use.fold), walk.partials(use.strides).outer_strides
    access, strides = ("scalar", ()) if use.content == "values" and not any(use.strides) else walk.access(use.strides)
    if not is_output:
        return Operand(use.content, access, fixed), strides
    in_pairs = use.content == "values" and use.dtype.itemsize == 1 and access == "dense" and along < 0
    return Operand(use.content.removeprefix("written "), access, in_pairs=in_pairs), strides


def _is_result(partials: Partials, use: Use) -> bool:
    """Whether the kernel leaves nothing of a sum to finish."""
    in_place = zip(use.strides, partials.strides, strict=False)
    return not use.is_staged and partials.terms == 1 and all(wanted in (0, own) for wanted, own in in_place)


def _pointer(buffer: Buffer) -> Pointer:
    # Known alignment would make Triton gather a mask's bytes across threads, to widen a store that hardly counts.
    return Pointer(torch.uint8, aligned=False) if buffer.packed else Pointer(buffer.dtype, buffer.aligned)


def _uses(task: Task, sources: list[_Source]) -> tuple[list[int], tuple[Use, ...]]:
    """The fewest dimensions that walk the task, and its operands in those: the sources, then the outputs."""
    buffers = [*(source.buffer for source in sources), *task.outputs]
    sizes, strides = coalesce(task.shape, task.order, [expanded(b.shape, b.strides, len(task.shape)) for b in buffers])
    contents = [source.content for source in sources]
    contents += ["sums" if task.is_summed(b) else "written bits" if b.packed else "values" for b in task.outputs]
    uses = []
    for i, (own, buffer, content) in enumerate(zip(strides, buffers, contents, strict=True)):
        dtype = computed_in(buffer.dtype) if content == "sums" else buffer.dtype
        fold = task.folds.get(i - len(sources))
        uses.append(Use(tuple(own), dtype, content, _FOLDS[fold or sum_over], is_staged=fold is not None))
    return sizes, tuple(uses)


def _unfinished(walk: Walk, uses: Sequence[Use]) -> dict[int, Partials]:
    """The sums that need another launch, by operand. The kernel writes the others straight into their results."""
    found = {i: walk.partials(use.strides) for i, use in enumerate(uses) if use.is_sum}
    return {i: partials for i, partials in found.items() if not _is_result(partials, uses[i])}


def _partial_sums(task: Task, output: int, use: Use, partials: Partials) -> PartialSums:
    result_strides = (*use.strides, 0)  # a band is one more dimension, and is always summed
    order = sorted(range(len(partials.sizes)), key=result_strides.__getitem__)
    sizes, strides, summed = (tuple(each[d] for d in order) for each in partials[:3])
    finish = finisher(Buffer(use.dtype, sizes, strides), summed, task.outputs[output].dtype, task.device, use.fold)
    memory = Buffer(use.dtype, (math.prod(sizes) * STATE_SIZES[use.fold],), (1,))
    return PartialSums(output, memory.allocator(task.device), finish)


def prepare(task: Task) -> Sizer:
    device, dtypes = task.device, tuple(output.dtype for output in task.outputs)
    unrolled = unroll(task.code, dtypes)
    sources = [_source(task, read) for read in unrolled.reads]
    reads, number_types = len(sources), tuple(TRITON_TYPES[number.dtype] for number in unrolled.numbers)
    varies = [source.buffer.shape != () for source in sources]
    body, most_per_thread, is_long = fit(Body(number_types, unrolled.steps, unrolled.results), varies)
    warps, block = _block(task, sources, most_per_thread)

    sizes, uses = _uses(task, sources)
    walk_for = walks(
        sizes, uses, Goals(block // LANES, TUNING.tile_width // LANES, TUNING.repeats, TUNING.looping_blocks)
    )
    walk = walk_for(elements := math.prod(sizes))
    tiling, ragged, unfinished = walk.tiling, walk.ragged(elements), list(_unfinished(walk, uses))
    operands, strides = zip(*(_operand(walk, use, i >= reads) for i, use in enumerate(uses)), strict=True)
    in_pairs, loops = any(each.in_pairs for each in operands), tiling.loops_along >= 0
    has_coordinates = any(each.access in ("aligned", "uniform", "gather") for each in operands)
    dividers = walk.column_dividers() if has_coordinates else ()
    largest = max(elements, *(reach(sizes, use.strides) for use in uses))
    counts, index = served_counts(elements, largest), index_type(max(largest, walk.padded * loops))

    pointers = [_pointer(each.buffer) for each in sources]
    pointers += [
        Pointer(uses[i].dtype) if i in unfinished else _pointer(each) for i, each in enumerate(task.outputs, reads)
    ]
    specialisation = Pointwise(
        **vars(body),
        inputs=operands[:reads],
        outputs=operands[reads:],
        width=tiling.width,
        height=tiling.height,
        index_type=TRITON_TYPES[index],
        grouped=walk.grouped or not has_coordinates,
        ragged="end" if in_pairs else ragged,
        has_rows=bool(tiling.rows),
        loops_along=tiling.loops_along,
    )
    integers = typed((strides, dividers, elements, *walk.rows_and_loop()), index)
    arguments = tuple(pointers), tuple(number.dtype for number in unrolled.numbers), *integers
    launch = load(Kernel(pointwise, arguments, (specialisation,), warps, is_long), device)
    inputs = [UNUSED_POINTER if source.slot is None else len(dtypes) + source.slot for source in sources]
    run = launcher_of(launch, [*inputs, *range(len(dtypes))], unrolled)
    is_always_plain, is_cut = is_plain(sizes, uses), ragged == "end"

    def plain_sizer(count: int) -> Launcher | None:
        fits = count in counts and (in_pairs or (count % LANES > 0) == is_cut)
        if not fits or not (is_always_plain or walk_for(count).tiling == tiling):
            return None
        return partial(run, -(-count // block), (strides, dividers, count, (), ()), ())

    @lru_cache(maxsize=256)
    def partial_sums(i: int, partials: Partials) -> PartialSums:
        return _partial_sums(task, i - reads, uses[i], partials)

    @lru_cache(maxsize=256)
    def grid_of(walk: Walk) -> _Grid | None:
        pending = _unfinished(walk, uses)
        if (walk.tiling, index_type(max(largest, walk.padded)), list(pending)) != (tiling, index, unfinished):
            return None
        own = tuple(pending[i].outer_strides if i in pending else each for i, each in enumerate(strides))
        return _Grid(
            math.prod(walk.blocks), own, *walk.rows_and_loop(), [partial_sums(*each) for each in pending.items()]
        )

    def looping_sizer(count: int) -> Launcher | None:
        walk = walk_for(count)
        if count not in counts or walk.ragged(count) != ragged or not (grid := grid_of(walk)):
            return None
        return partial(
            run, grid.blocks, (grid.strides, dividers, count // walk.lengths[BATCH], grid.rows, grid.loop), grid.sums
        )

    return looping_sizer if loops else plain_sizer
