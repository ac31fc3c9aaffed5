"""Runs maxout, or its backward, as one launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..._ir.shapes import coalesce, memory_order, reach
from ...triton_kernels.maxout import Maxout, maxout
from ..eager.maxout import UNROLLED, Groups, MaxoutRunner
from ..task import Buffer
from .blocks import ENOUGH_BLOCKS, SMALL_BLOCK, ceil_div, power_below
from .launch import TRITON_TYPES, Kernel, Pointer, dividers, index_type, load, typed


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    warps: int = 4
    groups_per_thread: int = 1  # each is 16 bytes of every piece
    elements_per_thread: int = 4  # where there are no groups


TUNING = Tuning()


def _starts_aligned(buffer: Buffer, strides: Sequence[int], lanes: int) -> bool:
    return buffer.aligned and not any(stride % lanes for stride in strides[1:])


def prepare(groups: Groups, operands: Sequence[Buffer], device: torch.device, backward: bool) -> MaxoutRunner:
    """The operands: the input, the result and perhaps the winners; backward, the gradients of the first two."""
    pieces, dim, adjacent = groups
    whole, shape = operands[0], operands[1].shape
    along = whole.strides[dim]
    hop = 0 if pieces == 1 else along if adjacent else along * shape[dim]
    first_piece = (*whole.strides[:dim], along * pieces if adjacent else along, *whole.strides[dim + 1 :])
    order = memory_order(whole.strides if backward else operands[1].strides)  # that of what is written
    sizes, strides = coalesce(shape, order, [first_piece, *(each.strides for each in operands[1:])])
    size = math.prod(sizes)
    index = index_type(max(size * pieces, (pieces - 1) * hop + max(reach(sizes, own) for own in strides)))

    lanes = 16 // whole.dtype.itemsize
    aligned = [_starts_aligned(*each, lanes) for each in zip(operands, strides, strict=True)]
    interleaved = hop == 1 and strides[0][0] == pieces <= UNROLLED
    planar = strides[0][0] == 1 and hop % lanes == 0
    wide = (True, *(is_aligned and own[0] == 1 for is_aligned, own in zip(aligned[1:], strides[1:], strict=True)))
    if not (aligned[0] and (interleaved or planar) and (len(sizes) == 1 or sizes[0] % lanes == 0)):
        lanes, wide, interleaved = 1, (False,) * len(operands), False
    warps, per_thread, across = TUNING.warps, TUNING.groups_per_thread if lanes > 1 else TUNING.elements_per_thread, 0
    per_block = 32 * warps * per_thread
    moved = pieces * whole.dtype.itemsize + sum(each.dtype.itemsize for each in operands[1:])  # for each result
    if size < ENOUGH_BLOCKS * per_block * lanes and per_block * lanes * moved > SMALL_BLOCK:
        if 32 * lanes * moved <= SMALL_BLOCK:
            warps, per_block = 1, 32
        else:  # half of a small block is left for what every thread reads
            lanes, wide, per_block = 1, (False,) * len(operands), power_below(min(SMALL_BLOCK // 2 // moved, 32))
            across = min(power_below(pieces), 32 * warps * TUNING.elements_per_thread // per_block)
    specialisation = Maxout(
        pieces=pieces if pieces <= UNROLLED else 0,
        lanes=lanes,
        groups=per_block,
        wide=wide,
        interleaved=interleaved,
        has_tail=lanes > 1 and len(sizes) == 1,
        across=across,
        index_type=TRITON_TYPES[index],
    )
    geometry = tuple(map(tuple, strides)), dividers([sizes[0] // lanes, *sizes[1:]]), (pieces, hop), size
    pointers = tuple(Pointer(each.dtype, is_wide) for each, is_wide in zip(operands, wide, strict=True))
    launch = load(Kernel(maxout, (pointers, *typed(geometry, index)), (specialisation, backward), warps), device)
    blocks = ceil_div(size, lanes * per_block)
    return lambda tensors: launch(blocks, tensors, *geometry)
