"""Runs a task as one launch of the pointwise kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ir.dtypes import computed_in
from ..._ir.graph import Instruction, picker
from ..._ir.op import TENSOR, Kind
from ..._ir.shapes import coalesce, dense, expanded, reach
from ...triton_kernels.pointwise import Operand, Pointwise, pointwise
from ...triton_kernels.steps import Body
from ..task import Buffer, Runner, Task
from .blocks import SMALL_BLOCK, power_below
from .launch import TRITON_TYPES, Kernel, Pointer, index_type, load, typed
from .registers import fit
from .steps import unroll
from .sums import finisher
from .tiling import Goals, Use, choose
from .walk import COLUMNS, LANES, ROWS, Access, Walk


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


class _Source(NamedTuple):
    slot: int
    content: str
    buffer: Buffer


class _Placed(NamedTuple):
    operand: Operand
    access: Access
    buffer: Buffer
    finish: Callable[[Tensor], Tensor] | None = None


def _source(task: Task, read: Instruction) -> _Source:
    if read.op.kind is not Kind.RANDOM:
        return _Source(read.detail, "values" if read.op is TENSOR else "bits", task.inputs[read.detail])
    shape = task.noise_shape(read)
    seed_slot = task.code.instructions[read.operands[0]].detail
    return _Source(seed_slot, "draws", Buffer(torch.int64, shape, dense(shape), aligned=False))


def _place_input(walk: Walk, source: _Source, strides: Sequence[int]) -> _Placed:
    access = Access("scalar", ()) if source.content == "values" and not any(strides) else walk.access(strides)
    fixed = walk.is_broadcast(strides, walk.tiling.loops_along)
    return _Placed(Operand(source.content, access.name, fixed), access, source.buffer)


def _place_output(task: Task, walk: Walk, output: Buffer, strides: Sequence[int]) -> _Placed:
    if not task.is_summed(output):
        access = walk.access(strides)
        if output.packed:
            return _Placed(Operand("bits", access.name), access, output)
        in_pairs = output.dtype.itemsize == 1 and access.name == "dense" and walk.tiling.loops_along < 0
        return _Placed(Operand("values", access.name, in_pairs=in_pairs), access, output)
    partials, fixed = walk.partials(strides), walk.is_broadcast(strides, walk.tiling.loops_along)
    operand = Operand("sums", "dense", fixed, (walk.is_broadcast(strides, COLUMNS), walk.is_broadcast(strides, ROWS)))
    if partials.terms == 1 and all(wanted in (0, own) for wanted, own in zip(strides, partials.strides, strict=False)):
        return _Placed(operand, partials.access, output)
    buffer = Buffer(computed_in(output.dtype), partials.sizes, partials.strides)
    return _Placed(operand, partials.access, buffer, finisher(buffer, partials.summed, output, task.device))


def _place(task: Task, sources: list[_Source], groups: int) -> tuple[Walk, list[_Placed], torch.dtype]:
    """The walk, every operand's place in it, and the type that holds all offsets."""
    buffers = [*(source.buffer for source in sources), *task.outputs]
    sizes, strides = coalesce(task.shape, task.order, [expanded(b.shape, b.strides, len(task.shape)) for b in buffers])
    inputs = list(zip(sources, map(tuple, strides), strict=False))
    outputs = list(zip(task.outputs, map(tuple, strides[len(sources) :]), strict=True))
    uses = [Use(own, source.buffer.dtype, source.content) for source, own in inputs]
    for output, own in outputs:
        is_sum = task.is_summed(output)
        uses.append(
            Use(own, computed_in(output.dtype), "sums")
            if is_sum
            else Use(own, output.dtype, "written bits" if output.packed else "values")
        )
    walk = choose(sizes, tuple(uses), Goals(groups, TUNING.tile_width // LANES, TUNING.repeats, TUNING.looping_blocks))
    placed = [*(_place_input(walk, *each) for each in inputs), *(_place_output(task, walk, *each) for each in outputs)]
    return walk, placed, index_type(max(walk.padded, *(reach(sizes, own) for own in strides)))


def _block(task: Task, sources: list[_Source], most_per_thread: int) -> tuple[int, int]:
    """Warps and elements. A block that takes one tile is small, however many tensors there are."""
    numel = math.prod(task.shape)
    sizes = [b.dtype.itemsize for b in (*task.inputs.values(), *task.outputs) if math.prod(b.shape) == numel]
    writes_bytes = any(output.dtype.itemsize == 1 and not output.packed for output in task.outputs)
    per_thread = 2 if 8 in sizes else 16 if writes_bytes else TUNING.bytes_per_thread // max([2, *sizes])

    once = sum(source.buffer.dtype.itemsize for source in sources if source.content == "draws")
    each = sum(source.buffer.dtype.itemsize for source in sources if source.content != "draws")
    each += sum((computed_in(b.dtype) if task.is_summed(b) else b.dtype).itemsize for b in task.outputs)
    per_thread = min(per_thread, most_per_thread, power_below((SMALL_BLOCK // 32 - once) // each))
    warps = min(TUNING.warps, power_below(SMALL_BLOCK // (32 * (once + each * per_thread))))
    return warps, 32 * warps * per_thread


def _pointer(buffer: Buffer) -> Pointer:
    # Known alignment would make Triton gather a mask's bytes across threads, to widen a store that hardly counts.
    return Pointer(torch.uint8, aligned=False) if buffer.packed else Pointer(buffer.dtype, buffer.aligned)


def prepare(task: Task) -> Runner:
    unrolled = unroll(task.code, tuple(output.dtype for output in task.outputs))
    sources = [_source(task, read) for read in unrolled.reads]
    number_types = tuple(TRITON_TYPES[number.dtype] for number in unrolled.numbers)
    body, most_per_thread, is_long = fit(Body(number_types, unrolled.steps, unrolled.results), len(sources))
    warps, block = _block(task, sources, most_per_thread)
    walk, placed, index = _place(task, sources, block // LANES)
    has_coordinates = any(each.access.name in ("aligned", "uniform", "gather") for each in placed)
    geometry = (
        tuple(each.access.strides for each in placed),
        walk.column_dividers() if has_coordinates else (),
        walk.count,
        *walk.rows_and_loop(),
    )
    specialisation = Pointwise(
        **vars(body),
        inputs=tuple(each.operand for each in placed[: len(sources)]),
        outputs=tuple(each.operand for each in placed[len(sources) :]),
        width=walk.tiling.width,
        height=walk.tiling.height,
        index_type=TRITON_TYPES[index],
        grouped=walk.grouped or not has_coordinates,
        ragged="end" if any(each.operand.in_pairs for each in placed) else walk.ragged,
        has_rows=bool(walk.tiling.rows),
        loops_along=walk.tiling.loops_along,
    )
    arguments = (
        tuple(_pointer(each.buffer) for each in placed),
        tuple(number.dtype for number in unrolled.numbers),
        *typed(geometry, index),
    )
    launch = load(Kernel(pointwise, arguments, (specialisation,), warps, is_long), task.device)

    blocks, targets = math.prod(walk.blocks), placed[len(sources) :]
    allocators = [target.buffer.allocator(task.device) for target in targets]
    finishers = [(i, target.finish) for i, target in enumerate(targets) if target.finish]
    pick_pointers = picker([*(len(targets) + source.slot for source in sources), *range(len(targets))])
    constants, pick_numbers = unrolled.constants, unrolled.pick_numbers

    def run(tensors: Sequence[Any], numbers: Sequence[Any], *given: Tensor) -> list[Tensor]:
        results = [*given]
        for allocate in allocators[len(given) :] if given else allocators:
            results.append(allocate())
        launch(blocks, pick_pointers((*results, *tensors)), pick_numbers((*constants, *numbers)), *geometry)
        for i, finish in finishers:
            results[i] = finish(results[i])
        return results

    return run
