"""Runs maxout, or its backward, as one launch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ..triton_kernels.maxout import Maxout, maxout
from .eager_maxout import UNROLLED, Groups, Runner
from .strides import coalesce, memory_order, reach
from .task import Buffer
from .triton_launch import TRITON_TYPES, Kernel, Pointer, dividers, index_type, load, typed


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    warps: int = 4
    groups_per_thread: int = 1  # each is 16 bytes of every piece
    elements_per_thread: int = 4  # where there are no groups


TUNING = Tuning()


def _access(buffer: Buffer, strides: Sequence[int], lanes: int, pieces: int = 1, hop: int = 0) -> str:
    if buffer.aligned and not any(stride % lanes for stride in strides[1:]):
        if strides[0] == 1 and hop % lanes == 0:
            return "wide"
        if strides[0] == pieces <= UNROLLED and hop == 1:
            return "interleaved"
    return "gather"


def prepare(groups: Groups, operands: Sequence[Buffer], device: torch.device, backward: bool) -> Runner:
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
    access = [_access(whole, strides[0], lanes, pieces, hop)]
    access += [_access(*each, lanes) for each in zip(operands[1:], strides[1:], strict=True)]
    if access[0] == "gather" or (len(sizes) > 1 and sizes[0] % lanes):
        lanes, access = 1, ["gather"] * len(operands)
    specialisation = Maxout(
        pieces=pieces if pieces <= UNROLLED else 0,
        lanes=lanes,
        groups=32 * TUNING.warps * (TUNING.groups_per_thread if lanes > 1 else TUNING.elements_per_thread),
        access=tuple(access),
        has_tail=lanes > 1 and len(sizes) == 1,
        index_type=TRITON_TYPES[index],
    )
    geometry = tuple(map(tuple, strides)), dividers([sizes[0] // lanes, *sizes[1:]]), (pieces, hop), size
    pointers = tuple(Pointer(each.dtype, how != "gather") for each, how in zip(operands, access, strict=True))
    launch = load(Kernel(maxout, (pointers, *typed(geometry, index)), (specialisation, backward), TUNING.warps), device)
    blocks = -(-size // (lanes * specialisation.groups))
    return lambda tensors: launch(blocks, tensors, *geometry)
