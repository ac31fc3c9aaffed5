"""Runs a maxout that stands alone, or its backward, as one launch of maxout's own kernel.

The general kernels would read 3 adjacent pieces element by element, and take no more than 32. This one reads any
number, and up to 8 adjacent ones in 16-byte accesses.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..._ir.dtypes import computed_in
from ..._ir.graph import Code, Instruction, picker
from ..._ir.op import TENSOR
from ..._ir.shapes import coalesce, memory_order, reach
from ..._ops.casts import convert
from ..._ops.maxout import UNROLLED, Grouping, largest, routed, winner
from ...triton_kernels.maxout import Maxout, maxout
from ..task import Buffer, Launcher, Sizer, Task
from .blocks import TUNING as BLOCKS
from .blocks import ceil_div, power_below
from .launch import TRITON_TYPES, Kernel, Pointer, dividers, index_type, load, served_counts, typed


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    warps: int = 4
    groups_per_thread: int = 1  # each is 16 bytes of every piece
    elements_per_thread: int = 4  # where there are no groups


TUNING = Tuning()
_BOOL_AS_INTEGER = torch.bool, torch.int64


class _Call(NamedTuple):
    """The kernel's operands are the input, the result and perhaps the winners; backward, the first two's gradients."""

    grouping: Grouping
    is_backward: bool
    operands: list[Buffer]
    places: list[int]  # of each in `[*results, *tensors]`


def _unconverted(code: Code, position: int) -> Instruction:
    """The instruction, apart from the widening of a tensor that it reads."""
    instruction = code.instructions[position]
    if instruction.op is not convert:
        return instruction
    inner = code.instructions[instruction.operands[0]]
    is_widened = instruction.dtype == computed_in(inner.dtype) or (inner.dtype, instruction.dtype) == _BOOL_AS_INTEGER
    return inner if is_widened else instruction


def _is_to_integer(instruction: Instruction) -> bool:
    return instruction.op is convert and not instruction.dtype.is_floating_point


def _unwrapped(code: Code, position: int) -> Instruction:
    """The instruction, apart from the wrapping of an integer result to its type, which changes no maximum."""
    instruction = code.instructions[position]
    while _is_to_integer(instruction):
        inner = code.instructions[instruction.operands[0]]
        if inner.dtype.is_floating_point:
            break
        instruction = inner
    return instruction


def _wraps_only_to(code: Code, dtype: torch.dtype) -> bool:
    """A cast to a narrower integer and back would be a step of its own."""
    return all(each.dtype in (dtype, torch.int64) for each in code.instructions if _is_to_integer(each))


def _lone_call(task: Task) -> _Call | None:
    code, outputs = task.code, list(task.outputs)
    results = [_unwrapped(code, position) for position in code.results]
    ops = [each.op for each in results]
    if ops not in ([largest], [largest, winner], [routed]) or any(map(task.is_summed, outputs)):
        return None
    if len({(each.operands, each.detail) for each in results}) > 1:
        return None
    read = [_unconverted(code, operand) for operand in results[0].operands]
    if any(each.op is not TENSOR for each in read):
        return None

    inputs = [task.inputs[each.detail] for each in read]
    if inputs[0].dtype != outputs[0].dtype or not outputs[0].shape:
        return None
    if any(not each.shape or each.shape[:-1] != outputs[0].shape[:-1] for each in inputs):
        return None
    if code.widths[0] != outputs[0].shape[-1] or not _wraps_only_to(code, outputs[0].dtype):
        return None
    places = [len(outputs) + each.detail for each in read]
    if ops == [routed]:
        is_alike = inputs[0].shape == inputs[1].shape
        return _Call(results[0].detail, True, [*outputs, *inputs], [0, *places]) if is_alike else None
    return _Call(results[0].detail, False, [*inputs, *outputs], [*places, *range(len(outputs))])


class _Walk(NamedTuple):
    """The result in as few dimensions as can be, innermost first."""

    sizes: list[int]
    strides: list[list[int]]  # for each operand. Those of the first lead to its first piece.
    hop: int  # from one piece to the next


def _walk(call: _Call) -> _Walk:
    pieces, adjacent = call.grouping
    whole, result = call.operands[:2]
    along = whole.strides[-1]
    hop = 0 if pieces == 1 else along if adjacent else along * result.shape[-1]
    first_piece = (*whole.strides[:-1], along * pieces if adjacent else along)
    written = whole if call.is_backward else result
    strides = [first_piece, *(each.strides for each in call.operands[1:])]
    return _Walk(*coalesce(result.shape, memory_order(written.strides), strides), hop)


def _in_groups(call: _Call, walk: _Walk, index: Any) -> Maxout:
    """For enough results to fill a GPU. It takes 16 bytes at a time where the layout allows."""
    pieces, operands = call.grouping[0], call.operands
    lanes = 16 // operands[0].dtype.itemsize
    starts_aligned = [
        buffer.aligned and not any(stride % lanes for stride in own[1:])
        for buffer, own in zip(operands, walk.strides, strict=True)
    ]
    is_interleaved = walk.hop == 1 and walk.strides[0][0] == pieces <= UNROLLED
    is_planar = walk.strides[0][0] == 1 and walk.hop % lanes == 0
    has_whole_groups = len(walk.sizes) == 1 or walk.sizes[0] % lanes == 0
    by_elements = Maxout(
        pieces=pieces if pieces <= UNROLLED else 0,
        lanes=1,
        groups=32 * TUNING.warps * TUNING.elements_per_thread,
        wide=(False,) * len(operands),
        interleaved=False,
        has_tail=False,
        across=0,
        index_type=index,
    )
    if not (starts_aligned[0] and (is_interleaved or is_planar) and has_whole_groups):
        return by_elements
    others = [is_aligned and own[0] == 1 for is_aligned, own in zip(starts_aligned[1:], walk.strides[1:], strict=True)]
    return replace(
        by_elements,
        lanes=lanes,
        groups=32 * TUNING.warps * TUNING.groups_per_thread,
        wide=(True, *others),
        interleaved=is_interleaved,
        has_tail=len(walk.sizes) == 1,
    )


def _for_few_results(call: _Call, usual: Maxout) -> tuple[Maxout, int]:
    """The kernel and its warps, where the usual blocks would be too few. It keeps them small."""
    pieces, (whole, *others) = call.grouping[0], call.operands
    moved = pieces * whole.dtype.itemsize + sum(each.dtype.itemsize for each in others)  # for each result
    if usual.groups * usual.lanes * moved <= BLOCKS.small_bytes:
        return usual, TUNING.warps
    if 32 * usual.lanes * moved <= BLOCKS.small_bytes:
        return replace(usual, groups=32), 1
    # Threads share a result's pieces. Half of a small block is left for what every thread reads.
    groups = power_below(min(BLOCKS.small_bytes // 2 // moved, 32))
    across = min(power_below(pieces), 32 * TUNING.warps * TUNING.elements_per_thread // groups)
    narrow = (False,) * len(call.operands)
    return replace(usual, lanes=1, groups=groups, wide=narrow, has_tail=False, across=across), TUNING.warps


def prepare(task: Task) -> Sizer | None:
    """None, if the task is anything but a lone maxout or its backward."""
    call = _lone_call(task)
    if call is None or 0 in task.code.widths:
        return None
    pieces, walk = call.grouping[0], _walk(call)
    size, width = math.prod(walk.sizes), call.operands[1].shape[-1]
    farthest = max(size * pieces, (pieces - 1) * walk.hop + max(reach(walk.sizes, own) for own in walk.strides))
    index, heights = index_type(farthest), served_counts(size // width, farthest)

    usual = _in_groups(call, walk, TRITON_TYPES[index])
    small, enough = _for_few_results(call, usual), BLOCKS.enough * usual.groups * usual.lanes

    def kernel_for(size: int) -> tuple[Maxout, int]:
        return small if size < enough else (usual, TUNING.warps)

    specialisation, warps = chosen = kernel_for(size)
    in_groups = dividers([walk.sizes[0] // specialisation.lanes, *walk.sizes[1:]])
    geometry = tuple(map(tuple, walk.strides)), in_groups, (pieces, walk.hop)
    pointers = tuple(Pointer(each.dtype, wide) for each, wide in zip(call.operands, specialisation.wide, strict=True))
    arguments = pointers, *typed((*geometry, size), index)
    launch = load(Kernel(maxout, arguments, (specialisation, call.is_backward), warps), task.device)
    pick_pointers, per_block = picker(call.places), specialisation.lanes * specialisation.groups

    def run(
        size: int, allocators: Sequence[Callable[[], Tensor]], tensors: Sequence[Any], _: Any, *given: Tensor
    ) -> list[Tensor]:
        results = [*given, *[allocate() for allocate in allocators[len(given) :]]]
        launch(ceil_div(size, per_block), pick_pointers((*results, *tensors)), *geometry, size)
        return results

    def sizer(height: int) -> Launcher | None:
        return partial(run, height * width) if height in heights and kernel_for(height * width) == chosen else None

    return sizer
