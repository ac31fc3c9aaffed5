"""One pass over memory, as both back ends are asked for it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._program.graph import Code
from .strides import Shape, Strides, broadcast


class Buffer(NamedTuple):
    """A tensor's geometry. For packed bits, that of the bool tensor that they stand for."""

    dtype: torch.dtype
    shape: Shape
    strides: Strides
    aligned: bool = True  # to 16 bytes
    packed: bool = False

    def allocator(self, device: torch.device) -> Callable[[], Tensor]:
        if self.packed:
            return Buffer(torch.uint8, ((math.prod(self.shape) + 7) // 8,), (1,)).allocator(device)
        return partial(torch.empty_strided, self.shape, self.strides, dtype=self.dtype, device=device)

    def allocate(self, device: torch.device) -> Tensor:
        return self.allocator(device)()


@dataclass(frozen=True)
class Task:
    code: Code
    device: torch.device
    shape: Shape
    order: Sequence[int]  # in which to walk the dimensions, innermost first
    inputs: Mapping[int, Buffer]  # by slot
    outputs: Sequence[Buffer]  # one with fewer elements than `shape` is summed over its broadcast dimensions
    input_shapes: Sequence[Shape]  # of the forward inputs

    def is_summed(self, output: Buffer) -> bool:
        return math.prod(output.shape) != math.prod(self.shape)


def mask_shape(slots: Sequence[int], input_shapes: Sequence[Shape]) -> Shape:
    return broadcast(input_shapes[slot] for slot in slots)


# Takes the tensors by slot, the numbers, and where to write the first result if not into a new tensor.
Runner = Callable[[Sequence[Any], Sequence[Any], Tensor | None], list[Tensor]]
