"""A call's work, as both back ends are asked for it. Unless its code is staged, it is one pass over memory."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from .._ir.graph import Code, Instruction
from .._ir.op import Op
from .._ir.shapes import Shape, Strides


class Buffer(NamedTuple):
    """A tensor's geometry. For packed bits, that of the bool tensor that they stand for."""

    dtype: torch.dtype
    shape: Shape
    strides: Strides
    aligned: bool = True  # to 16 bytes
    packed: bool = False

    @property
    def stored(self) -> "Buffer":
        return Buffer(torch.uint8, ((math.prod(self.shape) + 7) // 8,), (1,)) if self.packed else self

    @property
    def nbytes(self) -> int:
        """An expanded dimension counts once."""
        dtype, shape, strides, *_ = self.stored
        return dtype.itemsize * math.prod(n for n, stride in zip(shape, strides, strict=True) if stride or not n)

    def allocator(self, device: torch.device) -> Callable[[], Tensor]:
        dtype, shape, strides, *_ = self.stored
        return partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)

    def allocate(self, device: torch.device) -> Tensor:
        return self.allocator(device)()


@dataclass(frozen=True)
class Task:
    code: Code
    device: torch.device
    shape: Shape  # the domain. For code by rows it ends in 1, and each buffer has the width of its value there.
    order: Sequence[int]  # in which to walk the dimensions, innermost first
    inputs: Mapping[int, Buffer]  # by slot
    outputs: Sequence[Buffer]  # one that is smaller than the domain is summed over its broadcast dimensions
    input_shapes: Sequence[Shape]  # by slot, of those that it does not read too
    # In a stage: the outputs that a later stage finishes, each with how its terms are folded together.
    folds: Mapping[int, Op] = field(default_factory=dict)
    extras: int = 0  # so many of the last outputs are only for backward, and must not change the others' bits
    is_derived: bool = False  # it is a backward pass

    def is_summed(self, output: Buffer) -> bool:
        return math.prod(output.shape[:-1] if self.code.by_rows else output.shape) != math.prod(self.shape)

    def noise_shape(self, random: Instruction) -> Shape:
        return random.detail.shape(self.input_shapes)


class Runner(Protocol):
    def __call__(self, tensors: Sequence[Any], numbers: Sequence[Any], *given: Tensor) -> list[Tensor]:
        """`tensors` are by slot. The first results are written into `given`, and the others into new tensors."""


# A Triton task is prepared once for many leading sizes. Its sizer takes the number of elements in the domain, and
# gives None if that needs another kernel. A launcher is a runner that first takes an allocator for each result.
Launcher = Callable[..., list[Tensor]]
Sizer = Callable[[int], Launcher | None]
