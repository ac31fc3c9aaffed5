"""The second, small launch of a broadcast operand's gradient."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..._ir.shapes import coalesce, dense
from ...triton_kernels.reduction import finish_sum
from ..task import Buffer
from .launch import TRITON_TYPES, Kernel, Pointer, dividers, index_type, load, typed

_TILE = 4096
_SECTOR = 8  # float32 elements: the least that memory delivers


def finisher(
    partials: Buffer, summed: Sequence[bool], result: Buffer, device: torch.device
) -> Callable[[Tensor], Tensor]:
    """Sums `partials`, whose dimensions count from the innermost, over the marked ones."""
    sizes, strides = partials.shape, dense(partials.shape, range(len(partials.shape)))

    def dimensions(wanted: bool) -> tuple[int, tuple[tuple[int, int, int], ...], tuple[int, ...]]:
        own_sizes, (own_strides,) = coalesce(sizes, [d for d in range(len(sizes)) if summed[d] == wanted], [strides])
        return math.prod(own_sizes), dividers(own_sizes), tuple(own_strides)

    kept, terms = dimensions(False), dimensions(True)
    along_memory = terms[0] > 1 and terms[2][0] == 1
    longest = _TILE if along_memory else _TILE // _SECTOR
    per_tile = next((n for n in (4, 32, 256) if terms[0] <= n), longest)
    index = index_type(math.prod(sizes))
    kernel = Kernel(
        finish_sum,
        (Pointer(partials.dtype), Pointer(result.dtype), typed(kept, index), typed(terms, index)),
        (_TILE // per_tile, per_tile, int(along_memory), TRITON_TYPES[index]),
        warps=8,
    )
    launch, blocks, allocate = load(kernel, device), -(-kept[0] * per_tile // _TILE), result.allocator(device)

    def finish(source: Tensor) -> Tensor:
        total = allocate()
        launch(blocks, source, total, kept, terms)
        return total

    return finish
