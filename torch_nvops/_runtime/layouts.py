"""The shapes and strides of a call's results and gradients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from .._backends.task import Buffer
from .._ir.frames import Shapes
from .._ir.lowering import domain_of, lower, shape_in
from .._ir.op import TENSOR
from .._ir.program import Program
from .._ir.shapes import Shape, Strides, dense, memory_order, result_strides
from .strides import layouts_of, shape_of

Layout = tuple[Shape, Strides]


class Domain(NamedTuple):
    """The elements or rows that a call walks."""

    shape: Shape
    order: Sequence[int]  # of its dimensions, innermost first

    def dense(self, shape: Shape) -> Strides:
        lacking = len(self.shape) - len(shape)
        if lacking < 0:  # it belongs to another stage
            return dense(shape)
        return dense(shape, [d - lacking for d in self.order if d >= lacking])

    def gradient_of(self, input: Buffer, lies_as_input: bool) -> Buffer:
        """Rows and stages may be walked in any order. So their gradient lies as they do, and a view's needs no copy."""
        if lies_as_input and 0 not in input.strides:
            strides = dense(input.shape, memory_order(input.strides))
        elif sum(size > 1 for size in input.shape) <= 1 and input.strides == dense(input.shape):
            strides = input.strides  # as of a weight (C, 1, 1). DDP warns if even those of size 1 differ.
        else:
            strides = self.dense(input.shape)
        return Buffer(input.dtype, input.shape, strides)


def result_shapes(program: Program, shapes: Shapes) -> list[Shape]:
    if not program.is_staged:
        domain = domain_of(program, shapes)
        return [shape_in(domain, width) for width in lower(program, shapes).widths]
    found: list[Shape] = []
    unread = iter(shapes)
    for step in program.steps:
        if step.op is TENSOR:
            found.append(tuple(next(unread)))
        else:
            found.append(shape_of(step, [found[operand] for operand in step.operands]))
    return [found[result] for result in program.results]


def results_of(
    program: Program, inputs: Sequence[Buffer], widths: Sequence[int], device: torch.device
) -> tuple[Domain, list[Buffer]]:
    """`widths` are those of the results."""
    shape = domain_of(program, [each.shape for each in inputs])
    found = layouts_of(program, inputs, device)
    if program.is_staged:  # each result has its own shape, and the largest pass follows what it reads
        alike = [each for each in inputs if len(each.shape) == len(shape)]
        largest = max(alike, key=lambda each: each.nbytes, default=None)
        order = memory_order(result_strides(largest.shape, [largest[1:3]]) if largest else dense(shape))
        results = zip(program.dtypes, found, strict=True)
        return Domain(shape, order), [Buffer(dtype, *(layout or ((), ()))) for dtype, layout in results]

    first = next((layout for layout in found if layout and len(layout.shape) == len(shape)), None)
    domain = Domain(shape, memory_order(first.strides if first else dense(shape)))
    buffers = []
    for layout, dtype, width in zip(found, program.dtypes, widths, strict=True):
        own = shape_in(shape, width)  # a derivative's result may read too few tensors to have it
        strides = layout.strides if layout and layout.shape == own else domain.dense(own)
        buffers.append(Buffer(dtype, own, strides))
    return domain, buffers
