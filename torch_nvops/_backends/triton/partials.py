"""The partial sums that a kernel with many blocks leaves of a summed output.

Blocks cannot add to one place in a repeatable order. So each writes its own part, and a small launch
adds those up (`sums.py`). For a bias of 1,024 whose gradient 64 blocks share:

    Partials(sizes=(1024, 64), strides=(1, 1024), result_strides=(1, 0))
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ..._compat import quick_allocator
from ..._ir.dtypes import computed_in
from ..._ir.shapes import Shape, Strides
from ..task import Buffer, Task
from .sums import STATE_SIZES, Finisher, finisher


class Partials(NamedTuple):
    """How they lie. They have no gaps."""

    sizes: Shape
    strides: Strides
    result_strides: Strides  # 0 along the dimensions that are still to be summed

    @property
    def count(self) -> int:  # type: ignore[override]
        return math.prod(self.sizes)

    @property
    def terms(self) -> int:
        """Of each sum."""
        dimensions = zip(self.sizes, self.result_strides, strict=True)
        return math.prod(size for size, stride in dimensions if stride == 0)

    @property
    def is_result(self) -> bool:
        """Whether nothing is left to add or to move, so that the kernel can write them into the result."""
        dimensions = zip(self.strides, self.result_strides, strict=True)
        return self.terms == 1 and all(wanted in (0, own) for own, wanted in dimensions)


class PartialSums(NamedTuple):
    """What a call needs of them."""

    result: int  # the one whose place they take in the kernel
    allocate: Callable[[], Tensor]
    finish: Finisher


def partial_sums(task: Task, output: int, partials: Partials, fold: str = "sum") -> PartialSums:
    dtype = task.outputs[output].dtype
    order = sorted(range(len(partials.sizes)), key=lambda dim: partials.result_strides[dim])
    as_in_the_result = Buffer(
        computed_in(dtype),
        shape=tuple(partials.sizes[dim] for dim in order),
        strides=tuple(partials.strides[dim] for dim in order),
    )
    is_summed = [partials.result_strides[dim] == 0 for dim in order]
    finish = finisher(as_in_the_result, is_summed, dtype, task.device, fold)
    allocate = quick_allocator((partials.count * STATE_SIZES[fold],), (1,), computed_in(dtype), task.device)
    return PartialSums(output, allocate, finish)
