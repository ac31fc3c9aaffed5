"""The small launch that adds up the partial sums of a broadcast operand's gradient, or of a loss."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..._ir.dtypes import computed_in
from ..._ir.shapes import coalesce, reach
from ...triton_kernels.reduction import finish_sum
from ..task import Buffer
from .blocks import ENOUGH_BLOCKS, SMALL_BLOCK, ceil_div
from .launch import TRITON_TYPES, Kernel, Pointer, dividers, index_type, load, typed


@dataclass
class Tuning:
    """Chosen once. Nothing is tuned at run time."""

    warps: int = 8
    terms_per_thread: int = 16  # loaded at once


TUNING = Tuning()
Finish = Callable[[Tensor, Tensor], None]  # takes the partial sums and the result
_SUMS_PER_BLOCK = (256, 16, 4, 1)  # few choices, since each is a kernel to compile
_SHARES = 512  # the blocks that share a sum which is too long for one


class _Dimensions(NamedTuple):
    size: int
    dividers: tuple[tuple[int, int, int], ...]
    strides: tuple[int, ...]


def most_terms(dtype: torch.dtype) -> int:
    """How long a sum of this type may be, to be sure of one launch."""
    return (SMALL_BLOCK - 8) // dtype.itemsize


def _dimensions(partials: Buffer, marks: Sequence[bool]) -> _Dimensions:
    sizes, (strides,) = coalesce(partials.shape, [d for d, mark in enumerate(marks) if mark], [partials.strides])
    return _Dimensions(math.prod(sizes), dividers(sizes), tuple(strides))


def finisher(partials: Buffer, summed: Sequence[bool], dtype: torch.dtype, device: torch.device) -> Finish:
    """Sums `partials` over the marked dimensions, into a result of this type.

    The other dimensions are listed from the innermost of the result, which has no gaps. It takes one launch, or two
    for a few sums of more than `most_terms`.
    """
    kept, terms = _dimensions(partials, [not mark for mark in summed]), _dimensions(partials, summed)
    small = SMALL_BLOCK // (terms.size * partials.dtype.itemsize + dtype.itemsize)
    if small or kept.size >= ENOUGH_BLOCKS:
        most = max(small, min(kept.size // ENOUGH_BLOCKS, 16))
        return _stage(partials, kept, terms, dtype, next(n for n in _SUMS_PER_BLOCK if n <= most), 1, device)
    shares = Buffer(computed_in(partials.dtype), (kept.size, _SHARES), (_SHARES, 1))
    first = _stage(partials, kept, terms, shares.dtype, 1, _SHARES, device)
    second, allocate = finisher(shares, (False, True), dtype, device), shares.allocator(device)

    def finish(source: Tensor, result: Tensor) -> None:
        first(source, between := allocate())
        second(between, result)

    return finish


def _stage(
    partials: Buffer,
    kept: _Dimensions,
    terms: _Dimensions,
    dtype: torch.dtype,
    per_block: int,
    shares: int,
    device: torch.device,
) -> Finish:
    at_once = max(32 * TUNING.warps * TUNING.terms_per_thread // per_block, 1)
    along_memory = per_block == 1 or (terms.size > 1 and terms.strides[0] == 1)
    index = index_type(max(reach(partials.shape, partials.strides), terms.size + shares * at_once, kept.size))
    geometry = tuple(kept), tuple(terms)
    kernel = Kernel(
        finish_sum,
        (Pointer(partials.dtype, aligned=False), Pointer(dtype, aligned=False), *typed(geometry, index)),
        (shares, per_block, at_once, int(along_memory), TRITON_TYPES[index]),
        TUNING.warps,
    )
    launch, blocks = load(kernel, device), ceil_div(kept.size, per_block) * shares
    return lambda source, result: launch(blocks, source, result, *geometry)
