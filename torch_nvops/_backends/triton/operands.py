"""The tensors of a launch, as the pointwise and the row kernel both take them: inputs, then outputs."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..._ir.graph import Instruction
from ..._ir.op import Kind
from ..._ir.shapes import Shape, Strides, coalesce, dense, expanded
from ..task import Buffer, Task


class Input(NamedTuple):
    """What a kernel reads.

    The index has no slot and no memory. It is addressed like a dense tensor, and its offsets are its values.
    """

    slot: int | None
    buffer: Buffer

    @property
    def is_index(self) -> bool:
        return self.slot is None


def input_of(task: Task, read: Instruction) -> Input:
    if read.op.kind is not Kind.RANDOM:
        return Input(read.detail, task.inputs[read.detail])
    shape = task.noise_shape(read)
    return Input(None, Buffer(torch.uint8, shape, dense(shape)))


def places_of(task: Task, inputs: Sequence[Input]) -> list[int]:
    """Where a call finds each pointer, in `[*results, *tensors]`.

    An index's pointer is never used, so the first result stands in for it.
    """
    outputs = len(task.outputs)
    return [*(0 if each.slot is None else outputs + each.slot for each in inputs), *range(outputs)]


class Dimensions(NamedTuple):
    """The fewest that walk a task, from the innermost."""

    sizes: Shape
    strides: list[Strides]  # of each operand: 0 where it is broadcast, or is summed over


def merged_dimensions(task: Task, buffers: Sequence[Buffer]) -> Dimensions:
    """A (4, 6, 8) tensor beside a bias of 8 gives the sizes (8, 24), and the strides (1, 8) and (1, 0)."""
    broadcast = [expanded(buffer.shape, buffer.strides, len(task.shape)) for buffer in buffers]
    sizes, strides = coalesce(task.shape, task.order, broadcast)
    return Dimensions(tuple(sizes), [tuple(own) for own in strides])
