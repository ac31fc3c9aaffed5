"""Runs a task as one launch of the pointwise kernel."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ir.dtypes import computed_in
from ..._ir.graph import Instruction, picker
from ..._ir.shapes import coalesce, dense, expanded, reach
from ...triton_kernels.pointwise import Operand, Pointwise, pointwise
from ..task import Buffer, Runner, Task, mask_shape
from .launch import TRITON_TYPES, Kernel, Pointer, dividers, index_type, load, typed
from .steps import unroll
from .sums import finisher
from .walk import LANES, Access, Walk, for_reads, for_sums


@dataclass
class Tuning:
    """Chosen once, from the benchmark's sweep. Nothing is tuned at run time."""

    warps: int = 4
    bytes_per_thread: int = 32  # of the widest operand
    summing_blocks: int = 4096  # how many blocks share a gradient's sum


TUNING = Tuning()
_MIN_SUMMING_REPEATS = 16  # so that partial sums stay small beside the tensor
_PYTHON_TYPES = {torch.bool: int, torch.int64: int}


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
    if read.name != "keep":
        return _Source(read.detail, "values" if read.name == "input" else "bits", task.inputs[read.detail])
    shape = mask_shape(read.detail, task.input_shapes)
    seed_slot = task.code.instructions[read.operands[0]].detail
    return _Source(seed_slot, "draws", Buffer(torch.int64, shape, dense(shape), aligned=False))


def _place_input(walk: Walk, source: _Source, strides: list[int]) -> _Placed:
    fixed = walk.folded and strides[walk.dim] == 0
    is_scalar = source.content == "values" and not any(strides)
    access = Access("scalar", (), 0) if is_scalar else walk.access(strides, fixed=fixed)
    return _Placed(Operand(source.content, access.name, fixed), access, source.buffer)


def _place_output(task: Task, walk: Walk, output: Buffer, strides: list[int]) -> _Placed:
    if not task.is_summed(output):
        access = walk.access(strides, fixed=False)
        if output.packed:
            return _Placed(Operand("bits", access.name), access, output)
        in_pairs = output.dtype.itemsize == 1 and access.name == "dense" and not walk.folded
        return _Placed(Operand("values", access.name, in_pairs=in_pairs), access, output)
    fixed, over_lanes = walk.folded and strides[walk.dim] == 0, walk.grouped and strides[0] == 0
    sizes = walk.part if fixed else walk.sizes
    outwards = range(len(sizes))
    access = walk.access(dense(sizes, outwards), fixed=fixed)
    sizes = (-(-sizes[0] // LANES), *sizes[1:]) if over_lanes else sizes
    partials = Buffer(computed_in(output.dtype), sizes, dense(sizes, outwards))
    finish = finisher(partials, [stride == 0 for stride in strides], output, task.device)
    return _Placed(Operand("sums", access.name, fixed, over_lanes), access, partials, finish)


def _place(task: Task, sources: list[_Source], block: int) -> tuple[Walk, list[_Placed], torch.dtype]:
    """The walk, every operand's place in it, and the type that holds all offsets."""
    buffers = [*(source.buffer for source in sources), *task.outputs]
    sizes, strides = coalesce(task.shape, task.order, [expanded(b.shape, b.strides, len(task.shape)) for b in buffers])
    inputs = list(zip(sources, strides, strict=False))
    outputs = list(zip(task.outputs, strides[len(sources) :], strict=True))
    if sums := [own for output, own in outputs if task.is_summed(output)]:
        walk = for_sums(sizes, sums, max(_MIN_SUMMING_REPEATS, -(-math.prod(sizes) // (block * TUNING.summing_blocks))))
    else:
        walk = for_reads(sizes, [own for source, own in inputs if source.content == "values"])
    placed = [*(_place_input(walk, *each) for each in inputs), *(_place_output(task, walk, *each) for each in outputs)]
    return walk, placed, index_type(max(walk.count * walk.repeats, *(reach(sizes, own) for own in strides)))


def _block(task: Task) -> int:
    """Elements in a block."""
    numel = math.prod(task.shape)
    sizes = [b.dtype.itemsize for b in (*task.inputs.values(), *task.outputs) if math.prod(b.shape) == numel]
    if 8 in sizes:
        return 32 * TUNING.warps * 2  # more of float64 would spill
    writes_bytes = any(output.dtype.itemsize == 1 and not output.packed for output in task.outputs)
    return 32 * TUNING.warps * (16 if writes_bytes else TUNING.bytes_per_thread // max([2, *sizes]))


def _pointer(buffer: Buffer) -> Pointer:
    # Known alignment would make Triton gather a mask's bytes across threads, to widen a store that hardly counts.
    return Pointer(torch.uint8, aligned=False) if buffer.packed else Pointer(buffer.dtype, buffer.aligned)


def prepare(task: Task) -> Runner:
    unrolled = unroll(task.code, tuple(output.dtype for output in task.outputs))
    sources, block = [_source(task, read) for read in unrolled.reads], _block(task)
    walk, placed, index = _place(task, sources, block)
    has_coordinates = not walk.flat or any(each.access.strides for each in placed)
    geometry = (
        tuple(each.access.strides for each in placed),
        dividers(walk.coordinate_sizes()) if has_coordinates else (),
        walk.count,
        walk.fold(tuple(each.access.hop for each in placed)),
    )
    specialisation = Pointwise(
        inputs=tuple(each.operand for each in placed[: len(sources)]),
        outputs=tuple(each.operand for each in placed[len(sources) :]),
        number_types=tuple(TRITON_TYPES[number.dtype] for number in unrolled.numbers),
        steps=unrolled.steps,
        results=unrolled.results,
        groups=block // LANES,
        index_type=TRITON_TYPES[index],
        grouped=walk.grouped or not has_coordinates,
        ragged=walk.ragged or any(each.operand.in_pairs for each in placed),
        folded=walk.folded,
        inner_fold=-1 if walk.flat else walk.dim,
    )
    arguments = (
        tuple(_pointer(each.buffer) for each in placed),
        tuple(number.dtype for number in unrolled.numbers),
        *typed(geometry, index),
    )
    launch = load(Kernel(pointwise, arguments, (specialisation,), TUNING.warps), task.device)

    blocks, targets = -(-walk.count // block), placed[len(sources) :]
    allocators = [target.buffer.allocator(task.device) for target in targets]
    finishers = [(i, target.finish) for i, target in enumerate(targets) if target.finish]
    pick_pointers = picker([*(len(targets) + source.slot for source in sources), *range(len(targets))])
    constants = [_PYTHON_TYPES.get(n.dtype, float)(n.detail) for n in unrolled.numbers]
    pick_numbers = picker(
        [len(constants) + n.detail if n.name == "number" else i for i, n in enumerate(unrolled.numbers)]
    )

    def run(tensors: Sequence[Any], numbers: Sequence[Any], *given: Tensor) -> list[Tensor]:
        results = [*given]
        for allocate in allocators[len(given) :] if given else allocators:
            results.append(allocate())
        launch(blocks, pick_pointers((*results, *tensors)), pick_numbers((*constants, *numbers)), *geometry)
        for i, finish in finishers:
            results[i] = finish(results[i])
        return results

    return run
